"""Reading a segment file batch by batch, to rebuild what is known of it."""

import logging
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
    summary, file_bytes = index.summary, disk.size(path)
    ahead = memoryview(b"")
    while (position := summary.size_bytes) + HEADER_BYTES <= file_bytes:
        if len(ahead) < HEADER_BYTES:
            ahead = disk.read(path, position, _READ_BYTES)
        header = batches.read_header(ahead)
        size_bytes = header.size_bytes
        if not (
            header.base_offset == summary.end_offset
            and header.magic == batches.MAGIC
            and header.last_offset_delta >= 0
            and HEADER_BYTES <= size_bytes <= file_bytes - position
        ):
            return
        if len(ahead) < size_bytes:
            ahead = disk.read(path, position, max(size_bytes, _READ_BYTES))
        batch, ahead = ahead[:size_bytes], ahead[size_bytes:]
        if batches.checksum_holds(header, batch):
            if header.producer_id >= 0:
                producers.record(header, header.base_offset)
            index.add(header, _tables(header, batch), False)
        elif position + size_bytes <= vouched_bytes:
            log.error("%s: the batch at offset %d is damaged", path, header.base_offset)
            index.add(header._replace(max_timestamp=NO_TIMESTAMP), (), False)
        else:
            return


def _tables(header: Header, batch: memoryview) -> list[Table]:
    records = batches.records_of(header, batch)
    _, marked = check_records(records, header.record_count)
    return find_tables(records) if marked else []
