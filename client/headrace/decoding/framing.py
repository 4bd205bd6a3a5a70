"""Confluent's framing, which says what schema a record's value was written with.

A value is a zero byte, the schema's id in four bytes, and then the body. Newer serializers may use
a one byte and a 16-byte GUID instead, and may put either form in a header and not in the value. For
Protobuf the id is followed by *message indexes*, which choose one of the schema's messages.

This module imports no pyarrow, so that a broker can name a record's format.
"""

from contextlib import suppress
from uuid import UUID

import msgpack

from headrace.connection.feed import WriterId
from headrace.records.varint import read_unsigned

SCHEMA_ID_HEADER = b"__value_schema_id"
ID_BYTES = {0: 5, 1: 17}
"""The length of the framing before any message indexes, by its first byte."""
_MAX_MESSAGE_INDEXES = 32
SNIFFED_BYTES = 1 << 16
_WIRE_BYTES = {1: 8, 5: 4}
"""The sizes of Protobuf's fixed-width wire types."""


def read_writer_id(data: bytes, *, has_indexes: bool) -> tuple[WriterId, int]:
    """Return the id at the start of a value or a header, and its length. Raises `ValueError`."""
    if not data or len(data) < (end := ID_BYTES.get(data[0], len(data) + 1)):
        raise ValueError("it does not start with a schema id")
    id = str(UUID(bytes=data[1:end]) if data[0] else int.from_bytes(data[1:end]))
    if not has_indexes:
        return WriterId(id), end
    count, end = _read_index(data, end)
    if count > _MAX_MESSAGE_INDEXES:
        raise ValueError("it has no message indexes")
    indexes = []
    for _ in range(count):
        index, end = _read_index(data, end)
        indexes.append(index)
    return WriterId(id, tuple(indexes) or (0,)), end


def split_framing(value: bytes, header: bytes | None, format: str) -> tuple[WriterId, bytes]:
    """Return a value's writer and its body, given any schema id header. Raises `ValueError`."""
    writer, length = read_writer_id(header or value, has_indexes=format == "protobuf")
    return writer, value if header else value[length:]


def _read_index(data: bytes, position: int) -> tuple[int, int]:
    with suppress(IndexError):
        zigzag, position = read_unsigned(memoryview(data)[: position + 3], position)
        if not zigzag & 1:
            return zigzag >> 1, position
    raise ValueError("it has no message indexes")


def guess_format(value: bytes) -> str:
    """Return the `decode` format that a record's value appears to be in, for an error's advice."""
    value = value[:SNIFFED_BYTES]
    is_framed = value[:1] == b"\0" and len(value) >= ID_BYTES[0]
    if value[ID_BYTES[0] * is_framed :].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "json"
    if is_framed:
        return "protobuf" if _is_protobuf(value) else "avro"
    with suppress(ValueError):
        if isinstance(msgpack.unpackb(value), dict):
            return "msgpack"
    with suppress(UnicodeError):
        value.decode()
        return "text"
    return "bytes"


def _is_protobuf(value: bytes) -> bool:
    """Say whether a framed value has message indexes and then well-formed Protobuf fields."""
    try:
        data, position = memoryview(value), read_writer_id(value, has_indexes=True)[1]
        is_empty = position == len(data)
        while position < len(data):
            tag, position = read_unsigned(data, position)
            if tag < 8 or tag & 7 not in (0, 2, *_WIRE_BYTES):
                return False
            if tag & 7 in _WIRE_BYTES:
                position += _WIRE_BYTES[tag & 7]
            elif tag & 7 == 2:
                position = sum(read_unsigned(data, position))
            else:
                while data[position] & 0x80:
                    position += 1
                position += 1
    except (ValueError, IndexError):
        return False
    return not is_empty and (position == len(data) or len(data) == SNIFFED_BYTES)
