"""A pure Python implementation of `_kernel.c`, which is both its specification and its fallback.

The same tests run against both. A `records` argument is the uncompressed bytes that follow a
batch's header, and every input is untrusted.
"""

import struct
from array import array
from collections.abc import Callable
from typing import NamedTuple

_FRAMING = struct.Struct(">qiIbI2xi")
_HEADER = struct.Struct(">qi4xbIhiqqq2xii")
_HEADER_BYTES = 61
_ARROW_MARK = b"\xff\xff\xff\xff"


class _Record(NamedTuple):
    offset_delta: int
    timestamp_delta: int
    value_position: int
    value_size: int
    key: bytes | None
    after_timestamp: int
    end: int


def check_records(records: memoryview, count: int, /) -> tuple[int, int, int]:
    """Check that there are exactly `count` well-formed records, with offset deltas 0, 1, 2...

    Returns the greatest timestamp delta, the number of values that start with Arrow's IPC
    continuation marker (and so may be tables), and the number of null keys. Raises `ValueError`,
    naming the first bad record.
    """
    position, newest, marked, keyless = 0, -(2**63), 0, 0
    for index in range(count):
        delta, timestamp_delta, start, size, key, _, position = _record(records, position, index)
        if delta != index:
            raise ValueError(f"record {index} has the wrong offset delta")
        newest = max(newest, timestamp_delta)
        marked += size >= 4 and records[start : start + 4] == _ARROW_MARK
        keyless += key is None
    if position != len(records):
        raise ValueError(f"bytes follow record {max(count, 0) - 1}, the last")
    return newest, marked, keyless


def is_plain_batch(
    batch: memoryview, max_time: float, crc32c: Callable[[memoryview], int], /
) -> bool:
    """Return whether a produced batch is valid and can skip the broker's full validation.

    A plain batch has base offset 0, no attribute bits (so it is neither compressed nor
    transactional) and no value that looks like an Arrow stream. Its header's max timestamp matches
    its records and is at most `max_time`, in milliseconds. False does not mean that the batch is
    invalid, only that it needs the full validation.
    """
    if len(batch) < _HEADER_BYTES:
        return False
    offset, length, magic, crc, attributes, last_delta, first, newest, producer, sequence, count = (
        _HEADER.unpack_from(batch)
    )
    if (offset, length + 12, magic, attributes) != (0, len(batch), 2, 0):
        return False
    if count < 1 or count != last_delta + 1 or sequence < 0 <= producer or float(newest) > max_time:
        return False
    try:
        newest_delta, marked, _ = check_records(batch[_HEADER_BYTES:], count)
    except ValueError:
        return False
    return not marked and first + newest_delta == newest and crc32c(batch[21:]) == crc


def list_records(records: memoryview, /) -> list[tuple[int, int, int, int]]:
    """Return each record's offset delta, timestamp delta, value position and value size.

    A null value has size -1. Raises `ValueError`, naming the first malformed record.
    """
    return [record[:4] for record in _records(records)]


def list_keys(records: memoryview, /) -> list[tuple[int, int, bytes | None, bool, int, int]]:
    """Return each record's key and its positions in `records`.

    Each item is the offset delta, the timestamp delta, the key, whether the value is null, the
    position after the timestamp delta, and the position after the record. Raises `ValueError`,
    naming the first malformed record.
    """
    return [(*r[:2], r.key, r.value_size < 0, r.after_timestamp, r.end) for r in _records(records)]


def locate_fields(records: memoryview, /) -> tuple[bytearray, bytearray]:
    """Return where the fields of all records are, as two row-major tables of native int64s.

    A row of the first is a record: its offset delta, its timestamp delta, and the position and size
    of its key and of its value. A row of the second is a header: the index of its record, and the
    position and size of its name and of its value. A null has size -1. Raises `ValueError`, naming
    the first malformed record.
    """
    table, headers = array("q"), array("q")

    def locate_two(row: "array[int]", position: int) -> int:
        for _ in range(2):
            size, position = _skip_field(records, position, len(records), min_size=-1)
            row.extend((position - max(size, 0), size))
        return position

    for index, record in enumerate(_records(records)):
        table.extend(record[:2])
        position = locate_two(table, _varint(records, record.after_timestamp, record.end)[1])
        count, position = _varint(records, position, record.end)
        for _ in range(count):
            headers.append(index)
            position = locate_two(headers, position)
    return bytearray(table), bytearray(headers)


def least_timestamp_delta(records: memoryview, /) -> int:
    """Return the least timestamp delta, or 2**63 - 1 if there is no record.

    Raises `ValueError`, naming the first malformed record.
    """
    return min((record.timestamp_delta for record in _records(records)), default=2**63 - 1)


def select_batches(
    data: memoryview,
    first_offset: int,
    start_offset: int,
    end_offset: int,
    max_bytes: int,
    max_epoch: int,
    crc32c: Callable[[memoryview], int],
    checked_start: int = 0,
    checked_end: int = 0,
    /,
) -> tuple[int, int, int]:
    """Find the whole, uncorrupted batches from the one that holds `start_offset` onward.

    `data` begins with the batch whose base offset is `first_offset`. The selection stops at
    `end_offset`, at a corrupt batch, or at `max_bytes`, which its first batch may exceed. The CRC
    does not cover a batch's leader epoch, so an epoch above `max_epoch` counts as corruption.
    Batches between the positions `checked_start` and `checked_end` are taken to match their CRCs.

    Returns the selection's start and end positions, and the offset that follows it. The selection
    is empty if `data` ends before the first wanted batch does. Raises `ValueError` if corruption is
    found before any batch has been selected.
    """
    start = end = 0
    next_offset = first_offset
    intact = True
    while next_offset < end_offset and len(data) - end >= _HEADER_BYTES:
        base_offset, length, epoch, magic, crc, last_delta = _FRAMING.unpack_from(data, end)
        size, following = length + 12, base_offset + last_delta + 1
        intact = (
            next_offset == base_offset < following < 2**63 and size >= _HEADER_BYTES and magic == 2
        )
        if not intact or size > len(data) - end:
            break
        if following <= start_offset:
            start = end + size
        else:
            if end > start and end + size - start > max_bytes:
                break
            is_checked = checked_start <= end and end + size <= checked_end
            intact = epoch <= max_epoch and (
                is_checked or crc32c(data[end + 21 : end + size]) == crc
            )
            if not intact:
                break
        end += size
        next_offset = following
    if not intact and end == start:
        raise ValueError(f"the batch at offset {next_offset} is damaged")
    return start, end, next_offset


class _Malformed(Exception):
    pass


def _records(data: memoryview) -> list[_Record]:
    found: list[_Record] = []
    while (position := found[-1].end if found else 0) < len(data):
        found.append(_record(data, position, len(found)))
    return found


def _record(data: memoryview, position: int, index: int) -> _Record:
    try:
        size, end = _skip_field(data, position, len(data), min_size=1)
        timestamp_delta, rest = _varint(data, end - size + 1, end, max_bytes=10)
        offset_delta, position = _varint(data, rest, end)
        key_size, position = _skip_field(data, position, end, min_size=-1)
        key = None if key_size < 0 else bytes(data[position - key_size : position])
        value_size, position = _skip_field(data, position, end, min_size=-1)
        value_position = position - max(value_size, 0)
        headers, position = _varint(data, position, end)
        for _ in range(headers):
            _, position = _skip_field(data, position, end, min_size=0)
            _, position = _skip_field(data, position, end, min_size=-1)
        if headers < 0 or position != end:
            raise _Malformed
    except _Malformed:
        raise ValueError(f"record {index} is malformed") from None
    return _Record(offset_delta, timestamp_delta, value_position, value_size, key, rest, end)


def _skip_field(data: memoryview, position: int, end: int, *, min_size: int) -> tuple[int, int]:
    # Returns the size of a length-prefixed field (-1 for null) and the position after it.
    size, position = _varint(data, position, end)
    if not min_size <= size <= end - position:
        raise _Malformed
    return size, position + max(size, 0)


def _varint(data: memoryview, position: int, end: int, *, max_bytes: int = 5) -> tuple[int, int]:
    zigzag = 0
    for index, byte in enumerate(data[position : min(end, position + max_bytes)]):
        zigzag |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            zigzag &= 2**64 - 1
            return (zigzag >> 1) ^ -(zigzag & 1), position + index + 1
    raise _Malformed
