"""Locates the numeric columns of an untrusted block from its message header, without pyarrow.

pyarrow builds and validates several objects for each column of each block. A wide table has both
more columns and more blocks, so that cost grows with the square of its width. A column of numbers
or tensors with no nulls needs only its bounds checked, which NumPy does for all columns at once.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import DataError
from headrace.tables.declared_sizes import (
    BUFFERS,
    COMPRESSION,
    LENGTH,
    MESSAGE_METADATA,
    NODES,
    check_schema,
)
from headrace.tables.flatbuffers import child, field, scalar, vector
from headrace.tables.numbers import is_number
from headrace.tables.outline import HEADER, RECORD_BATCH, split_messages
from headrace.tables.schemas import read_schema

Ints = NDArray[np.int64]

_ENDIANNESS = 0
_ALIGNMENT = 8
_REMEMBERED_SCHEMAS = 8


class Located(NamedTuple):
    rows: int
    positions: Ints
    """Where each column's first value is in the block."""


class _SchemaMap(NamedTuple):
    """Where the wanted columns are among the nodes and buffers of one schema's batches."""

    node_count: int
    buffer_count: int
    nodes: Ints
    """The nodes of the wanted columns, at every level of nesting."""
    values_per_row: Ints
    """For each of `nodes`."""
    buffers: Ints
    """Each wanted column's buffer of values."""
    row_bytes: Ints


class ColumnLocator:
    """Finds the same columns in many blocks. Any thread may use it."""

    def __init__(self, wanted: pa.Schema) -> None:
        self._wanted = wanted
        self._maps: Sequence[tuple[bytes, _SchemaMap | None]] = ()

    def locate(self, block: memoryview) -> Located | None:
        """Return None for any block that is not plainly sound, and leave it to `decode_block`."""
        try:
            (*_, schema_end), (kind, metadata, root, start, end) = split_messages(block)
            found = self._map_of(bytes(block[:schema_end]))
            header = child(metadata, root, HEADER)
            is_compressed = field(metadata, header, COMPRESSION) or field(
                metadata, root, MESSAGE_METADATA
            )
            if found is None or kind != RECORD_BATCH or is_compressed:
                return None
            rows = scalar(metadata, header, LENGTH, "<Q")
            nodes, buffers = _pairs(metadata, header, NODES), _pairs(metadata, header, BUFFERS)
        except (struct.error, ValueError, DataError):
            return None
        # The bound on `rows` also keeps the products below from overflowing.
        if (len(nodes), len(buffers)) != found[:2] or rows > end - start:
            return None
        lengths, nulls = nodes[found.nodes].T
        positions, sizes = buffers[found.buffers].T
        needed = rows * found.row_bytes
        is_outside = (positions < 0) | (positions > end - start - needed) | (sizes < needed)
        is_unusual = (lengths != rows * found.values_per_row) | (nulls != 0)
        if is_outside.any() or is_unusual.any() or ((positions + start) % _ALIGNMENT).any():
            return None
        return Located(rows, positions + start)

    def _map_of(self, message: bytes) -> _SchemaMap | None:
        for known, found in self._maps:
            if known == message:
                return found
        found = _map_schema(message, self._wanted)
        self._maps = [(message, found), *self._maps][:_REMEMBERED_SCHEMAS]
        return found


def _pairs(metadata: memoryview, header: int, slot: int) -> Ints:
    items = vector(metadata, header, slot, 16)
    return np.frombuffer(metadata, "<i8", 2 * len(items), items.start).reshape(-1, 2)


def _map_schema(message: bytes, wanted: pa.Schema) -> _SchemaMap | None:
    _, metadata, root, _, _ = split_messages(memoryview(message))[0]
    if check_schema(message) or scalar(metadata, child(metadata, root, HEADER), _ENDIANNESS, "<h"):
        return None
    firsts, node, buffer = {}, 0, 0
    for each in read_schema(message):
        firsts[each.name] = each.type, node, buffer
        for kind in _with_children(each.type):
            node, buffer = node + 1, buffer + (kind.num_buffers if kind != pa.null() else 0)
    nodes, values_per_row, buffers, row_bytes = (list[int]() for _ in range(4))
    for each in wanted:
        stored, first_node, first_buffer = firsts.get(each.name, (None, 0, 0))
        if stored != each.type:
            return None
        *lists, values = _with_children(stored)
        if not (is_number(values) and all(map(pa.types.is_fixed_size_list, lists))):
            return None
        counts = [1]
        for kind in lists:
            counts.append(counts[-1] * kind.list_size)
        if not 0 < min(counts) <= max(counts) < 2**28:
            return None
        nodes += range(first_node, first_node + len(counts))
        values_per_row += counts
        buffers.append(first_buffer + len(counts))  # Each level has a validity bitmap first.
        row_bytes.append(counts[-1] * values.byte_width)
    return _SchemaMap(
        node, buffer, *(np.array(e, np.int64) for e in (nodes, values_per_row, buffers, row_bytes))
    )


def _with_children(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the storage types of a column's nodes, in the order that a batch lists them."""
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    yield kind
    for index in range(kind.num_fields):
        yield from _with_children(kind.field(index).type)
