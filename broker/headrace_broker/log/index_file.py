"""The `.index` file beside a segment, which saves scanning the segment at start-up.

One file does the work of Kafka's offset, time and transaction indexes, leader epoch checkpoint and
producer snapshot.

    label  magic, version, and a CRC-32C of the partition's and the segment's names
    head   the summary, the sizes of what follows, the body's CRC-32C,
           the aborted transactions, the leader epochs, the producer state at the summary's end,
           and a CRC-32C of these
    body   the index's columns: little-endian 64-bit integers; then the tables' statistics,
           as a column of sizes and their bytes end to end

An index file describes only durable bytes, so it is never ahead of its segment. Writing it needs no
sync: one that is missing, torn, misplaced or of another version is ignored, and written again after
a scan.
"""

import struct
import sys
from array import array
from pathlib import Path
from typing import NamedTuple

from headrace.checksum import crc32c
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.index import SegmentIndex
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.tiers.device import Disk

VERSION = 4
SUFFIX = ".index"
_MAGIC = b"HRIX"
_LABEL = struct.Struct("<4sII")
_FIELDS = struct.Struct("<qqqq?qq?IIIIIII")
_ABORTED = struct.Struct("<qqqq")
_EPOCH = struct.Struct("<iq")
_ENTRY_COLUMNS = 3

assert sys.byteorder == "little"


class Head(NamedTuple):
    """The parsed head of an index file, which is all that start-up needs of a sealed segment."""

    summary: SegmentSummary
    producers: bytes
    marks: int
    """The number of entries in the sparse index."""
    tables: int
    body_bytes: int
    body_crc: int
    body_position: int


def encode(index: SegmentIndex, producers: bytes) -> bytes:
    """Return an index file's head and body. `write` adds the label."""
    summary, statistics = index.summary, index.tables.statistics
    body = b"".join([*index.columns, array("q", map(len, statistics)), *statistics])
    head = _FIELDS.pack(
        summary.end_offset,
        summary.size_bytes,
        summary.max_timestamp,
        summary.plain_records,
        summary.irregular,
        summary.clean_offset,
        summary.horizon_ms,
        summary.damaged,
        len(index.columns[0]),
        len(index.tables.offsets),
        len(body),
        crc32c(body),
        len(summary.aborted),
        len(summary.epochs),
        len(producers),
    )
    head += b"".join(_ABORTED.pack(*each) for each in summary.aborted)
    head += b"".join(_EPOCH.pack(*each) for each in summary.epochs) + producers
    return head + crc32c(head).to_bytes(4, "little") + body


def write(disk: Disk, segment: Path, data: bytes) -> None:
    disk.write(segment.with_suffix(SUFFIX), 0, [memoryview(_label(segment) + data)])


def _label(segment: Path) -> bytes:
    return _LABEL.pack(_MAGIC, VERSION, crc32c(f"{segment.parent.name}/{segment.stem}".encode()))


def is_outdated(disk: Disk, segment: Path) -> bool:
    """Say whether a segment's index file is of an older version, as opposed to damaged."""
    start = disk.read(segment.with_suffix(SUFFIX), 0, len(_MAGIC) + 4)
    return any(start == _MAGIC + older.to_bytes(4, "little") for older in range(1, VERSION))


def read_head(disk: Disk, segment: Path) -> Head | None:
    """Return the head of a segment's index file, or None if the file cannot be used."""
    path = segment.with_suffix(SUFFIX)
    try:
        start = disk.read(path, 0, _LABEL.size + _FIELDS.size)
        fields = _FIELDS.unpack(start[_LABEL.size :])
    except (FileNotFoundError, struct.error):
        return None
    *summary_fields, marks, tables, body_bytes, body_crc, aborts, epochs, producers_bytes = fields
    epochs_at = _FIELDS.size + aborts * _ABORTED.size
    middle = epochs_at + epochs * _EPOCH.size
    end = middle + producers_bytes
    body_at = _LABEL.size + end + 4
    if start[: _LABEL.size] != _label(segment) or body_at > disk.size(path):
        return None
    head = disk.read(path, _LABEL.size, end + 4)
    if crc32c(head[:end]) != int.from_bytes(head[end:], "little"):
        return None
    summary = SegmentSummary(*summary_fields)
    summary.aborted += map(Aborted._make, _ABORTED.iter_unpack(head[_FIELDS.size : epochs_at]))
    summary.epochs += _EPOCH.iter_unpack(head[epochs_at:middle])
    return Head(summary, bytes(head[middle:end]), marks, tables, body_bytes, body_crc, body_at)


def read_index(disk: Disk, segment: Path, head: Head) -> SegmentIndex | None:
    """Return the whole index, or None if the body fails its checksum."""
    index = SegmentIndex(head.summary)
    body = disk.read(segment.with_suffix(SUFFIX), head.body_position, head.body_bytes)
    if crc32c(body) != head.body_crc:
        return None
    sizes = array("q")
    for number, column in enumerate([*index.columns, sizes]):
        size_bytes = 8 * (head.marks if number < _ENTRY_COLUMNS else head.tables)
        column.frombytes(body[:size_bytes])
        body = body[size_bytes:]
    for size_bytes in sizes:
        index.tables.statistics.append(bytes(body[:size_bytes]))
        body = body[size_bytes:]
    return index
