"""A segment: consecutive batches in one channel, and the index that finds them.

Invariants:
- A segment that is open for appends, or has bytes in the hot tier, keeps its index in memory.
  Others load it from their sidecar on use, so memory does not grow with the log.
- Every batch that is handed out has just passed its checksum.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from headrace.checksum import crc32c
from headrace.formats.batch import Header
from headrace.formats.kernel import select_batches
from headrace.units import MIB
from headrace_broker.errors import Code, Refused
from headrace_broker.log import sidecar
from headrace_broker.log.damage import Damage, DamagedBatch, Source
from headrace_broker.log.index import INTERVAL_BYTES, Index, Mark, Summary
from headrace_broker.log.producers import Producers
from headrace_broker.log.scan import scan, walk
from headrace_broker.log.validation import Table
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.channel import MixChannel, WouldBlock
from headrace_broker.tiers.pool import Policy
from headrace_broker.tiers.storage import Storage

log = logging.getLogger(__name__)

_PROMOTION_BYTES = MIB
"""One large table, or a run of small ones. More would be read in vain by who shuffles."""


class Batches(NamedTuple):
    """Whole batches, end to end."""

    data: memoryview
    end_offset: int
    source: tuple[MixChannel, int] | None = None
    """The channel and position, if `data` is a view of a hot block. Such a view is valid only
    until its reader next yields to the event loop."""
    disk_s: float = 0
    """How long its reader waited, because it was not hot."""


class Wanted(NamedTuple):
    start_offset: int
    end_offset: int
    max_bytes: int
    max_epoch: int


class Draft(NamedTuple):
    """A sidecar that may be written once the bytes that it describes are durable."""

    size_bytes: int
    data: bytes


class Segment:
    def __init__(
        self, storage: Storage, id: ChannelId, summary: Summary, index: Index | None, now_ms: int
    ) -> None:
        self.base_offset = id.base_offset
        self.summary = summary
        self.channel = storage.channel(id, summary.size_bytes)
        self.changed_ms = now_ms
        """When it was opened, or sealed if it is."""
        self.saved_bytes = 0
        """How much of it the sidecar describes."""
        self.draft: Draft | None = None
        self.replaced = False
        """By compaction, so that its file's name now means another file."""
        self._storage = storage
        self._index = index
        self._index_used = False
        self._reported: set[int] = set()
        self._promoting = asyncio.Lock()

    def append(
        self, header: Header, epoch: int, batch: memoryview, tables: Sequence[Table]
    ) -> None:
        assert self._index is not None
        self._index.add(header, epoch, tables, self.channel.append(batch))

    @property
    def may_have_tables(self) -> bool:
        return self._index is None or bool(self._index.tables.offsets)

    def seal(self, producers: Producers, now_ms: int) -> None:
        self.channel.seal()
        self.changed_ms = now_ms
        self.draft_sidecar(producers)

    def draft_sidecar(self, producers: Producers) -> None:
        assert self._index is not None
        self.draft = Draft(self.summary.size_bytes, sidecar.encode(self._index, producers.encode()))

    def shed_index(self) -> None:
        """Drop the index from memory if it can be loaded again and was not used since last time."""
        saved = self.channel.sealed and self.saved_bytes == self.summary.size_bytes
        if self._index and saved and not self._index_used and not self.channel.hot_bytes:
            self._index = None
        self._index_used = False

    async def index(self) -> Index:
        """Raises `Refused`."""
        if self._index is None:
            self._index = await self._storage.threads.work(self._load_index)
        self._index_used = True
        return self._index

    def _load_index(self) -> Index:
        disk, path = self._storage.disk, self.channel.path
        try:
            head = sidecar.read_head(disk, path)
            if head and head.summary != self.summary:
                head = None
            if head and (index := sidecar.read_index(disk, path, head)):
                return index
            index, producers = Index(Summary(self.base_offset)), Producers()
            size_bytes, end_offset = self.summary.size_bytes, self.summary.end_offset
            scan(disk, path, index, producers, vouched_bytes=size_bytes, end_offset=end_offset)
        except OSError as error:
            raise self._unreadable(error) from error
        if index.summary.size_bytes < size_bytes:  # The file has been cut short.
            index.add_damage(size_bytes - index.summary.size_bytes, end_offset)
        index.summary = self.summary  # A scan of one segment cannot tell all of it.
        data = sidecar.encode(index, head.producers if head else producers.encode())
        self.draft = Draft(self.summary.size_bytes, data)
        return index

    def read_now(self, wanted: Wanted) -> Batches:
        """Return the batch that holds the start offset, and those after it that fit.

        Raises `WouldBlock` unless they are hot, and `DamagedBatch`.
        """
        if self._index is None:
            raise WouldBlock
        mark = self._index.by_offset(wanted.start_offset)
        data = self.channel.read_now(mark.position, _reach(mark, wanted.max_bytes))
        start, end, next_offset = self._select(data, mark, wanted)
        return Batches(data[start:end], next_offset, (self.channel, mark.position + start))

    async def read(self, wanted: Wanted, *, promote: bool = False) -> Batches:
        """As `read_now`, from either tier. With `promote`, make them hot if they can be leased."""
        started, index = monotonic(), await self.index()
        with suppress(WouldBlock):
            return self.read_now(wanted)
        mark = index.by_offset(wanted.start_offset)
        if promote and self.channel.policy is not Policy.DRAIN:
            async with self._promoting:  # So that of several who ask, one reads the disk.
                await self._promote(index, mark)
        try:
            batches = self.read_now(wanted)
        except WouldBlock:
            batches = await self._storage.threads.work(partial(self._read_file, mark, wanted))
        return batches._replace(disk_s=monotonic() - started)

    async def _promote(self, index: Index, mark: Mark) -> None:
        storage, start = self._storage, mark.position
        # From one mark to another, since a read never goes on from one block into the next.
        end = index.last_boundary(
            min(self.channel.cold_until(start), max(start + _PROMOTION_BYTES, mark.end_position))
        )
        if end <= start or not storage.pool.may_lease(end - start + _PROMOTION_BYTES):
            return
        with suppress(OSError):  # The plain read that follows will meet it, and report it.
            data = await storage.threads.work(
                partial(self.channel.read_blocking, start, end - start)
            )

            def keep() -> None:
                # Another index, loaded in place of this one, could have its marks elsewhere.
                if len(data) == end - start and self._index is index:
                    self.channel.promote(start, data)

            await storage.if_room(keep)

    def _read_file(self, mark: Mark, wanted: Wanted) -> Batches:
        try:
            data = self.channel.read_blocking(mark.position, _reach(mark, wanted.max_bytes))
        except OSError as error:
            raise self._unreadable(error) from error
        start, end, next_offset = self._select(data, mark, wanted)
        return Batches(data[start:end], next_offset)

    def _select(self, data: memoryview, mark: Mark, wanted: Wanted) -> tuple[int, int, int]:
        try:
            found = select_batches(data, mark.offset, *wanted, crc32c)
            if found[0] < found[1]:
                return found
        except ValueError:
            pass
        return self._select_past_damage(data[: mark.end_position - mark.position], mark, wanted)

    def _select_past_damage(
        self, data: memoryview, mark: Mark, wanted: Wanted
    ) -> tuple[int, int, int]:
        """Find the one batch that is wanted, unless it is the damaged one."""
        source = Source(lambda at, size: data[at : at + size], len(data), mark.end_offset)
        position, offset = 0, mark.offset
        for found in walk(source, position, offset, wanted.max_epoch):
            if isinstance(found, Damage):
                position, offset = found.end_position, found.end_offset
                if offset > wanted.start_offset:
                    raise self._damaged(found, data[found.position : position])
            else:
                position, offset = position + len(found[1]), found[0].end_offset
                if offset > wanted.start_offset:
                    return position - len(found[1]), position, offset
        raise self._damaged(Damage(position, position, offset, mark.end_offset), data[:0])

    def _damaged(self, damage: Damage, data: memoryview) -> DamagedBatch:
        if not self.replaced and damage.base_offset not in self._reported:
            self._reported.add(damage.base_offset)
            log.error("%s: %s", self.channel.path, damage)
        return DamagedBatch(damage, bytes(data))

    def _unreadable(self, error: OSError) -> Refused:
        if self.channel.dropped:
            return Refused(Code.OFFSET_OUT_OF_RANGE, "those records have just been deleted")
        log.error("cannot read %s: %s", self.channel.path, error.strerror)
        return Refused(Code.KAFKA_STORAGE_ERROR, f"the disk cannot be read: {error.strerror}")


def _reach(mark: Mark, max_bytes: int) -> int:
    """Return how far to read from a mark, so that the first wanted batch is whole."""
    return max(mark.end_position - mark.position, INTERVAL_BYTES + max_bytes)
