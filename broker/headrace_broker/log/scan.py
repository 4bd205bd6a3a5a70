"""Reading a segment file batch by batch, to rebuild what is known of it."""

import logging
from collections.abc import Iterator
from pathlib import Path

from headrace.formats import batch as batches
from headrace.formats.batch import HEADER_BYTES, Header
from headrace.formats.kernel import check_records
from headrace.units import MIB
from headrace_broker.log.index import NO_TIMESTAMP, Index
from headrace_broker.log.producers import Producers
from headrace_broker.log.validation import Table, find_tables
from headrace_broker.tiers.device import Disk

log = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB


def scan(disk: Disk, path: Path, index: Index, producers: Producers, *, vouched_bytes: int) -> None:
    """Extend `index` and `producers` over the batches that follow what the index covers.

    It stops at the first batch that is cut short or out of place. A bad checksum stops it too,
    since that is what a torn write looks like, unless the batch is within `vouched_bytes`: that
    one was once whole, so it keeps its offsets, and readers who reach it are told of the damage.
    """
    summary = index.summary
    for header, batch in read_batches(disk, path, summary.size_bytes, summary.end_offset):
        if batches.checksum_holds(header, batch):
            if header.attributes & batches.CONTROL_BIT:
                commit = batches.marker_commits(header, batch)
                if aborted := producers.end(header, header.base_offset, commit=commit):
                    summary.aborted.append(aborted)
            elif header.producer_id >= 0:
                producers.record(header, header.base_offset)
            index.add(header, tables_in(header, batch), False)
        elif summary.size_bytes + len(batch) <= vouched_bytes:
            log.error("%s: the batch at offset %d is damaged", path, header.base_offset)
            plain = {"attributes": 0, "record_count": header.last_offset_delta + 1}
            index.add(header._replace(max_timestamp=NO_TIMESTAMP, **plain), (), False)
        else:
            return


def read_batches(
    disk: Disk, path: Path, position: int, offset: int
) -> Iterator[tuple[Header, memoryview]]:
    """Yield batches up to the first that is cut short or out of place. Checksums go unchecked."""
    file_bytes, ahead = disk.size(path), memoryview(b"")
    while position + HEADER_BYTES <= file_bytes:
        if len(ahead) < HEADER_BYTES:
            ahead = disk.read(path, position, _READ_BYTES)
        header = batches.read_header(ahead)
        size_bytes = header.size_bytes
        if not (
            header.base_offset == offset
            and header.magic == batches.MAGIC
            and header.last_offset_delta >= 0
            and HEADER_BYTES <= size_bytes <= file_bytes - position
        ):
            return
        if len(ahead) < size_bytes:
            ahead = disk.read(path, position, max(size_bytes, _READ_BYTES))
        yield header, ahead[:size_bytes]
        ahead, position, offset = ahead[size_bytes:], position + size_bytes, header.end_offset


def tables_in(header: Header, batch: memoryview) -> list[Table]:
    records = batches.records_of(header, batch)
    whole = header.record_count == header.last_offset_delta + 1
    if whole and not check_records(records, header.record_count)[1]:
        return []
    return find_tables(records)
