"""The outline of an Arrow IPC stream, read from its message headers alone.

The broker does this for every table that it is sent, on its event loop. pyarrow would build arrays
and decompress bodies to answer the same question.
"""

import struct
from typing import NamedTuple

_PREFIX = struct.Struct("<II")
_CONTINUATION = 0xFFFF_FFFF
_MAX_MESSAGES = 1024

# From Arrow's Message.fbs: the slots of `Message` and `RecordBatch`, and the kinds of message.
_KIND, _HEADER, _BODY_BYTES = 1, 2, 3
_LENGTH = 0
_SCHEMA, _DICTIONARY_BATCH, _RECORD_BATCH = 1, 2, 3


class Outline(NamedTuple):
    schema: memoryview
    """The stream's first message, which `pyarrow.ipc.read_schema` reads."""
    rows: int


def read_outline(value: memoryview) -> Outline | None:
    """Return None unless `value` is framed as one Arrow stream."""
    try:
        return _read_outline(value)
    except (struct.error, ValueError):
        return None


def _read_outline(value: memoryview) -> Outline:
    schema = None
    rows = position = 0
    for _ in range(_MAX_MESSAGES):
        if position == len(value):
            break
        mark, size = _PREFIX.unpack_from(value, position)
        position += _PREFIX.size
        if mark != _CONTINUATION:
            raise ValueError
        if size == 0:
            break
        metadata = value[position : position + size]
        message = _follow(metadata, 0)
        position += size + _scalar(metadata, message, _BODY_BYTES, "<Q")
        kind = _scalar(metadata, message, _KIND, "<B")
        if position > len(value) or (kind == _SCHEMA) != (schema is None):
            raise ValueError
        if kind == _SCHEMA:
            schema = value[:position]
        elif kind == _RECORD_BATCH:
            batch = _follow(metadata, _slot(metadata, message, _HEADER))
            rows += _scalar(metadata, batch, _LENGTH, "<Q")
        elif kind != _DICTIONARY_BATCH:
            raise ValueError
    if schema is None or position != len(value) or rows >= 2**31:
        raise ValueError
    return Outline(schema, rows)


def _follow(data: memoryview, position: int) -> int:
    distance: int = struct.unpack_from("<I", data, position)[0]
    return position + distance


def _slot(data: memoryview, table: int, slot: int) -> int:
    """Return where a FlatBuffers table keeps a field, or 0 if it has the default value."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    entry = 4 + 2 * slot
    if vtable < 0:
        raise ValueError
    if entry >= struct.unpack_from("<H", data, vtable)[0]:
        return 0
    distance: int = struct.unpack_from("<H", data, vtable + entry)[0]
    return table + distance if distance else 0


def _scalar(data: memoryview, table: int, slot: int, format: str) -> int:
    position = _slot(data, table, slot)
    value: int = struct.unpack_from(format, data, position)[0] if position else 0
    return value
