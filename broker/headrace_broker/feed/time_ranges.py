"""Finds which blocks lie inside a time window, which lie outside, and which cross its bounds.

The time index has only the greatest timestamp so far, as Kafka's does. That rules out everything
before `since` with no read, and gives the timestamp of a large table unless it is late. A late
record can be anywhere, so the timestamps of the other blocks are read, without decoding their
values, and each block's least and greatest are remembered.
"""

import asyncio
from collections.abc import Hashable, Sequence
from functools import partial

from cachetools import LRUCache

from headrace.connection.feed import BlockRange
from headrace.connection.times import ALWAYS, EARLIEST, LATEST, TimeWindow
from headrace.records.batch import LOG_APPEND_TIME_BIT, read_records, records_of, split_batches
from headrace.records.kernel import least_timestamp_delta
from headrace.units import MIB
from headrace_broker.feed.blocks import content_key, owned, read_block
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Segment
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.threads import Offload

_REMEMBERED_BLOCKS = 250_000
_BYTES_PER_STEP = 2 * MIB
_BLOCKS_PER_STEP = 256

_TimeRange = tuple[int, int]
"""Bounds on a block's timestamps, both inclusive. They are exact for a block of one record."""


def first_segment_since(partition: Partition, since_ms: int) -> Segment | None:
    """Return the first segment that may have a record at or after a time."""
    segments = (each for each in partition.segments if each.summary.size_bytes)
    return next(
        (s for s in segments if s.summary.damaged or s.summary.max_timestamp >= since_ms), None
    )


async def first_offset_since(partition: Partition, window: TimeWindow) -> int:
    """Return an offset before which no record is in the window, by the time index alone."""
    if window.since_ms == EARLIEST:
        return 0
    if (segment := first_segment_since(partition, window.since_ms)) is None:
        offset = partition.end_offset
    elif segment.summary.damaged:
        offset = segment.base_offset
    else:
        offset = (await segment.index()).by_time(window.since_ms).offset
    return min(offset, window.since_end_offset)


class TimeRanges:
    """The time ranges of the blocks that were last asked about."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._ranges = LRUCache[Hashable, _TimeRange](_REMEMBERED_BLOCKS)

    async def windows(
        self, topic: Topic, blocks: Sequence[BlockRange], window: TimeWindow
    ) -> list[TimeWindow | None]:
        """Simplify a window for each of one partition's blocks. Raises `ApiError`.

        That gives `ALWAYS` if every record of the block is known to be in it, and None if none is.
        """
        if window == ALWAYS or not blocks:
            return [window] * len(blocks)
        first_offset = await first_offset_since(topic.replica(blocks[0].partition), window)
        candidates = [block for block in blocks if block.end_offset > first_offset]
        ranges: dict[BlockRange, _TimeRange] = {}
        for at in range(0, len(candidates), _BLOCKS_PER_STEP):
            ranges |= await self._ranges_of(topic, candidates[at : at + _BLOCKS_PER_STEP])
        return [_simplified(window, b, ranges[b]) if b in ranges else None for b in blocks]

    async def _ranges_of(
        self, topic: Topic, blocks: Sequence[BlockRange]
    ) -> dict[BlockRange, _TimeRange]:
        await asyncio.sleep(0)
        keys = {block: content_key(topic, block) for block in blocks}
        found = {block: self._ranges[key] for block, key in keys.items() if key in self._ranges}
        for block in (b for b in blocks if b.end_offset - b.start_offset == 1 and b not in found):
            index = await topic.replica(block.partition).segment_at(block.start_offset).index()
            if (timestamp := index.timestamp_at(block.start_offset)) is not None:
                found[block] = timestamp, timestamp
        missing = [block for block in reversed(blocks) if block not in found]
        while missing:
            step, step_bytes = {}, 0
            while missing and step_bytes < _BYTES_PER_STEP:
                block = missing.pop()
                step[block] = owned(await read_block(topic, block))
                step_bytes += len(step[block])
            found |= await self._offload(partial(_measure, step))
        self._ranges.update((key, found[block]) for block, key in keys.items())
        return found


def _simplified(window: TimeWindow, block: BlockRange, times: _TimeRange) -> TimeWindow | None:
    (least_ms, greatest_ms), last_offset = times, block.end_offset - 1
    if window.keeps(block.start_offset, least_ms) and greatest_ms < window.until_ms:
        return ALWAYS
    is_too_old = greatest_ms < window.since_ms and last_offset < window.since_end_offset
    return None if is_too_old or least_ms >= window.until_ms else window


def _measure(blocks: dict[BlockRange, memoryview]) -> dict[BlockRange, _TimeRange]:
    return {block: _time_range(data, block) for block, data in blocks.items()}


def _time_range(batches: memoryview, block: BlockRange) -> _TimeRange:
    times: list[int] = []
    for header, batch in split_batches(batches):
        if header.record_count == 1 or header.attributes & LOG_APPEND_TIME_BIT:
            times.append(header.max_timestamp)
        elif block.end_offset - block.start_offset == 1:
            records = read_records(header, batch)
            times += [each.timestamp for each in records if each.offset == block.start_offset]
        else:
            least_delta = least_timestamp_delta(records_of(header, batch))
            times += [header.base_timestamp + least_delta, header.max_timestamp]
    return min(times, default=LATEST), max(times, default=EARLIEST)
