"""Finds committed records, before an offset or by time, across aborted and compacted stretches."""

import asyncio
from collections import deque
from functools import partial

import msgspec

from headrace.connection.feed import BlockRange
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.committed import first_offset_since, next_committed_offsets
from headrace_broker.feed.service import Feed
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.leader_router import LeaderRpc, LedPartitions
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node

_SEARCH_S = 2.0
_TIME_SEARCH_S = 10.0


class LastRecords(msgspec.Struct):
    """The offsets of the last committed records before some offset, in order."""

    offsets: list[int]
    start_offset: int
    """Where the search ended. If it ran out of time, there are fewer offsets than were wanted."""


FIND_LAST = LeaderRpc[tuple[int, int], LastRecords](
    "find-last-records", tuple[int, int], LastRecords
)
"""Takes an offset, and how many records are wanted before it."""


def register_handlers(feed: Feed) -> None:
    feed.leaders.register_handler(FIND_LAST, partial(_find_last, feed.node))


async def _find_last(node: Node, led: LedPartitions, wanted: tuple[int, int]) -> list[LastRecords]:
    [(_, partition)], (before, count) = led, wanted
    partition.require_caught_up()
    end = max(min(before, partition.last_stable_offset), partition.log_start_offset)
    found, span, deadline = list[int](), count, monotonic() + _SEARCH_S
    async with node.quotas.turns:
        while len(found) < count and end > partition.log_start_offset:
            within = BlockRange(partition.index, max(end - span, partition.log_start_offset), end)
            offsets = await _last_in(node, partition, within, count - len(found), deadline)
            if offsets is None:
                break
            found, end, span = offsets + found, within.start_offset, 2 * span
    return [LastRecords(found, found[0] if len(found) == count else end)]


async def _last_in(
    node: Node, partition: Partition, within: BlockRange, count: int, deadline: float
) -> list[int] | None:
    """Return the last `count` committed offsets in a range, or None if time runs out."""
    start, end = within.start_offset, within.end_offset
    if not any(each.irregular for each in partition.summaries(start, end)):
        return list(range(start, end)[-count:])
    found = deque[int](maxlen=count)
    while start < end:
        if monotonic() > deadline:
            return None
        rest = BlockRange(partition.index, start, end)
        batches, start = await next_committed_offsets(partition, rest, node.storage.threads.work)
        for offsets in batches:
            found.extend(offsets[-count:])
    return list(found)


async def offset_at_time(node: Node, topic: Topic, partition: Partition, time_ms: int) -> int:
    """Return the offset of the first committed record at or after a time, or else of the end.

    ListOffsets, as in Kafka, also matches aborted records and transaction markers. A marker has
    the broker's time, so among back-dated records that answer is too early. Raises `ApiError`.
    """
    if (found := await partition.find_time(time_ms)) is None:
        return partition.high_watermark
    start, end = found[0], partition.last_stable_offset
    if start >= end or not any(each.irregular for each in partition.summaries(start, end)):
        return start
    within, work = BlockRange(partition.index, start, end), node.storage.threads.work
    try:
        async with asyncio.timeout(_TIME_SEARCH_S), node.quotas.turns:
            offset = await first_offset_since(topic, within, time_ms, work)
    except TimeoutError:
        raise ApiError(
            Code.INVALID_REQUEST,
            f"partition {partition.index} has too many records that are older than their "
            f"transactions to search by time in {_TIME_SEARCH_S:.0f} s; give an offset",
        ) from None
    return end if offset is None else offset
