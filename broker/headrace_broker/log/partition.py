"""A partition: an ordered list of segments, of which the last takes the appends.

Invariants:
- Offsets have no gaps: each segment starts where the one before it ends.
- Readers see nothing at or past the high watermark, which covers only what could be acknowledged.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from uuid import UUID

from headrace.formats.batch import read_records, split_batches, stamp
from headrace_broker.errors import Code, Refused
from headrace_broker.log.index import Index, Summary, Tables
from headrace_broker.log.producers import Producers
from headrace_broker.log.retention import LogConfig
from headrace_broker.log.segment import Batches, Segment
from headrace_broker.log.validation import Checked
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.storage import Storage

_BASE_OFFSET = attrgetter("base_offset")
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
        acks_hot: bool,
        segments: Sequence[Segment] = (),
        producers: Producers | None = None,
    ) -> None:
        self.topic_id = topic_id
        self.index = index
        self.config = config
        self.leader_epoch = leader_epoch
        self.max_batch_bytes = min(config.max_message_bytes, storage.pool.max_append_bytes)
        self.producers = producers or Producers()
        self.deleted = False
        self.held_offset: int | None = None
        """Retention deletes nothing from here on."""
        self.watchers: set[Callable[[], None]] = set()
        """Called when the high watermark moves or the partition is deleted."""
        self._storage = storage
        self._acks_hot = acks_hot
        self.segments = list(segments) or [self._new_segment(0)]
        self.start_offset = self.segments[0].base_offset
        self.high_watermark = self.end_offset

    @property
    def end_offset(self) -> int:
        return self.segments[-1].summary.end_offset

    @property
    def max_timestamp(self) -> int:
        return max(segment.summary.max_timestamp for segment in self.segments)

    def append(self, batch: memoryview, checked: Checked) -> int:
        """Append a checked batch, unless it is a retry, and return its base offset.

        Raises `Refused` or `Backpressure`, with nothing appended.
        """
        if self.deleted:
            raise _deleted()
        header, tables = checked
        idempotent = header.producer_id >= 0
        if idempotent and (original := self.producers.check(header)) is not None:
            return original
        segment = self.segments[-1]
        summary = segment.summary
        base_offset = summary.end_offset
        if summary.size_bytes + len(batch) > self.config.roll_bytes and summary.size_bytes:
            segment = self.roll()
        stamp(batch, base_offset=base_offset, leader_epoch=self.leader_epoch)
        segment.append(header, batch, tables)
        if idempotent:
            self.producers.record(header, base_offset)
        if self._acks_hot:
            self._expose(segment.summary.end_offset)
        else:
            self._storage.migrator.when_durable(partial(self._expose, segment.summary.end_offset))
        return base_offset

    def _expose(self, end_offset: int) -> None:
        self.high_watermark = end_offset
        for watcher in self.watchers:
            watcher()

    def roll(self) -> Segment:
        self.segments[-1].seal(self.producers, now_ms())
        self.segments.append(self._new_segment(self.end_offset))
        return self.segments[-1]

    def _new_segment(self, base_offset: int) -> Segment:
        index = Index(Summary(base_offset))
        id = ChannelId(self.topic_id, self.index, base_offset)
        return Segment(self._storage, id, index.summary, index, now_ms())

    def drop_oldest(self, count: int) -> list[Segment]:
        dropped, self.segments = self.segments[:count], self.segments[count:]
        for segment in dropped:
            segment.channel.drop()
        return dropped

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

    def read_now(self, start_offset: int, *, max_bytes: int) -> Batches:
        """Return the batch that holds `start_offset`, and some of those after it that fit.

        Raises `Refused`, or `WouldBlock` if they are not in the hot tier.
        """
        segment = self._segment_for(start_offset)
        if segment is None:
            return Batches(_NOTHING, start_offset)
        return segment.read_now(start_offset, self.high_watermark, max_bytes)

    async def read(
        self,
        start_offset: int,
        *,
        max_bytes: int,
        end_offset: int | None = None,
        promote: bool = False,
    ) -> Batches:
        """As `read_now`, from either tier, and not past the batch that reaches `end_offset`."""
        segment = self._segment_for(start_offset)
        if segment is None:
            return Batches(_NOTHING, start_offset)
        end_offset = min(end_offset or self.high_watermark, self.high_watermark)
        return await segment.read(start_offset, end_offset, max_bytes, promote=promote)

    def _segment_for(self, offset: int) -> Segment | None:
        if self.deleted:
            raise _deleted()
        if not self.start_offset <= offset <= self.end_offset:
            raise Refused(
                Code.OFFSET_OUT_OF_RANGE,
                f"partition {self.index} has offsets {self.start_offset} to {self.end_offset}, "
                f"not {offset}",
            )
        if offset >= self.high_watermark:
            return None
        return self.segments[bisect_right(self.segments, offset, key=_BASE_OFFSET) - 1]

    async def find_time(self, timestamp: int) -> tuple[int, int, int] | None:
        """Return the offset, time and leader epoch of the first record at or after a time."""
        segment = next((s for s in self.segments if s.summary.max_timestamp >= timestamp), None)
        if segment is None:
            return None
        mark = (await segment.index()).by_time(timestamp)
        batches = await self.read(mark.offset, max_bytes=mark.end_position - mark.position)
        data = memoryview(bytes(batches.data))
        return await self._storage.threads.work(partial(_first_since, data, timestamp))

    async def tables(self, start_offset: int, end_offset: int) -> Tables:
        """Return what the indexes know of the table records in a range."""
        found = Tables.empty()
        for segment in list(self.segments):
            if segment.base_offset < end_offset and start_offset < segment.summary.end_offset:
                found.extend((await segment.index()).tables.between(start_offset, end_offset))
        return found


def _deleted() -> Refused:
    return Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, "the topic has been deleted")


def _first_since(data: memoryview, timestamp: int) -> tuple[int, int, int] | None:
    for header, batch in split_batches(data):
        if header.max_timestamp >= timestamp:
            record = next(r for r in read_records(header, batch) if r.timestamp >= timestamp)
            return record.offset, record.timestamp, header.leader_epoch
    return None
