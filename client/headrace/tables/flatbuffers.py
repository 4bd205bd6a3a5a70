"""A minimal FlatBuffers reader, enough for the headers of Arrow IPC messages.

"Table" here means a FlatBuffers table, and is given as its position in the buffer. A *slot* is a
field's index in its table. Malformed bytes raise `struct.error` or `ValueError`.
"""

from struct import unpack_from


def follow(data: memoryview, position: int) -> int:
    """Return the position that the relative pointer at `position` refers to."""
    distance: int = unpack_from("<I", data, position)[0]
    return position + distance


def field(data: memoryview, table: int, slot: int) -> int:
    """Return the position of a table's field, or 0 if the field is absent (has its default)."""
    vtable = table - unpack_from("<i", data, table)[0]
    entry = 4 + 2 * slot
    if vtable < 0:
        raise ValueError("a header points outside itself")
    if entry >= unpack_from("<H", data, vtable)[0]:
        return 0
    distance: int = unpack_from("<H", data, vtable + entry)[0]
    return table + distance if distance else 0


def scalar(data: memoryview, table: int, slot: int, format: str) -> int:
    """Return an integer field, read with a `struct` format, or 0 if the field is absent."""
    position = field(data, table, slot)
    value: int = unpack_from(format, data, position)[0] if position else 0
    return value


def child(data: memoryview, table: int, slot: int) -> int:
    """Return the position of a required sub-table."""
    if not (position := field(data, table, slot)):
        raise ValueError("a header lacks a part")
    return follow(data, position)


def vector(data: memoryview, table: int, slot: int, item_bytes: int) -> range:
    """Return the positions of a vector's items, or of a string's bytes."""
    if not (position := field(data, table, slot)):
        return range(0)
    start = follow(data, position) + 4
    end = start + unpack_from("<I", data, start - 4)[0] * item_bytes
    if end > len(data):
        raise ValueError("a header points outside itself")
    return range(start, end, item_bytes)
