"""A log segment: consecutive record batches, and the index that finds them.

A segment's bytes are in a `MixChannel`, which spans the hot tier, the segment file and object
storage. A segment is *sealed* once it has been rolled and takes no more appends, and *evicted* once
its file has been removed and only object storage has it.

Invariants:
- The active segment, and any with bytes in the hot tier, keeps its index in memory. Others load it
  from their index file on use, so memory does not grow with the log.
- Every batch that a read returns has passed its checksum since it was stored: just now, or for
  another reader of the same hot block within the last few seconds.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from headrace.checksum import crc32c
from headrace.records.batch import Header
from headrace.records.kernel import select_batches
from headrace.units import MIB
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, Code, warn_seldom
from headrace_broker.log import index_file, remote_metadata
from headrace_broker.log.damage import Damage, DamagedBatch, SegmentBytes
from headrace_broker.log.index import INTERVAL_BYTES, IndexEntry, SegmentIndex
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.scan import scan, walk
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.log.validation import TableRecordInfo
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.bucket import BucketError
from headrace_broker.tiers.channel import WouldBlock
from headrace_broker.tiers.objects import FetchPending
from headrace_broker.tiers.pool import EvictionPolicy
from headrace_broker.tiers.slab import HotBlock
from headrace_broker.tiers.storage import Storage

log = logging.getLogger(__name__)

_PROMOTION_BYTES: Final = MIB
"""How much is copied from disk into the hot tier at a time: one large table, or several small ones.
A trainer that shuffles would not use more."""
_KEEP_INDEX_S: Final = 30.0
"""How long an evicted segment's index stays in memory for a reader that was told to retry."""


class Batches(NamedTuple):
    """The result of a read: whole batches, back to back."""

    data: memoryview
    end_offset: int
    source: tuple[HotBlock, int] | None = None
    """The hot block that `data` is a view of, if any, and where in the slab it starts. Such a view
    is valid only until its reader next yields to the event loop."""
    disk_s: float = 0
    """How long the reader waited because the batches were not in the hot tier."""
    is_block_end: bool = False
    """Whether the batches reach the end of a hot block, where a read always stops."""


class ReadRange(NamedTuple):
    """The bounds of a read. A batch with a leader epoch above `max_epoch` counts as damaged."""

    start_offset: int
    end_offset: int
    max_bytes: int
    max_epoch: int


class IndexDraft(NamedTuple):
    """An encoded index file, which may be written once the bytes that it describes are durable."""

    size_bytes: int
    data: bytes


class Segment:
    """One segment of a partition, like Kafka's `LogSegment`."""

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
        """When the segment was sealed or, if it has not been in this run, when it was opened."""
        self.saved_bytes = 0
        """How many of the segment's bytes its index file describes."""
        self.draft: IndexDraft | None = None
        self.replaced = False
        """Whether compaction has replaced the segment, so that its path may name another file."""
        self.pending_key: str | None = None
        """The key of an unfinished upload. Retries reuse it, so an outage makes no more claims."""
        self.is_unfit_to_upload = False
        """Whether an upload has met a damaged batch."""
        self.is_without_tables = False
        """Whether the saved index is known to list no tables, so that counts need not load it."""
        self._storage = storage
        self._index = index
        self._index_used = False
        self._keep_index_until = 0.0
        self._reported: set[int] = set()
        self._promoting = asyncio.Lock()

    def append(
        self, header: Header, epoch: int, batch: memoryview, tables: Sequence[TableRecordInfo]
    ) -> None:
        assert self._index is not None
        self._index.add(header, epoch, tables, self.channel.append(batch, bool(tables)))

    @property
    def may_have_tables(self) -> bool:
        return bool(self._index.tables.offsets) if self._index else not self.is_without_tables

    def seal(self, producers: ProducerStates, now_ms: int) -> None:
        self.channel.seal()
        self.changed_ms = now_ms
        self.draft_index(producers)

    def draft_index(self, producers: ProducerStates) -> None:
        """Encode the index and the producer state, for `LogManager` to write to the index file."""
        assert self._index is not None
        self.draft = IndexDraft(
            self.summary.size_bytes, index_file.encode(self._index, producers.encode())
        )

    def shed_index(self) -> None:
        """Drop the index from memory if it is saved and has not been used since the last call."""
        saved = self.channel.sealed and self.saved_bytes == self.summary.size_bytes
        is_idle = self._index and not self._index_used and not self.channel.hot_bytes
        if saved and is_idle and monotonic() > self._keep_index_until:
            self.is_without_tables = not self.may_have_tables
            self._index = None
        self._index_used = False

    async def index(self) -> SegmentIndex:
        """Return the index, loading or rebuilding it if need be. Raises `ApiError`."""
        while (index := self._index) is None:
            try:
                await self._restore_index()
            except OSError as error:
                raise self._unreadable(error) from error
        self._index_used = True
        return index

    async def _restore_index(self) -> None:
        work = self._storage.threads.work
        if loaded := await work(self._load_index):
            self._index = loaded
        elif self._index is None:
            await self.channel.scan(self._rebuild_index, work)

    def _load_index(self) -> SegmentIndex | None:
        head = self._read_head()
        return head and index_file.read_index(self._storage.disk, self.channel.path, head)

    def _read_head(self) -> index_file.Head | None:
        head = index_file.read_head(self._storage.disk, self.channel.path)
        return head if head and head.summary == self.summary else None

    def saved_producers(self) -> bytes | None:
        """Read the producer state at the segment's end, from its `.remote` or index file."""
        with suppress(ValueError):
            if remote := remote_metadata.read(self._storage.disk, self.channel.path):
                return remote.producers
        head = self._read_head()
        return head.producers if head else None

    def producers_after(self) -> bytes:
        """As `saved_producers`, but raise `OSError` if there is none."""
        if (producers := self.saved_producers()) is None:
            raise OSError("its index is not saved yet")
        return producers

    def _rebuild_index(self, file: Path) -> None:
        """Rebuild the index by scanning `file`, in a thread.

        The result is stored rather than returned, since the caller may have stopped waiting.
        """
        disk = self._storage.disk
        index, producers = SegmentIndex(SegmentSummary(self.base_offset)), ProducerStates()
        size_bytes, end_offset = self.summary.size_bytes, self.summary.end_offset
        scan(disk, file, index, producers, durable_bytes=size_bytes, end_offset=end_offset)
        if index.summary.size_bytes < size_bytes:  # The file has been cut short.
            index.add_damage(size_bytes - index.summary.size_bytes, end_offset)
        index.summary = self.summary  # A scan of one segment cannot rebuild all of its summary.
        # The producer state depends on earlier segments too, and a start would trust a partial one.
        # So if it is lost, the index file is left for the next start to write.
        if (saved := self.saved_producers()) is not None:
            self.draft = IndexDraft(size_bytes, index_file.encode(index, saved))
        self._index, self._index_used = index, True

    def read_now(self, wanted: ReadRange) -> Batches:
        """Return the batch that holds the start offset, and those after it that fit.

        If the batches must come from object storage, start fetching them and return none; the
        partition's watchers are called when it is time to retry. Raises `WouldBlock` if the caller
        should wait for `read` instead, as for bytes on the local disk, and `ApiError`.
        """
        if self._index is not None and (batches := self._read_hot(self._index, wanted)):
            return batches
        if self.channel.is_evicted:
            return self._read_evicted(wanted)
        raise WouldBlock

    def _read_hot(self, index: SegmentIndex, wanted: ReadRange) -> Batches | None:
        entry = index.by_offset(wanted.start_offset)
        at = entry.position
        if (block := self.channel.block_at(at)) is None:
            return None
        data, now = block.read(at, at + _read_size(entry, wanted.max_bytes)), monotonic()
        checked_start, checked_end = block.checked_range(now)
        start, end, next_offset = self._select(
            data, entry, wanted, checked_start - at, checked_end - at
        )
        block.note_checked(at + start, at + end, now)
        if is_block_end := at + end == block.end_position:
            self._storage.pool.mark_read(block)
        source = block, block.data_start + at + start - block.position
        return Batches(data[start:end], next_offset, source, 0.0, is_block_end)

    def _read_evicted(self, wanted: ReadRange) -> Batches:
        async def prepare() -> None:
            await self.index()
            self.prefetch(wanted.start_offset)

        self._keep_index_until = monotonic() + _KEEP_INDEX_S
        try:
            if self._index is None:
                self.channel.not_ready(prepare)
            entry = self._index.by_offset(wanted.start_offset)
            data = self.channel.read_downloaded(entry.position, _read_size(entry, wanted.max_bytes))
            return self._select_copied(data, entry, wanted)
        except FetchPending:
            return Batches(memoryview(b""), wanted.start_offset)
        except OSError as error:
            raise self._unreadable(error) from error
        except DamagedBatch:
            self.channel.distrust()
            raise

    async def read_local(self, wanted: ReadRange) -> Batches:
        """As `read`, but never wait for object storage: start the download and raise `ApiError`."""
        with suppress(WouldBlock):
            if (batches := self.read_now(wanted)).data:
                return batches
            raise ApiError(Code.KAFKA_STORAGE_ERROR, "those records are coming from object storage")
        return await self.read(wanted)

    def prefetch(self, offset: int) -> bool:
        """Say whether a batch must come from object storage. If so, and the index is loaded, start
        to prefetch it."""
        if not (self.channel.is_evicted and self.base_offset <= offset < self.summary.end_offset):
            return False
        if self._index is None:
            return True
        entry = self._index.by_offset(offset)
        return self.channel.prefetch(entry.position, _read_size(entry, 0))

    def read_ahead(self, wanted: ReadRange) -> None:
        """Start the disk read that `read` would need for these batches, if they are not hot."""
        if self._index is not None and not self.channel.is_evicted:
            entry = self._index.by_offset(wanted.start_offset)
            if self.channel.block_at(entry.position) is None:
                size_bytes = _read_size(entry, wanted.max_bytes)
                check = partial(_intact_positions, entry.offset, wanted)
                self._storage.read_ahead.start(self.channel, entry.position, size_bytes, check)

    async def read(self, wanted: ReadRange, *, promote: bool = False) -> Batches:
        """As `read_now`, but wait for whichever tier has the batches.

        With `promote`, first copy them from disk into a hot block, if there is room to lease that
        block to a trainer on this host.
        """
        started, index = monotonic(), await self.index()
        if batches := self._read_hot(index, wanted):
            return batches
        entry = index.by_offset(wanted.start_offset)
        if promote and self.channel.policy is not EvictionPolicy.DRAIN:
            async with self._promoting:  # Of several concurrent readers, only one reads the disk.
                await self._promote(index, entry)
        batches = self._read_hot(self._index or index, wanted) or await self._read_cold(
            entry, wanted
        )
        return batches._replace(disk_s=monotonic() - started)

    async def _promote(self, index: SegmentIndex, entry: IndexEntry) -> None:
        storage, start = self._storage, entry.position
        # Copy from one index entry to another, since a read never spans two blocks.
        end = index.last_boundary(
            min(self.channel.cold_until(start), max(start + _PROMOTION_BYTES, entry.end_position))
        )
        if end <= start or not storage.pool.may_lease(storage.pool.supply.size_for(end - start)):
            return
        with suppress(OSError):  # The ordinary read that follows will report the error.
            work = storage.threads.work
            data = await self.channel.read_cold(start, end - start, lambda data: data, work)

            def keep() -> None:
                # If the index has been reloaded meanwhile, its entries may be at other positions.
                if len(data) == end - start and self._index is index:
                    self.channel.promote(start, data)

            await storage.if_room(keep)

    async def _read_cold(self, entry: IndexEntry, wanted: ReadRange) -> Batches:
        channel, size_bytes = self.channel, _read_size(entry, wanted.max_bytes)
        select = partial(self._select_copied, entry=entry, wanted=wanted)
        try:
            if ahead := await self._storage.read_ahead.claim(channel, entry.position, size_bytes):
                data, intact = ahead
                start, end, offset = self._select(data, entry, wanted, intact.start, intact.stop)
                return Batches(data[start:end], offset)
            work = self._storage.threads.work
            return await channel.read_cold(entry.position, size_bytes, select, work)
        except OSError as error:
            raise self._unreadable(error) from error
        except DamagedBatch:
            self.channel.distrust()
            raise

    def _select_copied(self, data: memoryview, entry: IndexEntry, wanted: ReadRange) -> Batches:
        """Return the wanted batches from bytes that were read from a device, checking them all."""
        start, end, next_offset = self._select(data, entry, wanted, 0, 0)
        return Batches(data[start:end], next_offset)

    def _select(
        self,
        data: memoryview,
        entry: IndexEntry,
        wanted: ReadRange,
        checked_start: int,
        checked_end: int,
    ) -> tuple[int, int, int]:
        """Return where in `data` the wanted batches start and end, and their end offset."""
        start_offset, end_offset, max_bytes, max_epoch = wanted
        try:
            found = select_batches(
                data,
                entry.offset,
                start_offset,
                end_offset,
                max_bytes,
                max_epoch,
                crc32c,
                checked_start,
                checked_end,
            )
            if found[0] < found[1]:
                return found
        except ValueError:
            pass
        return self._select_past_damage(data[: entry.end_position - entry.position], entry, wanted)

    def _select_past_damage(
        self, data: memoryview, entry: IndexEntry, wanted: ReadRange
    ) -> tuple[int, int, int]:
        """Find the first wanted batch despite damage near it. Raises `DamagedBatch` if it is
        hit."""
        source = SegmentBytes(lambda at, size: data[at : at + size], len(data), entry.end_offset)
        position, offset = 0, entry.offset
        for found in walk(source, position, offset, wanted.max_epoch):
            if isinstance(found, Damage):
                position, offset = found.end_position, found.end_offset
                if offset > wanted.start_offset:
                    raise self._damaged(found, data[found.position : position])
            else:
                position, offset = position + len(found[1]), found[0].end_offset
                if offset > wanted.start_offset:
                    return position - len(found[1]), position, offset
        raise self._damaged(Damage(position, position, offset, entry.end_offset), data[:0])

    def _damaged(self, damage: Damage, data: memoryview) -> DamagedBatch:
        if not self.replaced and damage.base_offset not in self._reported:
            self._reported.add(damage.base_offset)
            log.error("%s: %s", self.channel.path, damage)
        is_being_mended = self._storage.damage_reports.add(self.channel, damage.base_offset)
        return DamagedBatch(damage, bytes(data), is_being_mended=is_being_mended)

    def _unreadable(self, error: OSError) -> ApiError:
        if self.channel.dropped:
            return ApiError(Code.OFFSET_OUT_OF_RANGE, "those records have just been deleted")
        if isinstance(error, BucketError):
            warn_seldom(f"object storage cannot be read: {error}", by="object storage")
            cause = "object storage cannot be read; see the broker's log, and try again"
            return ApiError(Code.KAFKA_STORAGE_ERROR, cause)
        log.error("cannot read %s: %s", self.channel.path, error.strerror)
        return ApiError(Code.KAFKA_STORAGE_ERROR, f"the disk cannot be read: {error.strerror}")


def _intact_positions(first_offset: int, wanted: ReadRange, data: memoryview) -> range:
    try:
        start, end, _ = select_batches(data, first_offset, *wanted, crc32c)
    except ValueError:
        return range(0)
    return range(start, end)


def _read_size(entry: IndexEntry, max_bytes: int) -> int:
    """Return how many bytes to read from an index entry so that the first wanted batch is whole."""
    return max(entry.end_position - entry.position, INTERVAL_BYTES + max_bytes)
