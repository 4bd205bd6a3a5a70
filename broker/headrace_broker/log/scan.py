"""Scanning a segment batch by batch, to rebuild its index and the producer state."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from headrace.records import batch as batches
from headrace.records.batch import HEADER_BYTES, TRANSACTIONAL_BIT, Header
from headrace.records.kernel import check_records
from headrace.units import MIB
from headrace_broker.errors import StartupError
from headrace_broker.log.damage import ANY_EPOCH, MARKER_BYTES, Damage, SegmentBytes, measure
from headrace_broker.log.index import SegmentIndex
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.log.validation import TableRecordInfo, find_tables
from headrace_broker.tiers.device import Disk

log = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB

Batch = tuple[Header, memoryview]


class DamagedTransaction(StartupError):
    """A scan has met damage that may hide where a transaction begins or how it ends."""


def file_source(disk: Disk, path: Path, end_offset: int | None = None) -> SegmentBytes:
    return SegmentBytes(partial(disk.read, path), disk.size(path), end_offset)


def scan(
    disk: Disk,
    path: Path,
    index: SegmentIndex,
    producers: ProducerStates,
    *,
    durable_bytes: int,
    end_offset: int | None = None,
    strict: bool = False,
) -> bool:
    """Extend `index` and `producers` over the batches that follow what the index covers.

    The first `durable_bytes` were once whole, so damage there keeps its offsets, and readers who
    reach it get an error. Damage past them is a torn write, and ends the scan. Returns whether some
    damage may have held more offsets than the scan assigned to it.

    With `strict`, raises `DamagedTransaction` rather than leave `producers` wrong. If an abort
    marker were missed, its producer's next commit would expose the aborted records. If a
    transaction's first batch were missed, it would fall outside the aborted range, and be exposed
    once it was repaired.
    """
    summary, file, guessed = index.summary, file_source(disk, path, end_offset), False
    durable = file._replace(end_position=min(durable_bytes, file.end_position))
    for found in walk(durable, summary.size_bytes, summary.end_offset):
        if not isinstance(found, Damage):
            _index_batch(found, index, producers)
            continue
        header = _sole_header(file, found)
        may_hide_marker = producers.open and (header is None or found.size_bytes == MARKER_BYTES)
        if strict and (may_hide_marker or (header and _is_transactional(file, found, header))):
            raise DamagedTransaction(
                f"{path}: {found}, and may be part of a transaction; run `headrace verify --repair`"
            )
        log.error("%s: %s", path, found)
        guessed |= found.guessed
        # Followers truncate by where each leader epoch begins, which may be at this batch.
        if header and header.leader_epoch > (summary.epochs[-1][0] if summary.epochs else -1):
            summary.epochs.append((header.leader_epoch, found.base_offset))
        index.add_damage(found.size_bytes, found.end_offset)
    for intact in read_batches(file, summary.size_bytes, summary.end_offset):
        _index_batch(intact, index, producers)
    return guessed


def _sole_header(source: SegmentBytes, damage: Damage) -> Header | None:
    """Return the damaged batch's header, if its length or offsets show that only one is damaged."""
    if damage.size_bytes >= HEADER_BYTES and (header := source.header(damage.position)):
        has_span = damage.base_offset + header.last_offset_delta + 1 == damage.end_offset
        if header.size_bytes == damage.size_bytes or (has_span and not damage.guessed):
            return header
    return None


def _is_transactional(source: SegmentBytes, damage: Damage, header: Header) -> bool:
    if header.attributes & TRANSACTIONAL_BIT:
        return True
    if header.producer_id < 0:
        return False
    # The damage may have cleared that very bit, and then the checksum holds only with it set.
    copy = memoryview(bytearray(source.read(damage.position, damage.size_bytes)))
    trial = header._replace(attributes=header.attributes | TRANSACTIONAL_BIT)
    return batches.rewrite_header(copy, trial).crc == header.crc


def _index_batch(found: Batch, index: SegmentIndex, producers: ProducerStates) -> None:
    header, batch = found
    note_producer(header, batch, producers, index.summary)
    index.add(header, header.leader_epoch, tables_in(header, batch), False)


def note_producer(
    header: Header, batch: memoryview, producers: ProducerStates, of: SegmentSummary
) -> None:
    """Update the producer state from a stored batch, as the leader did when it appended it.

    A transaction that the batch aborts is added to the summary `of`.
    """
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
        if not batches.crc_matches(header, batch := ahead[:size_bytes]):
            return
        yield header, batch
        ahead, position, offset = ahead[size_bytes:], position + size_bytes, header.end_offset


def tables_in(header: Header, batch: memoryview) -> list[TableRecordInfo]:
    """Return the table records of a stored batch."""
    records = batches.records_of(header, batch)
    whole = header.record_count == header.last_offset_delta + 1
    if whole and not check_records(records, header.record_count)[1]:
        return []
    return find_tables(records)
