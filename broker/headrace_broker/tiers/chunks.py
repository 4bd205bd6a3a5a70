"""The in-memory cache of fixed-size chunks read, or read ahead, from object storage.

Invariants:
- The cache never holds more than `limit` chunks, counting those being downloaded.
- A chunk is pinned from when it is reserved until it is read, or for `_AWAITED_S` after it arrives.
  So however many readers there are, those whose reservations succeeded get their bytes.
- Read-ahead pins at most half of the cache, leaving the rest for reads that are waiting.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

_AWAITED_S = 2.0
_IDLE_S = 30.0

Name = tuple[str, int]
"""An upload's key, and the chunk's number."""


@dataclass(slots=True)
class _CachedChunk:
    data: memoryview | None = None
    """None while the chunk is being downloaded."""
    kept_until: float = inf
    """The chunk is pinned until this time."""


class Chunks:
    """An LRU cache of chunks, in which room is reserved before a download begins."""

    def __init__(self, size_bytes: int, *, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self.limit = size_bytes // chunk_bytes
        self._chunks: OrderedDict[Name, _CachedChunk] = OrderedDict()

    def __len__(self) -> int:
        return len(self._chunks)

    def has(self, name: Name) -> bool:
        return name in self._chunks and self._chunks[name].data is not None

    def take(self, names: Sequence[Name], now: float) -> list[memoryview] | None:
        """Return and unpin the named chunks, or return None unless all have arrived."""
        found = [self._chunks[name].data for name in names if name in self._chunks]
        arrived = [data for data in found if data is not None]
        if len(arrived) < len(names):
            return None
        for name in names:
            self._chunks[name].kept_until = now
            self._chunks.move_to_end(name)
        return arrived

    def reserve(self, names: Sequence[Name], now: float, *, ahead: bool) -> bool:
        """Pin room for all the named chunks, or for none and return False.

        `ahead` marks a read-ahead, which may use only half of the cache.
        """
        if new := [name for name in names if name not in self._chunks]:
            spare = [n for n, c in self._chunks.items() if c.kept_until <= now and n not in names]
            if len(self) - len(spare) + len(new) > (self.limit // 2 if ahead else self.limit):
                return False
            for name in spare[: max(len(self) + len(new) - self.limit, 0)]:
                del self._chunks[name]
        for name in names:
            chunk = self._chunks.setdefault(name, _CachedChunk())
            chunk.kept_until = max(chunk.kept_until, now + _AWAITED_S)
        return True

    def arrived(self, name: Name, data: memoryview, now: float) -> None:
        self._chunks[name] = _CachedChunk(data, now + _AWAITED_S)

    def give_up(self, name: Name) -> None:
        """Cancel the reservation of a chunk whose download failed."""
        self._chunks.pop(name, None)

    def forget(self, key: str) -> None:
        """Discard the downloaded chunks of one upload."""
        for name in [name for name in self._chunks if name[0] == key and self.has(name)]:
            del self._chunks[name]

    def shed(self, now: float) -> None:
        """Discard the chunks that have been unpinned and unused for `_IDLE_S`."""
        for name in [n for n, chunk in self._chunks.items() if now - chunk.kept_until > _IDLE_S]:
            del self._chunks[name]
