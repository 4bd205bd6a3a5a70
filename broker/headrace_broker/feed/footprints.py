"""Measures how many bytes a hold keeps, and how many of them are past retention.

A segment is *expired* if retention would have deleted it but for holds and named snapshots.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from headrace_broker.clock import now_ms
from headrace_broker.log import retention
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Segment
from headrace_broker.metadata.leader_router import LeaderRouter, LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.topics import Topic


class Footprint(msgspec.Struct, array_like=True):
    """The end offsets and cumulative sizes of a partition's segments, oldest first."""

    retained_offset: int
    """Where the partition would start if nothing were held."""
    end_offsets: list[int]
    positions: list[int]
    """The total size in bytes before each segment, followed by the total of all segments."""

    @classmethod
    def of(cls, partition: Partition, *, whole: bool = False, local: bool = False) -> "Footprint":
        """Measure the expired segments, or all with `whole`. `local` counts only bytes on disk."""

        def size_bytes(segment: Segment) -> int:
            return 0 if local and segment.channel.is_evicted else segment.summary.size_bytes

        offset = retained_offset(partition)
        segments = [s for s in partition.segments if whole or s.summary.end_offset <= offset]
        end_offsets = [segment.summary.end_offset for segment in segments]
        return cls(offset, end_offsets, list(accumulate(map(size_bytes, segments), initial=0)))

    def position(self, offset: int) -> int:
        """Return the bytes of the segments that lie wholly before an offset."""
        return self.positions[bisect_right(self.end_offsets, offset)]

    def expired_bytes(self, start_offset: int) -> int:
        """Return the size of the expired segments that a hold from `start_offset` keeps."""
        return max(self.position(self.retained_offset) - self.position(start_offset), 0)


def retained_offset(partition: Partition) -> int:
    """Return the log start offset that retention would give a partition if nothing were held."""
    count = retention.deletable(
        partition.segments,
        partition.config,
        now_ms=now_ms(),
        start_offset=partition.log_start_offset,
        held_offset=partition.last_stable_offset,
    )
    return max(partition.log_start_offset, partition.segments[count].base_offset)


def held_bytes(footprints: Sequence[Footprint], starts: Sequence[int]) -> int:
    """Return the size of the measured segments that a hold from `starts` keeps."""
    pairs = zip(footprints, starts, strict=False)
    return sum(each.positions[-1] - each.position(start) for each, start in pairs)


def expired_bytes(footprints: Sequence[Footprint], starts: Sequence[int]) -> int:
    return sum(map(Footprint.expired_bytes, footprints, starts))


_MEASURE = LeaderRpc[bool, Footprint]("measure-partitions", bool, Footprint, timeout_s=5.0)


class Footprints:
    """Collects a topic's footprints from the leaders of its partitions."""

    def __init__(self, leaders: LeaderRouter) -> None:
        self._leaders = leaders
        leaders.register_handler(_MEASURE, self._measure)

    async def of(self, topic: Topic, *, whole: bool = False) -> list[Footprint]:
        """Return each partition's footprint. Raises `ApiError`."""
        return await self._leaders.ask(_MEASURE, parts_of(topic), whole)

    async def _measure(self, led: LedPartitions, whole: bool) -> list[Footprint]:
        return [Footprint.of(partition, whole=whole) for _, partition in led]
