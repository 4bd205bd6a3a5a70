"""Assembles Arrow arrays from the vectors that a scan gives, with no work per value in Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.decoding.scan_twin import Vector
from headrace.tables.declared_sizes import MAX_GROWTH_BYTES
from headrace.tables.repeats import null_bytes
from headrace.units import format_size

Words = NDArray[np.int64]
Source = TypeVar("Source")

MAX_RECURSION = 5
"""How many levels of a recursive type have columns. A value below them is an error."""
MAX_TYPES = 30_000
"""How many types a schema may have, once every named type is written out where it is used."""


class Conversion(Generic[Source]):
    """A way to make an array of one type from scanned values."""

    def __init__(
        self,
        kind: pa.DataType,
        make: Callable[[Source, int], pa.Array],
        *,
        value_bytes: int = 0,
    ) -> None:
        """`value_bytes` is the most that a value takes beyond its type's width and its input."""
        self.type = kind
        self._make = make
        self._max_length = MAX_GROWTH_BYTES // max(null_bytes(kind) + value_bytes, 1)

    def __call__(self, source: Source, length: int) -> pa.Array:
        # One byte can stand for a null of a very wide type, so the input's size bounds nothing.
        if length > self._max_length:
            raise ValueError(f"a column would take over {format_size(MAX_GROWTH_BYTES)}")
        return self._make(source, length) if length else pa.nulls(0, self.type)


def words_of(vector: Vector) -> Words:
    return np.frombuffer(vector, np.int64)


def buffers_of(values: pa.LargeBinaryArray) -> tuple[pa.Buffer, Words]:
    """Return an array's bytes, and the offsets of its values in them."""
    _, offsets, data = values.buffers()
    return data or pa.py_buffer(b""), np.frombuffer(
        offsets, np.int64, len(values) + 1, 8 * values.offset
    )


def fixed_width(kind: pa.DataType, values: NDArray[Any]) -> pa.Array:
    """View each item, or each row of a matrix, as one value of a type of that width."""
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def copy_spans(kind: pa.DataType, data: pa.Buffer, spans: Words) -> pa.Array:
    """Copy one or more spans into strings or binary values. Strings are checked to be UTF-8."""
    # The spans ascend, so they and the gaps between them already form an array.
    buffers = [None, pa.py_buffer(spans), data]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(spans) - 1, buffers)
    return take(with_gaps, np.arange(0, len(spans), 2)).cast(kind)


def take(values: pa.Array, indices: Words) -> pa.Array:
    return values.take(fixed_width(pa.int64(), indices))


def interleave(
    kind: pa.DataType, pieces: Mapping[int, pa.Array], choices: NDArray[Any]
) -> pa.Array:
    """Give each row the next value of the piece that it chooses, or null if there is none."""
    pieces = {choice: piece for choice, piece in pieces.items() if len(piece)}
    if not pieces:
        return pa.nulls(len(choices), kind)
    if len(first := next(iter(pieces.values()))) == len(choices):
        return first
    indices, start = np.zeros(len(choices), np.int64), 1
    for choice, piece in pieces.items():
        indices[np.flatnonzero(choices == choice)] = np.arange(start, start + len(piece))
        start += len(piece)
    return take(pa.concat_arrays([pa.nulls(1, kind), *pieces.values()]), indices)


def offsets_of(counts: NDArray[Any]) -> Words:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def struct_array(kind: pa.StructType, columns: Sequence[pa.Array], length: int) -> pa.Array:
    return pa.Array.from_buffers(kind, length, [None], children=columns)


def list_array(kind: pa.DataType, offsets: Words, items: pa.Array) -> pa.Array:
    """Return lists or maps. A `Conversion` has too few items to overflow 32-bit offsets."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, children=[items])


def map_array(kind: pa.MapType, offsets: Words, keys: pa.Array, items: pa.Array) -> pa.Array:
    """Return maps in which a key that is written twice has its last value, as in both formats."""
    entries = struct_array(kind.field(0).type, [keys, items], len(keys))
    counts = np.diff(offsets)
    if counts.max() > 1:
        rows = np.repeat(np.arange(len(counts)), counts)
        pairs = rows * len(keys) + keys.dictionary_encode().indices.to_numpy()
        if not np.diff(np.sort(pairs)).all():
            _, from_end = np.unique(pairs[::-1], return_index=True)
            kept = np.sort(len(pairs) - 1 - from_end)
            offsets, entries = np.searchsorted(kept, offsets), take(entries, kept)
    return list_array(kind, offsets, entries)


def all_true() -> Conversion[Any]:
    """Convert a record with no fields to `true`, since Parquet cannot hold an empty struct."""
    return Conversion(pa.bool_(), lambda _, length: pa.repeat(True, length))
