"""The journal: one file whose sync stands in for syncing thousands.

An entry says that a channel is durable up to the end of the entry's data. Small tails travel in the
entry, so their own files can wait. Bytes that were synced in their own file get an empty entry.
A floor says that a partition's channels below a base offset are deleted. A seal says that they are
whole in their own files, and that compaction may have changed those, so older entries are void.
A cut is a floor that voids all that was said of the partition before it, since a replica is about
to be shortened, and its offsets will be used again.

Applying an entry twice is harmless. Only the last write can be torn, since each is synced before
the next, and each entry of a write is true without the others. So one whose data has more than a
flipped bit is passed over. A head can be read through a flip, and a file ends at one that is worse.
Zeros may follow the last entry. A broker never appends to a file that an earlier run wrote.
"""

import re
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace.checksum import crc32c
from headrace_broker.errors import require_version
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.flips import CRC_BYTES, is_sealed, matching, sealed, unsealed
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

VERSION = 2
_MAGIC = b"HRJL"
_SUFFIX = ".journal"
_NAME = re.compile(r"[0-9]{12}\.journal")
_FILE_HEADER = struct.Struct("<4sI")
_HEAD = struct.Struct("<16siqqII")
"""Topic id, partition, base offset, position, and the data's size and CRC-32C. Like the file's
header, it is followed by its own CRC-32C."""
LOG_START, COMPACTED, TRUNCATED = -1, -2, -3
"""In place of a position."""


class JournalEntry(NamedTuple):
    channel: ChannelId
    position: int
    parts: Sequence[memoryview] = ()

    @property
    def kind(self) -> int:
        """`LOG_START`, `COMPACTED`, `TRUNCATED`, or 0 for data."""
        return min(self.position, 0)


class Flipped(JournalEntry):
    """An entry whose data seems to have one flipped bit. Rarely, a torn write seems so too."""


class Flaw(NamedTuple):
    path: Path
    position: int
    is_flip: bool
    """If not, it may be a torn write."""


class Journal:
    """Its methods block, and one thread at a time may call them."""

    def __init__(self, disk: Disk, folder: Path, tuning: Tuning = DEFAULT_TUNING) -> None:
        self._growth_bytes = tuning.journal_growth_bytes
        self._disk = disk
        self._folder = folder
        self._path: Path | None = None
        self.size_bytes = 0
        self.older_bytes = 0
        """In the files that this run has left and not yet dropped."""
        self._file_bytes = 0
        self.flaws: list[Flaw] = []
        """What `replay` has met."""

    @property
    def is_empty(self) -> bool:
        """Whether the current file has no entry."""
        return self.size_bytes <= _FILE_HEADER.size + CRC_BYTES

    def _files(self) -> list[Path]:
        names = self._disk.names(self._folder)
        return [self._folder / name for name in names if _NAME.fullmatch(name)]

    def replay(self) -> Iterator[JournalEntry]:
        for path in self._files():
            yield from self._decode(path, self._disk.read(path, 0, self._disk.size(path)))

    def _decode(self, path: Path, file: memoryview) -> Iterator[JournalEntry]:
        def unseal(at: int, size_bytes: int) -> memoryview | None:
            if is_sealed(file[at:], size_bytes):
                return file[at : at + size_bytes]
            mended = unsealed(file[at:], size_bytes, of=path)
            self.flaws.append(Flaw(path, at, is_flip=mended is not None))
            return mended

        if (header := unseal(0, _FILE_HEADER.size)) is None:
            return
        require_version(_FILE_HEADER.unpack(header)[1], VERSION, of=path)
        at = _FILE_HEADER.size + CRC_BYTES
        end = len(bytes(file).rstrip(b"\0"))
        while at < end and (head := unseal(at, _HEAD.size)):
            topic_id, partition, base_offset, position, size, crc = _HEAD.unpack(head)
            channel = ChannelId(UUID(bytes=topic_id), partition, base_offset)
            at += _HEAD.size + CRC_BYTES
            data = file[at : at + size]
            if len(data) == size and crc32c(data) == crc:
                yield JournalEntry(channel, position, [data])
            else:
                is_flip = len(data) == size and matching(data, crc) is not None
                self.flaws.append(Flaw(path, at, is_flip))
                if is_flip:
                    yield Flipped(channel, position, [data])
            at += size

    def rotate(self) -> None:
        """Go on in a new file. The older ones count until `drop_older`."""
        number = max((int(path.stem) for path in self._files()), default=0) + 1
        path = self._folder / f"{number:012d}{_SUFFIX}"
        header = sealed(_FILE_HEADER.pack(_MAGIC, VERSION))
        self._disk.write(path, 0, [memoryview(header)])
        self._disk.sync(path)
        self._disk.sync(self._folder)
        self.older_bytes += self.size_bytes
        self._path, self.size_bytes, self._file_bytes = path, len(header), len(header)

    def commit(self, entries: Collection[JournalEntry]) -> None:
        assert self._path is not None
        parts = [part for entry in entries for part in (_head_of(entry), *entry.parts)]
        if not parts:
            return
        end = self.size_bytes + (size_bytes := sum(map(len, parts)))
        write = self._disk.write if size_bytes < self._growth_bytes else self._disk.write_bulk
        write(self._path, self.size_bytes, parts)
        has_data = any(entry.parts for entry in entries)
        if has_data and end > self._file_bytes and size_bytes < self._growth_bytes // 8:
            # A sync takes half as long if the file has not grown, so it grows seldom.
            with suppress(OSError):
                self._disk.write(self._path, end, [memoryview(bytes(self._growth_bytes))])
                self._file_bytes = end + self._growth_bytes
        self._disk.sync_bytes(self._path)
        self.size_bytes = end

    def drop_older(self) -> None:
        for path in self._files():
            if path != self._path:
                self._disk.remove(path)
                self._disk.sync(self._folder)  # Oldest first, so that no entry outlives its cut.
        self.older_bytes = 0


def _head_of(entry: JournalEntry) -> memoryview:
    (topic_id, partition, base_offset), position, parts = entry
    size_bytes = crc = 0
    for part in parts:
        size_bytes, crc = size_bytes + len(part), crc32c(part, crc)
    head = _HEAD.pack(topic_id.bytes, partition, base_offset, position, size_bytes, crc)
    return memoryview(sealed(head))
