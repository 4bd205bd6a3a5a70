"""Reading a segment batch by batch, to rebuild what is known of it."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from headrace.records import batch as batches
from headrace.records.batch import HEADER_BYTES, Header
from headrace.records.kernel import check_records
from headrace.units import MIB
from headrace_broker.log.damage import ANY_EPOCH, Damage, SegmentBytes, measure, mend_in
from headrace_broker.log.index import SegmentIndex, SegmentSummary
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.validation import TableRecordInfo, find_tables
from headrace_broker.tiers.device import Disk

log = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB

Batch = tuple[Header, memoryview]


def file_source(disk: Disk, path: Path, end_offset: int | None = None) -> SegmentBytes:
    return SegmentBytes(partial(disk.read, path), disk.size(path), end_offset)


def scan(
    disk: Disk,
    path: Path,
    index: SegmentIndex,
    producers: ProducerStates,
    *,
    vouched_bytes: int,
    end_offset: int | None = None,
) -> bool:
    """Extend `index` and `producers` over the batches that follow what the index covers.

    The first `vouched_bytes` were once whole, so damage there keeps its offsets, and readers who
    reach it are told. Past them it is what a torn write looks like, and ends the scan. Returns
    whether damage may have held more offsets than it has been given.
    """
    summary, file, guessed = index.summary, file_source(disk, path, end_offset), False
    vouched = file._replace(end_position=min(vouched_bytes, file.end_position))
    for found in walk(vouched, summary.size_bytes, summary.end_offset):
        if not isinstance(found, Damage):
            _note(found, index, producers)
            continue
        log.error("%s: %s", path, found)
        guessed |= found.guessed
        # A marker that went unseen would let its producer's next commit expose an abort.
        if batch := mend_in(file, found, ANY_EPOCH):
            _note((batches.read_header(batch), batch), index, producers)
        else:
            index.add_damage(found.size_bytes, found.end_offset)
    for intact in read_batches(file, summary.size_bytes, summary.end_offset):
        _note(intact, index, producers)
    return guessed


def _note(found: Batch, index: SegmentIndex, producers: ProducerStates) -> None:
    header, batch = found
    note_producer(header, batch, producers, index.summary)
    index.add(header, header.leader_epoch, tables_in(header, batch), False)


def note_producer(
    header: Header, batch: memoryview, producers: ProducerStates, of: SegmentSummary
) -> None:
    """Learn from a stored batch what its leader knew of its producer."""
    if header.attributes & batches.CONTROL_BIT:
        commit = batches.marker_commits(header, batch)
        if aborted := producers.end(header, header.base_offset, commit=commit):
            of.aborted.append(aborted)
    elif header.producer_id >= 0:
        producers.record(header, header.base_offset)


def walk(
    source: SegmentBytes, position: int, offset: int, max_epoch: int = ANY_EPOCH
) -> Iterator[Batch | Damage]:
    """Yield intact batches and the damage between them, from a position to the source's end."""
    while position < source.end_position:
        for header, batch in read_batches(source, position, offset, max_epoch):
            yield header, batch
            position, offset = position + len(batch), header.end_offset
        if position < source.end_position:
            yield (damage := measure(source, position, offset))
            position, offset = damage.end_position, damage.end_offset


def read_batches(
    source: SegmentBytes, position: int, offset: int, max_epoch: int = ANY_EPOCH
) -> Iterator[Batch]:
    """Yield batches up to the first that is cut short, out of place or damaged."""
    ahead = memoryview(b"")
    while position + HEADER_BYTES <= source.end_position:
        if len(ahead) < HEADER_BYTES:
            ahead = source.read(position, _READ_BYTES)
        header = batches.read_header(ahead)
        size_bytes = header.size_bytes
        if not (
            header.base_offset == offset
            and header.magic == batches.MAGIC
            and header.last_offset_delta >= 0
            and (source.end_offset is None or header.end_offset <= source.end_offset)
            and 0 <= header.leader_epoch <= max_epoch
            and HEADER_BYTES <= size_bytes <= source.end_position - position
        ):
            return
        if len(ahead) < size_bytes:
            ahead = source.read(position, max(size_bytes, _READ_BYTES))
        if not batches.checksum_holds(header, batch := ahead[:size_bytes]):
            return
        yield header, batch
        ahead, position, offset = ahead[size_bytes:], position + size_bytes, header.end_offset


def tables_in(header: Header, batch: memoryview) -> list[TableRecordInfo]:
    records = batches.records_of(header, batch)
    whole = header.record_count == header.last_offset_delta + 1
    if whole and not check_records(records, header.record_count)[1]:
        return []
    return find_tables(records)
