"""Reading and building Kafka record batches of magic 2 (Kafka's `DefaultRecordBatch`).

A batch is the unit that is sent, stored and served. Its CRC covers byte 21 onward, so a broker can
set the base offset and the leader epoch without recomputing it.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Final, NamedTuple

from headrace.checksum import crc32c
from headrace.records import kernel
from headrace.records.compression import decompress
from headrace.records.varint import encode_signed, read_field, read_unsigned

HEADER = struct.Struct(">qiibIhiqqqhii")
HEADER_BYTES: Final = 61
LENGTH_EXCLUDES: Final = 12
CRC_COVERS_FROM: Final = 21
MAGIC: Final = 2
MAGIC_AT: Final = 16

CODEC_BITS: Final = 0x07
LOG_APPEND_TIME_BIT: Final = 0x08
TRANSACTIONAL_BIT: Final = 0x10
CONTROL_BIT: Final = 0x20
DELETE_HORIZON_BIT: Final = 0x40

_ABORT_KEY, _COMMIT_KEY = b"\0\0\0\0", b"\0\0\0\1"
_MAX_HEADERS_READ = 1000
_STAMP = struct.Struct(">qii")


class Header(NamedTuple):
    """The fixed 61-byte header of a record batch, with its fields in wire order."""

    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    base_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int

    @property
    def size_bytes(self) -> int:
        return self.length + LENGTH_EXCLUDES

    @property
    def end_offset(self) -> int:
        return self.base_offset + self.last_offset_delta + 1


class RecordValue(NamedTuple):
    """A record without its key and headers."""

    offset: int
    timestamp: int
    value: memoryview | None


class WholeRecord(NamedTuple):
    """A record with its key and headers."""

    offset: int
    timestamp: int
    key: memoryview | None
    value: memoryview | None
    headers: list[tuple[memoryview, memoryview | None]]


def read_header(data: memoryview, position: int = 0) -> Header:
    return tuple.__new__(Header, HEADER.unpack_from(data, position))


def crc_matches(header: Header, batch: memoryview) -> bool:
    return crc32c(batch[CRC_COVERS_FROM:]) == header.crc


def stamp(batch: memoryview, *, base_offset: int, leader_epoch: int) -> None:
    """Set a batch's base offset and leader epoch in place. The CRC stays valid."""
    _STAMP.pack_into(batch, 0, base_offset, len(batch) - LENGTH_EXCLUDES, leader_epoch)


def rewrite_header(batch: memoryview, header: Header) -> Header:
    """Write `header` into `batch`, recompute the CRC, and return the header with that CRC."""
    HEADER.pack_into(batch, 0, *header)
    header = header._replace(crc=crc32c(batch[CRC_COVERS_FROM:]))
    HEADER.pack_into(batch, 0, *header)
    return header


def split_batches(data: memoryview) -> Iterator[tuple[Header, memoryview]]:
    """Yield each batch in already validated bytes. A partial batch at the end is skipped."""
    position = 0
    while len(data) - position >= HEADER_BYTES:
        header = read_header(data, position)
        end = position + header.size_bytes
        if not position < end <= len(data):
            return
        yield header, data[position:end]
        position = end


def records_of(header: Header, batch: memoryview) -> memoryview:
    """Return a batch's encoded records, decompressed if need be. Raises `ValueError`."""
    codec = header.attributes & CODEC_BITS
    return decompress(codec, batch[HEADER_BYTES:]) if codec else batch[HEADER_BYTES:]


def read_records(header: Header, batch: memoryview) -> Iterator[RecordValue]:
    """Yield a batch's records. Values are views of `batch` unless it is compressed."""
    records = records_of(header, batch)
    appended = header.attributes & LOG_APPEND_TIME_BIT
    for offset_delta, timestamp_delta, position, size in kernel.list_records(records):
        yield RecordValue(
            header.base_offset + offset_delta,
            header.max_timestamp if appended else header.base_timestamp + timestamp_delta,
            records[position : position + size] if size >= 0 else None,
        )


def read_whole_records(header: Header, batch: memoryview) -> Iterator[WholeRecord]:
    """Yield a validated batch's records, with their keys and up to 1,000 headers each."""
    records, appended = records_of(header, batch), header.attributes & LOG_APPEND_TIME_BIT
    for offset_delta, timestamp_delta, *_, after_timestamp, _ in kernel.list_keys(records):
        key, position = read_field(records, read_unsigned(records, after_timestamp)[1])
        value, position = read_field(records, position)
        count, position = read_unsigned(records, position)
        headers = []
        for _ in range(min(count >> 1, _MAX_HEADERS_READ)):
            name, position = read_field(records, position)
            content, position = read_field(records, position)
            headers.append((name or memoryview(b""), content))
        timestamp = header.max_timestamp if appended else header.base_timestamp + timestamp_delta
        yield WholeRecord(header.base_offset + offset_delta, timestamp, key, value, headers)


def read_pairs(header: Header, batch: memoryview) -> list[tuple[bytes | None, bytes | None]]:
    """Return a batch's keys and values."""
    records = records_of(header, batch)
    pairs = zip(kernel.list_keys(records), kernel.list_records(records), strict=True)
    return [
        (key, None if size < 0 else bytes(records[at : at + size]))
        for (_, _, key, *_), (_, _, at, size) in pairs
    ]


def assemble(header: Header, records: bytes | memoryview) -> memoryview:
    """Build a batch from already encoded records, filling in the header's length and CRC."""
    batch = memoryview(bytearray(HEADER_BYTES) + records)
    rewrite_header(batch, header._replace(length=len(batch) - LENGTH_EXCLUDES))
    return batch


def build_batch(
    values: Sequence[bytes | None],
    *,
    timestamp: int,
    keys: Sequence[bytes | None] | None = None,
    attributes: int = 0,
    producer_id: int = -1,
    producer_epoch: int = -1,
    base_sequence: int = -1,
) -> memoryview:
    """Return an uncompressed batch, as a producer would send it."""
    records = bytearray()
    for index, (key, value) in enumerate(zip(keys or repeat(None), values, strict=False)):
        # No attributes, timestamp delta 0, the offset delta, the key, the value, no headers.
        record = b"\0\0%b%b%b\0" % (encode_signed(index), _field(key), _field(value))
        records += encode_signed(len(record)) + record
    header = Header(
        base_offset=0,
        length=0,
        leader_epoch=-1,
        magic=MAGIC,
        crc=0,
        attributes=attributes,
        last_offset_delta=len(values) - 1,
        base_timestamp=timestamp,
        max_timestamp=timestamp,
        producer_id=producer_id,
        producer_epoch=producer_epoch,
        base_sequence=base_sequence,
        record_count=len(values),
    )
    return assemble(header, memoryview(records))


def _field(data: bytes | None) -> bytes:
    return b"\x01" if data is None else encode_signed(len(data)) + data


def build_marker(producer_id: int, epoch: int, *, commit: bool, timestamp: int) -> memoryview:
    """Return the control batch that ends a transaction."""
    return build_batch(
        [bytes(6)],  # The value's version, and the coordinator's epoch.
        keys=[_COMMIT_KEY if commit else _ABORT_KEY],
        timestamp=timestamp,
        attributes=TRANSACTIONAL_BIT | CONTROL_BIT,
        producer_id=producer_id,
        producer_epoch=epoch,
    )


def marker_commits(header: Header, batch: memoryview) -> bool:
    # The control record's key holds the marker's type: COMMIT or ABORT.
    return read_pairs(header, batch)[0][0] == _COMMIT_KEY
