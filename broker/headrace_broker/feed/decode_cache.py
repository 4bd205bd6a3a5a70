"""The cache of decoded blocks: files in the hot tier's folder, which trainers on this host map.

A file is written once, holds blocks of one topic, and is never reused, so a mapping of it needs no
lease. It is removed when neither the cache nor a running request refers to it.

Epochs read their blocks in a cycle, which would defeat LRU on a dataset that does not fit: every
block would be evicted just before its next use. So the cache has two parts. The *main* part admits
a file only if it has room, or can make room by evicting idle files. Any other file goes through the
small *overflow* part, first in and first out, where the ranks that read together still share it.
"""

import asyncio
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace.units import KIB
from headrace_broker.clock import monotonic
from headrace_broker.errors import warn_seldom
from headrace_broker.tiers.threads import Offload

_OVERFLOW_SHARE = 1 / 8
_MIN_FILE_BYTES = 64 * KIB
"""The least that a file counts as, which bounds the number of files."""
_IDLE_S = 60
_EXPIRY_S = 3600
_SWEEP_S = 5


class CacheFile:
    """One file of decoded blocks or, if no file could be written, those bytes in memory."""

    def __init__(self, topic_id: UUID, place: Path | bytes, size_bytes: int) -> None:
        self.topic_id = topic_id
        self.place = place
        self.size_bytes = max(size_bytes, _MIN_FILE_BYTES)
        self.keys: Sequence[Hashable] = ()
        self.used_at = monotonic()
        if isinstance(place, Path):
            weakref.finalize(self, place.unlink, missing_ok=True).atexit = False


class DecodedBlock(NamedTuple):
    """Where one decoded block is. Its file lasts for as long as this object does."""

    file: CacheFile
    position: int
    size_bytes: int

    def reader(self) -> Callable[[], bytes]:
        """Return a function that reads the block, and that can be sent to a child process."""
        if isinstance(place := self.file.place, Path):
            return partial(_read, place, self.position, self.size_bytes)
        return partial(bytes, place[self.position : self.position + self.size_bytes])


class _Part:
    """Some files, in the order of eviction."""

    def __init__(self, max_bytes: float) -> None:
        self.files: OrderedDict[CacheFile, None] = OrderedDict()
        self.room_bytes = max_bytes

    @property
    def first(self) -> CacheFile | None:
        return next(iter(self.files), None)


class DecodeCache:
    """Decoded blocks by key, in up to `max_bytes` of files."""

    def __init__(self, folder: Path, max_bytes: int, offload: Offload) -> None:
        self.max_bytes = max_bytes
        self._folder = folder
        self._offload = offload
        self._names = count()
        self._blocks: dict[Hashable, DecodedBlock] = {}
        self._main = _Part(max_bytes * (1 - _OVERFLOW_SHARE))
        self._overflow = _Part(max_bytes * _OVERFLOW_SHARE)

    @property
    def size_bytes(self) -> int:
        return round(self.max_bytes - self._main.room_bytes - self._overflow.room_bytes)

    def get(self, key: Hashable) -> DecodedBlock | None:
        if block := self._blocks.get(key):
            block.file.used_at = monotonic()
            if block.file in self._main.files:
                self._main.files.move_to_end(block.file)
        return block

    async def put(
        self, topic_id: UUID, data: bytes, spans: dict[Hashable, tuple[int, int]]
    ) -> dict[Hashable, DecodedBlock]:
        """Store blocks, each at a position and of a size in `data`, and return where they are."""
        file, part = CacheFile(topic_id, data, len(data)), None
        if file.size_bytes <= self.max_bytes * _OVERFLOW_SHARE:
            path = self._folder / str(next(self._names))
            try:
                file = await self._offload(partial(_write, topic_id, path, data))
                part = self._part_with_room(file.size_bytes)
            except OSError as error:
                warn_seldom(f"cannot cache decoded rows in {self._folder}: {error.strerror}")
        blocks = {key: DecodedBlock(file, *span) for key, span in spans.items()}
        if part:
            file.keys, part.files[file] = list(blocks), None
            part.room_bytes -= file.size_bytes
            self._blocks |= blocks
        return blocks

    def _part_with_room(self, size_bytes: int) -> _Part:
        main, overflow, idle_since = self._main, self._overflow, monotonic() - _IDLE_S
        while main.room_bytes < size_bytes and (file := main.first) and file.used_at < idle_since:
            self._evict(main, file)
        if main.room_bytes >= size_bytes:
            return main
        while overflow.room_bytes < size_bytes and (file := overflow.first):
            self._evict(overflow, file)
        return overflow

    def _evict(self, part: _Part, file: CacheFile) -> None:
        del part.files[file]
        part.room_bytes += file.size_bytes
        for key in file.keys:
            if key in self._blocks and self._blocks[key].file is file:
                del self._blocks[key]

    async def run(self, exists: Callable[[UUID], bool]) -> None:
        """Drop the files that have long been unused, or whose topic is gone, until cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            for part in (self._main, self._overflow):
                oldest = monotonic() - _EXPIRY_S
                stale = [f for f in part.files if f.used_at < oldest or not exists(f.topic_id)]
                while stale:
                    if stale[-1] in part.files:
                        self._evict(part, stale[-1])
                    stale.pop()
                    await asyncio.sleep(0)


def _write(topic_id: UUID, path: Path, data: bytes) -> CacheFile:
    file = CacheFile(topic_id, path, len(data))  # Made first, so that a failed write is removed.
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as sink:
        sink.write(data)
    return file


def _read(path: Path, position: int, size_bytes: int) -> bytes:
    with path.open("rb", buffering=0) as source:
        return os.pread(source.fileno(), size_bytes, position)
