"""Reads an Arrow IPC stream's schema message and row count from its message headers alone.

The broker does this on its event loop for every table that is produced. pyarrow would build arrays
and decompress bodies to find out the same.
"""

import struct
from typing import NamedTuple

from headrace.tables.flatbuffers import child, follow, scalar

_PREFIX = struct.Struct("<II")
_CONTINUATION = 0xFFFF_FFFF
MAX_MESSAGES = 1024

# From Arrow's Message.fbs: the slots of `Message` and `RecordBatch`, and the kinds of message.
_KIND, HEADER, _BODY_BYTES = 1, 2, 3
_LENGTH = 0
SCHEMA, DICTIONARY_BATCH, RECORD_BATCH = 1, 2, 3

Message = tuple[int, memoryview, int, int, int]
"""An IPC message: (kind, metadata, position of its root table in that, body start, body end)."""


class Outline(NamedTuple):
    """The encoded schema and the row count of an Arrow IPC stream."""

    schema: memoryview
    """The stream's first message, which `pyarrow.ipc.read_schema` reads."""
    rows: int


def read_outline(value: memoryview) -> Outline | None:
    """Return a stream's outline, or None unless `value` is one Arrow stream of under 2**31 rows."""
    try:
        messages, rows = split_messages(value), 0
        for kind, metadata, root, _, _ in messages:
            if kind == RECORD_BATCH:
                rows += scalar(metadata, child(metadata, root, HEADER), _LENGTH, "<Q")
    except (struct.error, ValueError):
        return None
    return Outline(value[: messages[0][-1]], rows) if rows < 2**31 else None


def split_messages(value: memoryview) -> list[Message]:
    """Split a stream into its messages: a schema, then dictionary and record batches.

    Raises `struct.error` or `ValueError` if the framing is wrong.
    """
    messages: list[Message] = []
    position = 0
    while position < len(value) and len(messages) < MAX_MESSAGES:
        mark, size = _PREFIX.unpack_from(value, position)
        start = position + _PREFIX.size
        if mark != _CONTINUATION:
            break
        if size == 0:
            position = start
            break
        metadata = value[start : start + size]
        root = follow(metadata, 0)
        kind = scalar(metadata, root, _KIND, "<B")
        if kind not in ((DICTIONARY_BATCH, RECORD_BATCH) if messages else (SCHEMA,)):
            break
        position = start + size + scalar(metadata, root, _BODY_BYTES, "<Q")
        messages.append((kind, metadata, root, start + size, position))
    if not messages or position != len(value):
        raise ValueError(f"it is not one stream of at most {MAX_MESSAGES} messages")
    return messages
