"""A partition: an ordered list of segments, of which the last takes the appends.

Invariants:
- Offsets have no gaps: each segment starts where the one before it ends, and so does each batch.
- Readers see nothing at or past the high watermark, which covers only what could be acknowledged.
- Every transaction with a record below the stable offset has its marker in the log.
"""

import asyncio
import time
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import TypeVar
from uuid import UUID

from headrace.formats.batch import (
    Header,
    build_marker,
    read_header,
    read_records,
    split_batches,
    stamp,
)
from headrace_broker.errors import Code, Refused
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.config import LogConfig
from headrace_broker.log.damage import DamagedBatch
from headrace_broker.log.index import INTERVAL_BYTES, Index, Summary, Tables
from headrace_broker.log.producers import Producers
from headrace_broker.log.segment import Batches, Segment, Wanted
from headrace_broker.log.validation import Checked, Table
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.storage import Stalled, Storage

T = TypeVar("T")

_BASE_OFFSET = attrgetter("base_offset")
_MARKER_OFFSET = attrgetter("marker_offset")
_NOTHING = memoryview(b"")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Partition:
    def __init__(
        self,
        storage: Storage,
        topic_id: UUID,
        index: int,
        config: LogConfig,
        *,
        leader_epoch: int,
        segments: Sequence[Segment] = (),
        producers: Producers | None = None,
    ) -> None:
        self.topic_id = topic_id
        self.index = index
        self.config = config
        self.leader_epoch = leader_epoch
        self.epoch_starts: Sequence[int] = ()
        """The offset at which each of the latest epochs began, ending with the current one."""
        self.producers = producers or Producers()
        self.deleted = False
        self.held_offset: int | None = None
        """Retention and compaction change nothing from here on."""
        self.rewrites = 0
        """How often compaction has changed it in this run."""
        self.watchers: set[Callable[[], None]] = set()
        """Called when the high watermark moves or the partition is deleted."""
        self._storage = storage
        self._backlog = storage.migrator.backlog
        self._swap: asyncio.Event | None = None
        self.segments = list(segments) or [self._new_segment(0)]
        self.start_offset = self.segments[0].base_offset
        self.high_watermark = self.end_offset
        self.configure(config)

    def configure(self, config: LogConfig) -> None:
        max_bytes = min(config.max_message_bytes, self._storage.pool.max_append_bytes)
        fits = max_bytes == config.max_message_bytes
        self.config = config if fits else replace(config, max_message_bytes=max_bytes)
        for segment in self.segments:
            segment.channel.policy = config.hot_policy

    @property
    def end_offset(self) -> int:
        return self.segments[-1].summary.end_offset

    @property
    def stable_offset(self) -> int:
        if not (open := self.producers.open):
            return self.high_watermark
        return min(self.high_watermark, max(min(open.values()), self.start_offset))

    @property
    def max_timestamp(self) -> int:
        return max(segment.summary.max_timestamp for segment in self.segments)

    def is_durable(self, end_offset: int) -> bool:
        """Say whether the segments that have offsets below this would survive a power cut."""
        channel = self.segments[self._number_at(end_offset - 1)].channel
        return channel.durable_bytes == channel.size_bytes  # They become so in order.

    def append(self, batch: memoryview, checked: Checked) -> int:
        """Append a client's checked batch, unless it is a retry, and return its base offset.

        Raises `Refused` or `Backpressure`, with nothing appended.
        """
        header, tables = checked
        if header.producer_id >= 0 and (original := self.producers.check(header)) is not None:
            if self._storage.migrator.failure and not self.config.acks_hot:
                raise Backpressure
            self._expose_when_due(self.end_offset)  # The original may still await its sync.
            return original
        backlog = self._backlog
        if backlog.size_bytes >= backlog.room_bytes:  # What room is left is for the broker's own.
            raise Backpressure if backlog.room_bytes > 0 else Stalled("the disk is full")
        base_offset = self._write(header, batch, tables)
        if header.producer_id >= 0:
            self.producers.record(header, base_offset)
        return base_offset

    def append_own(self, batch: memoryview) -> int:
        """As `append`, for a batch that a coordinator has made."""
        base_offset = self._write(header := read_header(batch), batch, ())
        if header.producer_id >= 0:
            self.producers.record(header, base_offset)
        return base_offset

    def end_transaction(self, producer_id: int, epoch: int, *, commit: bool) -> None:
        """Append a marker. Raises `Refused` or `Backpressure`."""
        marker = build_marker(producer_id, epoch, commit=commit, timestamp=now_ms())
        offset = self._write(header := read_header(marker), marker, ())
        if aborted := self.producers.end(header, offset, commit=commit):
            self.segments[-1].summary.aborted.append(aborted)

    def _write(self, header: Header, batch: memoryview, tables: Sequence[Table]) -> int:
        if self.deleted:
            raise _deleted()
        segment = self.segments[-1]
        summary = segment.summary
        base_offset = summary.end_offset
        if summary.size_bytes + len(batch) > self.config.roll_bytes and summary.size_bytes:
            segment = self.roll()
        stamp(batch, base_offset=base_offset, leader_epoch=self.leader_epoch)
        segment.append(header, batch, tables)
        self._expose_when_due(segment.summary.end_offset)
        return base_offset

    def _expose_when_due(self, end_offset: int) -> None:
        if self.config.acks_hot:
            self.high_watermark = end_offset
            for watcher in self.watchers:
                watcher()
        else:
            self._storage.migrator.when_durable(partial(self._expose, end_offset))

    def _expose(self, end_offset: int) -> None:
        self.high_watermark = max(self.high_watermark, end_offset)
        for watcher in self.watchers:
            watcher()

    def roll(self) -> Segment:
        self.segments[-1].seal(self.producers, now_ms())
        self.segments.append(self._new_segment(self.end_offset))
        return self.segments[-1]

    def channel_id(self, base_offset: int) -> ChannelId:
        return ChannelId(self.topic_id, self.index, base_offset)

    def _new_segment(self, base_offset: int) -> Segment:
        index, id = Index(Summary(base_offset)), self.channel_id(base_offset)
        segment = Segment(self._storage, id, index.summary, index, now_ms())
        segment.channel.policy = self.config.hot_policy
        return segment

    def drop_oldest(self, count: int) -> list[Segment]:
        dropped, self.segments = self.segments[:count], self.segments[count:]
        for segment in dropped:
            segment.channel.drop()
        return dropped

    @contextmanager
    def replacing(self, new: Segment) -> Iterator[None]:
        """Put a segment in the place of those that it covers. Reads wait until the block ends."""
        first, end = (self._number_at(at) for at in (new.base_offset, new.summary.end_offset))
        for segment in self.segments[first:end]:
            segment.replaced = True
            segment.channel.drop()
        new.channel.policy = self.config.hot_policy
        self.segments[first:end] = [new]
        self.rewrites += 1
        self._swap = swap = asyncio.Event()
        try:
            yield
        finally:
            self._swap = None
            swap.set()

    def delete(self) -> None:
        self.deleted = True
        for segment in self.segments:
            segment.channel.drop()
        self._expose(self.high_watermark)

    def check_leader_epoch(self, epoch: int) -> None:
        if epoch not in (-1, self.leader_epoch):
            old = epoch < self.leader_epoch
            code = Code.FENCED_LEADER_EPOCH if old else Code.UNKNOWN_LEADER_EPOCH
            raise Refused(code, f"the leader epoch is {self.leader_epoch}, not {epoch}")

    def end_of_epoch(self, epoch: int) -> int:
        """Return the offset below which an epoch's records are all still in the log."""
        later = self.leader_epoch - epoch
        return min([self.end_offset, *(self.epoch_starts[-later:] if later else ())])

    def _number_at(self, offset: int) -> int:
        return max(bisect_right(self.segments, offset, key=_BASE_OFFSET) - 1, 0)

    def summaries(self, start_offset: int, end_offset: int) -> list[Summary]:
        first, last = self._number_at(start_offset), self._number_at(end_offset - 1)
        return [segment.summary for segment in self.segments[first : last + 1]]

    def aborted(self, start_offset: int, end_offset: int) -> list[Aborted]:
        """Return the aborted transactions that overlap a range, in the order that they ended."""
        found = []
        for segment in islice(self.segments, self._number_at(start_offset), None):
            aborted = segment.summary.aborted
            for number in range(
                bisect_left(aborted, start_offset, key=_MARKER_OFFSET), len(aborted)
            ):
                if (each := aborted[number]).first_offset < end_offset:
                    found.append(each)
                if each.stable_offset >= end_offset:
                    return found
        return found

    def read_now(self, start_offset: int, *, max_bytes: int, end_offset: int) -> Batches:
        """Return the batch that holds `start_offset`, and some after it, up to `end_offset`.

        Raises `Refused`, or `WouldBlock` if they are not in the hot tier.
        """
        self.check_offset(start_offset)
        if start_offset >= end_offset:
            return Batches(_NOTHING, start_offset)
        segment = self.segments[self._number_at(start_offset)]
        return segment.read_now(Wanted(start_offset, end_offset, max_bytes, self.leader_epoch))

    async def read(
        self,
        start_offset: int,
        *,
        max_bytes: int,
        end_offset: int | None = None,
        promote: bool = False,
    ) -> Batches:
        """As `read_now`, from either tier, and never past the high watermark."""
        self.check_offset(start_offset)
        end = self.high_watermark if end_offset is None else min(end_offset, self.high_watermark)
        if start_offset >= end:
            return Batches(_NOTHING, start_offset)
        wanted = Wanted(start_offset, end, max_bytes, self.leader_epoch)
        return await self._with_segment(start_offset, lambda s: s.read(wanted, promote=promote))

    def check_offset(self, offset: int) -> None:
        if self.deleted:
            raise _deleted()
        if not self.start_offset <= offset <= self.end_offset:
            raise Refused(
                Code.OFFSET_OUT_OF_RANGE,
                f"partition {self.index} has offsets {self.start_offset} to {self.end_offset}, "
                f"not {offset}",
            )

    async def _with_segment(self, offset: int, use: Callable[[Segment], Awaitable[T]]) -> T:
        """Use the segment at an offset, and its successor if compaction replaces it meanwhile."""
        while True:
            while self._swap:
                await self._swap.wait()
            self.check_offset(offset)
            segment = self.segments[self._number_at(offset)]
            try:
                result = await use(segment)
                if not segment.replaced:  # Or its aborted records would outlive the list of aborts.
                    return result
            except Refused:
                if not segment.replaced:
                    raise

    async def find_time(self, timestamp: int) -> tuple[int, int, int] | None:
        """Return the offset, time and leader epoch of the first record at or after a time."""
        offset = self.start_offset
        while True:
            later = (s for s in self.segments if s.summary.end_offset > offset)
            segment = next((s for s in later if s.summary.max_timestamp >= timestamp), None)
            if segment is None:
                return None
            offset = max(offset, segment.base_offset, self.start_offset)
            mark = (await self._with_segment(offset, Segment.index)).by_time(timestamp)
            offset = max(offset, mark.offset, self.start_offset)
            try:
                batches = await self.read(offset, max_bytes=INTERVAL_BYTES)
            except DamagedBatch as damaged:
                offset = damaged.damage.end_offset
                continue
            if not batches.data:
                return None
            search = partial(_first_since, memoryview(bytes(batches.data)), timestamp, offset)
            if found := await self._storage.threads.work(search):
                return found
            offset = batches.end_offset

    async def tables(self, start_offset: int, end_offset: int) -> Tables:
        """Return what the indexes know of the table records in a range."""
        found = Tables.empty()
        while start_offset < end_offset:
            index = await self._with_segment(start_offset, Segment.index)
            found.extend(index.tables.between(start_offset, end_offset))
            start_offset = index.summary.end_offset
        return found


def _deleted() -> Refused:
    return Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, "the topic has been deleted")


def _first_since(data: memoryview, timestamp: int, offset: int) -> tuple[int, int, int] | None:
    for header, batch in split_batches(data):
        for record in read_records(header, batch) if header.max_timestamp >= timestamp else ():
            if record.timestamp >= timestamp and record.offset >= offset:
                return record.offset, record.timestamp, header.leader_epoch
    return None
