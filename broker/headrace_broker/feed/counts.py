"""Counts the committed records of partitions, and the rows of their tables, for people to see.

A segment's summary gives the count of its records, unless transactions or compaction have left
gaps that it does not account for. Then the segment is read. Rows come from the segments' indexes.

What has been counted is remembered by segment, and only the records that have arrived since are
counted next time. A call stops at its deadline and reports the count as unknown, and the next call
goes on from there. Records are never read from object storage only to be counted.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress

import msgspec
from cachetools import LRUCache

from headrace.connection.feed import BlockRange, Snapshot
from headrace.connection.times import ALWAYS, TimeWindow
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError
from headrace_broker.feed.committed import committed_tables, next_committed_offsets
from headrace_broker.feed.time_ranges import TimeRanges
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.leader_router import LeaderRouter, LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.threads import Offload

BRIEF_S, PATIENT_S = 0.5, 8.0
"""How long to count rows for a page that refreshes, and for a caller that asks once."""
_READING_S = 0.5
"""How long one call may read records in order to count them."""
_REMEMBERED_RANGES = 200_000
_REMEMBERED_SNAPSHOTS = 20_000
_INDEXED_OFFSETS_PER_STEP = 20_000
_TIMED_OFFSETS_PER_STEP = 32


class Contents(msgspec.Struct, frozen=True, array_like=True):
    """What a range of a log has. A count is None if it is not known yet."""

    records: int | None = None
    tables: int | None = None
    rows: int | None = None

    @property
    def table_rows(self) -> int | None:
        """The rows, or None if there are no tables."""
        return self.rows if self.tables else None


def total(parts: Iterable[Contents]) -> Contents:
    columns = zip((0, 0, 0), *map(msgspec.structs.astuple, parts), strict=True)
    return Contents(*(None if None in column else sum(column) for column in columns))


class _Request(msgspec.Struct):
    timeout_s: float
    snapshot: Snapshot | None = None


_COUNT = LeaderRpc[_Request, Contents]("count-records", _Request, Contents)

_Sums = tuple[int, int]
"""A number of records, and of their rows."""
_Step = Callable[[BlockRange], Awaitable[tuple[_Sums, int]]]
"""Counts the first part of a range, and also returns the offset at which that part ends."""


class Counter:
    """Asks leaders what their partitions contain, and answers for the partitions led here."""

    def __init__(self, leaders: LeaderRouter, times: TimeRanges, offload: Offload) -> None:
        self._leaders = leaders
        self._times = times
        self._offload = offload
        self._progress = LRUCache[Hashable, tuple[_Sums, int]](_REMEMBERED_RANGES)
        self._snapshots = LRUCache[Snapshot, Contents](_REMEMBERED_SNAPSHOTS)
        leaders.register_handler(_COUNT, self._count_all)

    async def of_partitions(
        self, parts: Sequence[TopicIdPartition], *, timeout_s: float
    ) -> list[Contents]:
        """Return each partition's contents, up to its last stable offset."""
        return await self._ask(parts, _Request(timeout_s))

    async def of_snapshot(self, topic: Topic, snapshot: Snapshot, *, timeout_s: float) -> Contents:
        """Return a snapshot's contents. With time bounds, only its tables are counted."""
        if (found := self._snapshots.get(snapshot)) is None:
            if timeout_s <= 0:
                return Contents()
            parts = parts_of(topic)[: len(snapshot.ends)]
            found = total(await self._ask(parts, _Request(timeout_s, snapshot)))
            if found.tables is not None and (found.records is not None or snapshot.times):
                self._snapshots[snapshot] = found
        return found

    async def _ask(self, parts: Sequence[TopicIdPartition], request: _Request) -> list[Contents]:
        with suppress(ApiError):  # A leader is down, or is of the last release.
            return await self._leaders.ask(_COUNT, parts, request)
        return [Contents()] * len(parts)

    async def _count_all(self, led: LedPartitions, request: _Request) -> list[Contents]:
        now, found = monotonic(), []
        deadlines = now + request.timeout_s, now + min(request.timeout_s, _READING_S)
        for topic, partition in led:
            try:
                found.append(await self._count(topic, partition, request.snapshot, *deadlines))
            except ApiError:  # The records are damaged, or have just been deleted.
                found.append(Contents())
        return found

    async def _count(
        self,
        topic: Topic,
        partition: Partition,
        snapshot: Snapshot | None,
        index_deadline: float,
        read_deadline: float,
    ) -> Contents:
        index, window, found = partition.index, ALWAYS, []
        start, end = partition.log_start_offset, partition.last_stable_offset
        if snapshot:
            if snapshot.ends[index] > end:
                return Contents()
            start, end = max(snapshot.starts[index], start), snapshot.ends[index]
            window = snapshot.times.window(index) if snapshot.times else ALWAYS
        count_tables = partial(self._count_tables, topic, partition, window)
        count_records = partial(self._count_records, partition)
        # A summary counts aborted records too, so it is exact only after the last abort.
        aborted_at = max(
            (s.base_offset for s in partition.segments if s.summary.aborted), default=-1
        )
        for segment in list(partition.segments):
            summary, base_offset = segment.summary, segment.base_offset
            within = BlockRange(index, max(start, base_offset), min(end, summary.end_offset))
            if (span := within.end_offset - within.start_offset) <= 0:
                continue
            key = (topic.id, index, partition.rewrites, summary.clean_offset, within.start_offset)
            tables: _Sums | None = (0, 0)
            if segment.may_have_tables and summary.plain_records < summary.end_offset - base_offset:
                tables = await self._sum((key, window), within, count_tables, index_deadline)
            is_whole = span == summary.end_offset - base_offset
            if window != ALWAYS:
                records = None
            elif not summary.irregular:
                records = span
            elif tables and (not summary.plain_records or (is_whole and base_offset > aborted_at)):
                records = summary.plain_records + tables[0]
            else:
                deadline = 0 if segment.channel.is_evicted else read_deadline
                counted = await self._sum(key, within, count_records, deadline)
                records = counted[0] if counted else None
            found.append(Contents(records, *(tables or ())))
        return total(found)

    async def _sum(
        self, key: Hashable, within: BlockRange, step: _Step, deadline: float
    ) -> _Sums | None:
        """Add up the steps over a range, going on from the last call with the same key."""
        index, end = within.partition, within.end_offset
        nothing = (0, 0), within.start_offset
        if self._progress.get(key, nothing)[1] > end:
            key = key, end
        sums, offset = self._progress.get(key, nothing)
        while offset < end and monotonic() < deadline:
            (records, rows), offset = await step(BlockRange(index, offset, end))
            sums = sums[0] + records, sums[1] + rows
            self._progress[key] = sums, offset
            await asyncio.sleep(0)
        return sums if offset == end else None

    async def _count_tables(
        self, topic: Topic, partition: Partition, window: TimeWindow, within: BlockRange
    ) -> tuple[_Sums, int]:
        start, end = within.start_offset, within.end_offset
        step = _INDEXED_OFFSETS_PER_STEP if window == ALWAYS else _TIMED_OFFSETS_PER_STEP
        tables = await committed_tables(partition, start, end := min(start + step, end))
        rows: Sequence[int] = tables.rows
        if window != ALWAYS:
            blocks = [BlockRange(partition.index, at, at + 1) for at in tables.offsets]
            rows = list(compress(rows, await self._times.windows(topic, blocks, window)))
        return (len(tables.offsets), sum(rows)), end

    async def _count_records(self, partition: Partition, within: BlockRange) -> tuple[_Sums, int]:
        batches, end_offset = await next_committed_offsets(partition, within, self._offload)
        return (sum(map(len, batches)), 0), end_offset
