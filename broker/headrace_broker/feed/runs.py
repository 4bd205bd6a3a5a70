"""Cutting a topic with one row per record into blocks: runs of equally many committed records.

Where every offset is such a record, that is arithmetic. Where there are transactions or compaction
the batches are read through once, and the runs come out the same if there prove to be no holes.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple
from uuid import UUID

from headrace.formats.batch import Header, records_of, split_batches
from headrace.formats.feed import Range
from headrace.formats.kernel import list_records
from headrace.units import KIB, MIB
from headrace_broker.cluster.topics import Topic
from headrace_broker.log.aborts import Aborts
from headrace_broker.tiers.threads import Offload

_RUN_BYTES = 900 * KIB
_MAX_RUN_RECORDS = 8192
_REMEMBERED_RANGES = 4096


class Runs(NamedTuple):
    ranges: list[Range]
    records: list[int]
    record_bytes: int
    """Going by the first batch."""


class First(NamedTuple):
    offset: int
    record_bytes: int


class Cutter:
    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._scanning = asyncio.Lock()
        self._scanned: OrderedDict[tuple[UUID, Range, int], Runs] = OrderedDict()

    async def cut(self, topic: Topic, whole: Range) -> Runs:
        if (first := await first_record(topic, whole, self._offload)) is None:
            return Runs([], [], 0)
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        partition = topic.partition(index)
        step = max(1, min(_RUN_BYTES // first.record_bytes, _MAX_RUN_RECORDS))
        if not any(summary.irregular for summary in partition.summaries(start, end)):
            return _runs(whole, range(start, end, step), step, end - start, first)
        key = (topic.id, whole, partition.rewrites)
        async with self._scanning:  # Every rank asks at once.
            if key not in self._scanned:
                starts: list[int] = []
                count = 0
                async for batches in _committed(topic, whole, MIB):
                    for offsets in await self._offload(partial(_offsets_of, batches, whole)):
                        starts += offsets[-count % step :: step]
                        count += len(offsets)
                self._scanned[key] = _runs(whole, starts, step, count, first)
                if len(self._scanned) > _REMEMBERED_RANGES:
                    self._scanned.popitem(last=False)
            return self._scanned[key]


def _runs(whole: Range, starts: Sequence[int], step: int, count: int, first: First) -> Runs:
    ends = [*starts[1:], whole.end_offset]
    ranges = [Range(whole.partition, *pair) for pair in zip(starts, ends, strict=True)]
    return Runs(ranges, [min(step, count - at) for at in range(0, count, step)], first.record_bytes)


async def first_record(topic: Topic, within: Range, offload: Offload) -> First | None:
    async for batches in _committed(topic, within, 32 * KIB):
        if found := await offload(partial(_first_of, batches, within)):
            return found
    return None


async def _committed(
    topic: Topic, within: Range, max_bytes: int
) -> AsyncIterator[list[tuple[Header, memoryview]]]:
    partition, offset, end = (
        topic.partition(within.partition),
        within.start_offset,
        within.end_offset,
    )
    aborts = Aborts(partition.aborted(offset, end))
    while offset < end:
        batches = await partition.read(offset, max_bytes=max_bytes, end_offset=end)
        offset, copy = batches.end_offset, memoryview(bytes(batches.data))
        yield [(header, batch) for header, batch in split_batches(copy) if aborts.shows(header)]


def _first_of(batches: list[tuple[Header, memoryview]], within: Range) -> First | None:
    for header, batch in batches:
        if offsets := _offsets(header, batch, within):
            return First(offsets[0], len(records_of(header, batch)) // header.record_count)
    return None


def _offsets_of(batches: list[tuple[Header, memoryview]], within: Range) -> list[Sequence[int]]:
    return [_offsets(header, batch, within) for header, batch in batches]


def _offsets(header: Header, batch: memoryview, within: Range) -> Sequence[int]:
    span = range(
        max(header.base_offset, within.start_offset), min(header.end_offset, within.end_offset)
    )
    if header.record_count == header.last_offset_delta + 1:
        return span
    offsets = (header.base_offset + record[0] for record in list_records(records_of(header, batch)))
    return [offset for offset in offsets if offset in span]
