"""Measures how far a following stream is behind: its backlog, and all that has arrived since."""

from functools import partial

import msgspec

from headrace.connection.feed import Backlog, BlockRange, Lag
from headrace_broker.clock import now_ms
from headrace_broker.feed.committed import committed_offsets, committed_tables, first_record
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.leader_router import LeaderRouter, LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.threads import Offload

_MAX_SCANNED_OFFSETS = 20_000
"""Past this many, transaction markers and aborted records are counted as rows, to save a scan."""


class _PartitionLag(msgspec.Struct, array_like=True):
    new_rows: int
    oldest_ms: int | None


_MEASURE = LeaderRpc[Backlog, _PartitionLag]("measure-lag", Backlog, _PartitionLag, timeout_s=5.0)


class LagMeter:
    """Asks a topic's leaders for a stream's lag, and answers for the partitions led here."""

    def __init__(self, leaders: LeaderRouter, offload: Offload) -> None:
        self._leaders = leaders
        self._offload = offload
        leaders.register_handler(_MEASURE, self._measure)

    async def lag(self, topic: Topic, backlog: Backlog) -> Lag:
        """Return the lag. Rows after the backlog count whatever filters would keep of them."""
        parts = await self._leaders.ask(_MEASURE, parts_of(topic), backlog)
        rows = backlog.rows + sum(each.new_rows for each in parts)
        times = [each.oldest_ms for each in parts if each.oldest_ms is not None]
        return Lag(rows, max(now_ms() - min(times), 0) / 1000 if rows and times else 0.0)

    async def _measure(self, led: LedPartitions, backlog: Backlog) -> list[_PartitionLag]:
        found = []
        for topic, partition in led:
            partition.require_caught_up()
            rest = partial(_rest_of, partition)
            oldest = await first_record(topic, rest(backlog.oldest_offsets), self._offload)
            rows = await self._count(topic, rest(backlog.ends)) if oldest else 0
            has_time = oldest and oldest.timestamp >= 0
            found.append(_PartitionLag(rows, oldest.timestamp if oldest and has_time else None))
        return found

    async def _count(self, topic: Topic, within: BlockRange) -> int:
        index, start, end = within.partition, within.start_offset, within.end_offset
        if start == end:
            return 0
        partition = topic.partition(index)
        if (tables := await committed_tables(partition, start, end)).offsets:
            return sum(tables.rows)
        is_irregular = any(summary.irregular for summary in partition.summaries(start, end))
        if not is_irregular or end - start > _MAX_SCANNED_OFFSETS:
            return end - start
        return sum([len(each) async for each in committed_offsets(topic, within, self._offload)])


def _rest_of(partition: Partition, offsets: tuple[int, ...]) -> BlockRange:
    """Return what a partition has from its entry in `offsets` on, or all of it if it has none."""
    start = offsets[partition.index] if partition.index < len(offsets) else 0
    end = partition.last_stable_offset
    return BlockRange(partition.index, min(max(start, partition.log_start_offset), end), end)
