"""Divides a partition with one row per record into blocks: runs of equally many records.

If every offset is a committed record, the boundaries are computed without a scan. After
transactions or compaction some offsets are not, so the batches are scanned once and the result is
cached. Both methods give the same blocks for a range that has no gaps.

Saved stream states rely on these boundaries, and on the estimate of a record's size.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from cachetools import LRUCache

from headrace.connection.feed import BlockRange
from headrace.units import KIB
from headrace_broker.feed.committed import FirstRecord, committed_offsets, first_record
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.threads import Offload

_RUN_BYTES = 900 * KIB
_MAX_RUN_RECORDS = 8192
_REMEMBERED_RANGES = 4096


class RecordBlocks(NamedTuple):
    """The blocks of one partition's range."""

    ranges: list[BlockRange]
    record_bytes: int
    """The mean size of a record, estimated from the first batch."""


class RecordBlockPlanner:
    """Divides ranges of offsets into blocks, and caches the results that needed a scan."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._scanning = asyncio.Lock()
        self._scanned = LRUCache[tuple[UUID, BlockRange, int], RecordBlocks](_REMEMBERED_RANGES)

    async def plan(self, topic: Topic, whole: BlockRange) -> RecordBlocks:
        """Divide a range into blocks of about `_RUN_BYTES` and at most `_MAX_RUN_RECORDS`."""
        if (first := await first_record(topic, whole, self._offload)) is None:
            return RecordBlocks([], 0)
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        partition = topic.partition(index)
        step = max(1, min(_RUN_BYTES // first.record_bytes, _MAX_RUN_RECORDS))
        if not any(summary.irregular for summary in partition.summaries(start, end)):
            return _runs(whole, range(start, end, step), first)
        key = (topic.id, whole, partition.rewrites)
        async with self._scanning:  # Every rank asks at once, and one scan serves them all.
            if key not in self._scanned:
                starts: list[int] = []
                count = 0
                async for offsets in committed_offsets(topic, whole, self._offload):
                    starts += offsets[-count % step :: step]
                    count += len(offsets)
                self._scanned[key] = _runs(whole, starts, first)
            return self._scanned[key]


def _runs(whole: BlockRange, starts: Sequence[int], first: FirstRecord) -> RecordBlocks:
    ends = [*starts[1:], whole.end_offset]
    ranges = [BlockRange(whole.partition, *pair) for pair in zip(starts, ends, strict=True)]
    return RecordBlocks(ranges, first.record_bytes)
