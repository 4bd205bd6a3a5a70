"""A segment: consecutive batches in one channel, and the index that finds them.

Invariants:
- A segment that is open for appends, or has bytes in the hot tier, keeps its index in memory.
  Others load it from their sidecar on use, so memory does not grow with the log.
- Every batch that is handed out has just passed its checksum.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.checksum import crc32c
from headrace.records.batch import Header
from headrace.records.kernel import select_batches
from headrace.units import MIB
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, Code, warn_seldom
from headrace_broker.log import index_file
from headrace_broker.log.damage import Damage, DamagedBatch, SegmentBytes
from headrace_broker.log.index import INTERVAL_BYTES, IndexEntry, SegmentIndex, SegmentSummary
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.scan import scan, walk
from headrace_broker.log.validation import TableRecordInfo
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.bucket import BucketError
from headrace_broker.tiers.channel import MixChannel, WouldBlock
from headrace_broker.tiers.objects import FetchPending
from headrace_broker.tiers.pool import EvictionPolicy
from headrace_broker.tiers.storage import Storage

log = logging.getLogger(__name__)

_PROMOTION_BYTES = MIB
"""One large table, or a run of small ones. More would be read in vain by who shuffles."""
_RETURN_S = 30.0
"""How long an index is kept for a reader that was told to ask again."""


class Batches(NamedTuple):
    """Whole batches, end to end."""

    data: memoryview
    end_offset: int
    source: tuple[MixChannel, int] | None = None
    """The channel and position, if `data` is a view of a hot block. Such a view is valid only
    until its reader next yields to the event loop."""
    disk_s: float = 0
    """How long its reader waited, because it was not hot."""


class ReadRange(NamedTuple):
    start_offset: int
    end_offset: int
    max_bytes: int
    max_epoch: int


class IndexDraft(NamedTuple):
    """A sidecar that may be written once the bytes that it describes are durable."""

    size_bytes: int
    data: bytes


class Segment:
    def __init__(
        self,
        storage: Storage,
        id: ChannelId,
        summary: SegmentSummary,
        index: SegmentIndex | None,
        now_ms: int,
    ) -> None:
        self.base_offset = id.base_offset
        self.summary = summary
        self.channel = storage.channel(id, summary.size_bytes)
        self.changed_ms = now_ms
        """When it was opened, or sealed if it is."""
        self.saved_bytes = 0
        """How much of it the sidecar describes."""
        self.draft: IndexDraft | None = None
        self.replaced = False
        """By compaction, so that its file's name now means another file."""
        self._storage = storage
        self._index = index
        self._index_used = False
        self._awaited_until = 0.0
        self._reported: set[int] = set()
        self._promoting = asyncio.Lock()

    def append(
        self, header: Header, epoch: int, batch: memoryview, tables: Sequence[TableRecordInfo]
    ) -> None:
        assert self._index is not None
        self._index.add(header, epoch, tables, self.channel.append(batch))

    @property
    def may_have_tables(self) -> bool:
        return self._index is None or bool(self._index.tables.offsets)

    def seal(self, producers: ProducerStates, now_ms: int) -> None:
        self.channel.seal()
        self.changed_ms = now_ms
        self.draft_index(producers)

    def draft_index(self, producers: ProducerStates) -> None:
        assert self._index is not None
        self.draft = IndexDraft(
            self.summary.size_bytes, index_file.encode(self._index, producers.encode())
        )

    def shed_index(self) -> None:
        """Drop the index from memory if it can be loaded again and was not used since last time."""
        saved = self.channel.sealed and self.saved_bytes == self.summary.size_bytes
        is_idle = self._index and not self._index_used and not self.channel.hot_bytes
        if saved and is_idle and monotonic() > self._awaited_until:
            self._index = None
        self._index_used = False

    async def index(self) -> SegmentIndex:
        """Raises `ApiError`."""
        work = self._storage.threads.work
        while self._index is None:
            try:
                self._index = await work(self._load_index) or self._index
                if self._index is None:
                    await self.channel.scan(self._rebuild_index, work)
            except OSError as error:
                raise self._unreadable(error) from error
        self._index_used = True
        return self._index

    def _load_index(self) -> SegmentIndex | None:
        head = self._read_head()
        return head and index_file.read_index(self._storage.disk, self.channel.path, head)

    def _read_head(self) -> index_file.Head | None:
        head = index_file.read_head(self._storage.disk, self.channel.path)
        return head if head and head.summary == self.summary else None

    def _rebuild_index(self, file: Path) -> None:
        """It keeps what it makes, since by then nobody may be waiting for it."""
        disk, head = self._storage.disk, self._read_head()
        index, producers = SegmentIndex(SegmentSummary(self.base_offset)), ProducerStates()
        size_bytes, end_offset = self.summary.size_bytes, self.summary.end_offset
        scan(disk, file, index, producers, durable_bytes=size_bytes, end_offset=end_offset)
        if index.summary.size_bytes < size_bytes:  # The file has been cut short.
            index.add_damage(size_bytes - index.summary.size_bytes, end_offset)
        index.summary = self.summary  # A scan of one segment cannot tell all of it.
        data = index_file.encode(index, head.producers if head else producers.encode())
        self.draft = IndexDraft(self.summary.size_bytes, data)
        self._index, self._index_used = index, True

    def read_now(self, wanted: ReadRange) -> Batches:
        """Return the batch that holds the start offset, and those after it that fit.

        If they may be long in coming, they are sent for and none is returned: the partition's
        watchers hear when to ask again. Raises `WouldBlock` if they are worth waiting for, and
        `ApiError`.
        """
        if self.channel.is_evicted:
            return self._read_evicted(wanted)
        if self._index is None:
            raise WouldBlock
        return self._read_with(self.channel.read_now, self._index, wanted)

    def _read_evicted(self, wanted: ReadRange) -> Batches:
        async def prepare() -> None:
            await self.index()
            self.send_for(wanted.start_offset)

        self._awaited_until = monotonic() + _RETURN_S
        try:
            if self._index is None:
                self.channel.not_ready(prepare)
            return self._read_with(self.channel.read_ready, self._index, wanted)
        except FetchPending:
            return Batches(memoryview(b""), wanted.start_offset)
        except OSError as error:
            raise self._unreadable(error) from error
        except DamagedBatch:
            self.channel.distrust()
            raise

    async def read_nearby(self, wanted: ReadRange) -> Batches:
        """As `read`, but what only object storage has is sent for, and refused until it comes."""
        with suppress(WouldBlock):
            if (batches := self.read_now(wanted)).data:
                return batches
            raise ApiError(Code.KAFKA_STORAGE_ERROR, "those records are coming from object storage")
        return await self.read(wanted)

    def send_for(self, offset: int) -> bool:
        """Say whether a batch must come from object storage, and if so have it on its way."""
        if not (self.channel.is_evicted and self.base_offset <= offset < self.summary.end_offset):
            return False
        if self._index is None:
            return True
        mark = self._index.by_offset(offset)
        return self.channel.send_for(mark.position, _reach(mark, 0))

    def _read_with(
        self, read: Callable[[int, int], memoryview], index: SegmentIndex, wanted: ReadRange
    ) -> Batches:
        mark = index.by_offset(wanted.start_offset)
        data = read(mark.position, _reach(mark, wanted.max_bytes))
        start, end, next_offset = self._select(data, mark, wanted)
        return Batches(data[start:end], next_offset, (self.channel, mark.position + start))

    async def read(self, wanted: ReadRange, *, promote: bool = False) -> Batches:
        """As `read_now`, from any tier. With `promote`, make them hot if they can be leased."""
        started, index = monotonic(), await self.index()
        with suppress(WouldBlock):
            return self._read_with(self.channel.read_now, index, wanted)
        mark = index.by_offset(wanted.start_offset)
        if promote and self.channel.policy is not EvictionPolicy.DRAIN:
            async with self._promoting:  # So that of several who ask, one reads the disk.
                await self._promote(index, mark)
        try:
            batches = self._read_with(self.channel.read_now, self._index or index, wanted)
        except WouldBlock:
            batches = await self._read_cold(mark, wanted)
        return batches._replace(disk_s=monotonic() - started)

    async def _promote(self, index: SegmentIndex, mark: IndexEntry) -> None:
        storage, start = self._storage, mark.position
        # From one mark to another, since a read never goes on from one block into the next.
        end = index.last_boundary(
            min(self.channel.cold_until(start), max(start + _PROMOTION_BYTES, mark.end_position))
        )
        if end <= start or not storage.pool.may_lease(end - start + _PROMOTION_BYTES):
            return
        with suppress(OSError):  # The plain read that follows will meet it, and report it.
            work = storage.threads.work
            data = await self.channel.read_cold(start, end - start, lambda data: data, work)

            def keep() -> None:
                # Another index, loaded in place of this one, could have its marks elsewhere.
                if len(data) == end - start and self._index is index:
                    self.channel.promote(start, data)

            await storage.if_room(keep)

    async def _read_cold(self, mark: IndexEntry, wanted: ReadRange) -> Batches:
        def select(data: memoryview) -> Batches:
            start, end, next_offset = self._select(data, mark, wanted)
            return Batches(data[start:end], next_offset)

        size_bytes, work = _reach(mark, wanted.max_bytes), self._storage.threads.work
        try:
            return await self.channel.read_cold(mark.position, size_bytes, select, work)
        except OSError as error:
            raise self._unreadable(error) from error
        except DamagedBatch:
            self.channel.distrust()
            raise

    def _select(
        self, data: memoryview, mark: IndexEntry, wanted: ReadRange
    ) -> tuple[int, int, int]:
        try:
            found = select_batches(data, mark.offset, *wanted, crc32c)
            if found[0] < found[1]:
                return found
        except ValueError:
            pass
        return self._select_past_damage(data[: mark.end_position - mark.position], mark, wanted)

    def _select_past_damage(
        self, data: memoryview, mark: IndexEntry, wanted: ReadRange
    ) -> tuple[int, int, int]:
        """Find the one batch that is wanted, unless it is the damaged one."""
        source = SegmentBytes(lambda at, size: data[at : at + size], len(data), mark.end_offset)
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

    def _unreadable(self, error: OSError) -> ApiError:
        if self.channel.dropped:
            return ApiError(Code.OFFSET_OUT_OF_RANGE, "those records have just been deleted")
        if isinstance(error, BucketError):
            warn_seldom(f"object storage cannot be read: {error}", by="object storage")
            cause = "object storage cannot be read; see the broker's log, and try again"
            return ApiError(Code.KAFKA_STORAGE_ERROR, cause)
        log.error("cannot read %s: %s", self.channel.path, error.strerror)
        return ApiError(Code.KAFKA_STORAGE_ERROR, f"the disk cannot be read: {error.strerror}")


def _reach(mark: IndexEntry, max_bytes: int) -> int:
    """Return how far to read from a mark, so that the first wanted batch is whole."""
    return max(mark.end_position - mark.position, INTERVAL_BYTES + max_bytes)
