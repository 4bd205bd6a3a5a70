"""Finds the committed records in a range of offsets.

Transaction markers, aborted records and offsets that compaction has removed are skipped.
"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import NamedTuple

from headrace.connection.feed import BlockRange
from headrace.connection.times import TimeWindow
from headrace.records.batch import Header, RecordValue, read_records, records_of, split_batches
from headrace.records.kernel import list_records
from headrace.units import KIB, MIB
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.index import TableIndex
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.threads import Offload


class FirstRecord(NamedTuple):
    """The first committed record in a range."""

    offset: int
    record_bytes: int
    """The mean uncompressed size of the records in its batch."""
    timestamp: int


async def committed_tables(partition: Partition, start_offset: int, end_offset: int) -> TableIndex:
    """Return the index entries of the table records in a range, without aborted ones."""
    # List the aborted transactions before the await: compaction forgets one once it has dropped
    # that transaction's tables.
    aborted = partition.aborted(start_offset, end_offset)
    tables = await partition.tables(start_offset, end_offset)
    if not aborted:
        return tables
    covered = map(Aborts(aborted).cover, tables.producer_ids, tables.offsets)
    return tables.where([not each for each in covered])


async def committed_offsets(
    topic: Topic, within: BlockRange, offload: Offload
) -> AsyncIterator[Sequence[int]]:
    """Yield the offsets of the committed records in a range, one batch at a time."""
    async for batches in _committed(topic, within, MIB):
        for offsets in await offload(partial(_offsets_of, batches, within)):
            yield offsets


async def next_committed_offsets(
    partition: Partition, within: BlockRange, offload: Offload
) -> tuple[list[Sequence[int]], int]:
    """Read once. Return the committed offsets in each batch, and where the next read starts."""
    start, end, rewrites = within.start_offset, within.end_offset, partition.rewrites
    batches = await partition.read(start, max_bytes=256 * KIB, end_offset=end)
    if partition.rewrites != rewrites:  # Compaction may have forgotten an abort meanwhile.
        return [], start
    end, data = min(batches.end_offset, end), memoryview(bytes(batches.data))
    aborts = Aborts(partition.aborted(start, end))

    def find() -> list[Sequence[int]]:
        committed = [each for each in split_batches(data) if aborts.has_committed_records(each[0])]
        return _offsets_of(committed, within)

    return await offload(find), end


async def committed_records(
    topic: Topic, within: BlockRange, window: TimeWindow, offload: Offload
) -> AsyncIterator[list[RecordValue]]:
    """Yield the committed records in a range and a window, but no tombstone, batch by batch."""
    async for batches in _committed(topic, within, 256 * KIB):
        for header, batch in batches:
            yield await offload(partial(_records_of, header, batch, within, window))


def _records_of(
    header: Header, batch: memoryview, within: BlockRange, window: TimeWindow
) -> list[RecordValue]:
    return [
        record
        for record in read_records(header, batch)
        if within.start_offset <= record.offset < within.end_offset
        and record.value is not None
        and window.keeps(record.offset, record.timestamp)
    ]


async def first_record(topic: Topic, within: BlockRange, offload: Offload) -> FirstRecord | None:
    async for batches in _committed(topic, within, 32 * KIB):
        if found := await offload(partial(_first_of, batches, within)):
            return found
    return None


async def first_offset_since(
    topic: Topic, within: BlockRange, timestamp: int, offload: Offload
) -> int | None:
    """Return the offset of the first committed record in a range that is at or after a time."""

    def find(batches: list[tuple[Header, memoryview]]) -> int | None:
        late_enough = (each for each in batches if each[0].max_timestamp >= timestamp)
        for record in chain.from_iterable(starmap(read_records, late_enough)):
            if record.timestamp >= timestamp and record.offset >= within.start_offset:
                return record.offset
        return None

    async for batches in _committed(topic, within, 256 * KIB):
        if (found := await offload(partial(find, batches))) is not None:
            return found
    return None


async def _committed(
    topic: Topic, within: BlockRange, max_bytes: int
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
        yield [
            (header, batch)
            for header, batch in split_batches(copy)
            if aborts.has_committed_records(header)
        ]


def _first_of(batches: list[tuple[Header, memoryview]], within: BlockRange) -> FirstRecord | None:
    for header, batch in batches:
        if offsets := _offsets(header, batch, within):
            record = next(each for each in read_records(header, batch) if each.offset == offsets[0])
            record_bytes = len(records_of(header, batch)) // header.record_count
            return FirstRecord(record.offset, record_bytes, record.timestamp)
    return None


def _offsets_of(
    batches: list[tuple[Header, memoryview]], within: BlockRange
) -> list[Sequence[int]]:
    return [_offsets(header, batch, within) for header, batch in batches]


def _offsets(header: Header, batch: memoryview, within: BlockRange) -> Sequence[int]:
    span = range(
        max(header.base_offset, within.start_offset), min(header.end_offset, within.end_offset)
    )
    if header.record_count == header.last_offset_delta + 1:
        return span
    offsets = (header.base_offset + record[0] for record in list_records(records_of(header, batch)))
    return [offset for offset in offsets if offset in span]
