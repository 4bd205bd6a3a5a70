"""Kafka's record batch, version 2: the unit that is sent, stored and served.

The checksum covers byte 21 onward, so a broker can stamp the base offset and the leader epoch
without computing it again.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.checksum import crc32c
from headrace.formats import kernel
from headrace.formats.compression import decompress
from headrace.formats.varint import encode_signed

HEADER = struct.Struct(">qiibIhiqqqhii")
HEADER_BYTES = HEADER.size
LENGTH_EXCLUDES = 12
CRC_COVERS_FROM = 21
MAGIC = 2
MAGIC_AT = 16

CODEC_BITS = 0x07
LOG_APPEND_TIME_BIT = 0x08
TRANSACTIONAL_BIT = 0x10
CONTROL_BIT = 0x20

_STAMP = struct.Struct(">qii")


class Header(NamedTuple):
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


class Record(NamedTuple):
    offset: int
    timestamp: int
    value: memoryview | None


def read_header(data: memoryview, position: int = 0) -> Header:
    return tuple.__new__(Header, HEADER.unpack_from(data, position))


def checksum_holds(header: Header, batch: memoryview) -> bool:
    return crc32c(batch[CRC_COVERS_FROM:]) == header.crc


def stamp(batch: memoryview, *, base_offset: int, leader_epoch: int) -> None:
    _STAMP.pack_into(batch, 0, base_offset, len(batch) - LENGTH_EXCLUDES, leader_epoch)


def rewrite_header(batch: memoryview, header: Header) -> Header:
    """Store `header` in `batch` with a checksum to match, and return it as stored."""
    HEADER.pack_into(batch, 0, *header)
    header = header._replace(crc=crc32c(batch[CRC_COVERS_FROM:]))
    HEADER.pack_into(batch, 0, *header)
    return header


def split_batches(data: memoryview) -> Iterator[tuple[Header, memoryview]]:
    """Yield the batches of a run that has been checked. A last, partial batch is left out."""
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


def read_records(header: Header, batch: memoryview) -> Iterator[Record]:
    """Yield a batch's records. Values are views of `batch` unless it is compressed."""
    records = records_of(header, batch)
    for offset_delta, timestamp_delta, position, size in kernel.list_records(records):
        yield Record(
            header.base_offset + offset_delta,
            header.base_timestamp + timestamp_delta,
            records[position : position + size] if size >= 0 else None,
        )


def build_batch(
    values: Sequence[bytes],
    *,
    timestamp: int,
    producer_id: int = -1,
    producer_epoch: int = -1,
    base_sequence: int = -1,
) -> memoryview:
    """Return an uncompressed batch of keyless records, as a producer would send it."""
    batch = bytearray(HEADER_BYTES)
    for index, value in enumerate(values):
        # No attributes, timestamp delta 0, the offset delta, a null key, the value, no headers.
        record = b"\0\0%b\x01%b%b\0" % (encode_signed(index), encode_signed(len(value)), value)
        batch += encode_signed(len(record)) + record
    header = Header(
        base_offset=0,
        length=len(batch) - LENGTH_EXCLUDES,
        leader_epoch=-1,
        magic=MAGIC,
        crc=0,
        attributes=0,
        last_offset_delta=len(values) - 1,
        base_timestamp=timestamp,
        max_timestamp=timestamp,
        producer_id=producer_id,
        producer_epoch=producer_epoch,
        base_sequence=base_sequence,
        record_count=len(values),
    )
    view = memoryview(batch)
    rewrite_header(view, header)
    return view
