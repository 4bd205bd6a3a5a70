"""The journal: one file whose sync stands in for syncing thousands.

An entry says that a channel is durable up to the end of the entry's data. Small tails travel in the
entry, so their own files need no sync. Bytes that were synced in their own file get an empty entry.
A floor says that a partition's channels below a base offset are deleted. A seal says that they are
whole in their own files, and that compaction may have changed those, so older entries are void.

Applying an entry twice is harmless, and a file is read up to its first bad entry: only the last
write can be torn, since each is synced before the next. A broker never appends to a file that an
earlier run wrote.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace.checksum import crc32c
from headrace_broker.errors import require_version
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.device import Disk

VERSION = 1
_MAGIC = b"HRJL"
_SUFFIX = ".journal"
_FILE_HEADER = struct.Struct("<4sI")
_FIELDS = struct.Struct("<16siqqI")
"""Topic id, partition, base offset, position, data size. A CRC-32C of these and the data leads."""
FLOOR, SEAL = -1, -2
"""In place of a position."""


class Entry(NamedTuple):
    channel: ChannelId
    position: int
    parts: Sequence[memoryview] = ()

    @property
    def kind(self) -> int:
        """`FLOOR`, `SEAL`, or 0 for data."""
        return min(self.position, 0)


class Journal:
    """Its methods block, and one thread at a time may call them."""

    def __init__(self, disk: Disk, folder: Path) -> None:
        self._disk = disk
        self._folder = folder
        self._path: Path | None = None
        self.size_bytes = 0

    def _files(self) -> list[Path]:
        names = self._disk.names(self._folder)
        return [self._folder / name for name in names if name.endswith(_SUFFIX)]

    def replay(self) -> Iterator[Entry]:
        for path in self._files():
            data = self._disk.read(path, 0, self._disk.size(path))
            if len(data) >= _FILE_HEADER.size and data[:4] == _MAGIC:
                require_version(_FILE_HEADER.unpack_from(data)[1], VERSION, of=path)
                yield from _decode(data[_FILE_HEADER.size :])

    def rotate(self) -> None:
        """Go on in a new file. The older ones count until `drop_older`."""
        number = max((int(path.stem) for path in self._files()), default=0) + 1
        path = self._folder / f"{number:012d}{_SUFFIX}"
        self._disk.write(path, 0, [memoryview(_FILE_HEADER.pack(_MAGIC, VERSION))])
        self._disk.sync(path)
        self._disk.sync(self._folder)
        self._path, self.size_bytes = path, _FILE_HEADER.size

    def commit(self, entries: Iterable[Entry]) -> None:
        assert self._path is not None
        data = memoryview(b"".join(map(_encode, entries)))
        if data:
            self._disk.write(self._path, self.size_bytes, [data])
            self._disk.sync(self._path)
            self.size_bytes += len(data)

    def drop_older(self) -> None:
        for path in self._files():
            if path != self._path:
                self._disk.remove(path)
        self._disk.sync(self._folder)


def _encode(entry: Entry) -> bytes:
    channel, position, parts = entry
    fields = _FIELDS.pack(channel.topic_id.bytes, *channel[1:], position, sum(map(len, parts)))
    # Copy, then checksum. A deleted topic's blocks can change under this thread, and an entry
    # with a bad checksum would hide every entry after it.
    body = b"".join([fields, *parts])
    return crc32c(body).to_bytes(4, "little") + body


def _decode(data: memoryview) -> Iterator[Entry]:
    while len(data) >= 4 + _FIELDS.size:
        topic_id, partition, base_offset, position, size = _FIELDS.unpack_from(data, 4)
        end = 4 + _FIELDS.size + size
        if end > len(data) or crc32c(data[4:end]) != int.from_bytes(data[:4], "little"):
            return
        channel = ChannelId(UUID(bytes=topic_id), partition, base_offset)
        yield Entry(channel, position, [data[end - size : end]])
        data = data[end:]
