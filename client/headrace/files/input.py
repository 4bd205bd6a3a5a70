"""The `Input` protocol that every file reader implements, and estimates of row sizes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

Columns = Collection[str] | None
"""The names of the columns to load. None means all."""

_VIEWS = (pa.string_view(), pa.binary_view())


class RowCount(NamedTuple):
    """The result of surveying part of an input: its row count, and the size of its largest row."""

    rows: int
    largest_row_bytes: int


class Input(Protocol):
    """A source of rows for a load, usually one file. `survey` runs before the other methods."""

    name: str

    def survey(self) -> Iterator[RowCount]:
        """Validate the whole input, yielding counts as it goes. Nothing has been written yet."""

    def schema(self) -> pa.Schema:
        """Return the schema, which is final only once every input has been surveyed."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows. Resuming a load relies on the same rows and order every time."""


def is_wanted(name: str, columns: Columns) -> bool:
    return not columns or name in columns


def batch_of(rows: int, arrays: Mapping[str, pa.Array]) -> pa.RecordBatch:
    """Build a record batch that keeps its row count even if it has no columns."""
    return pa.record_batch(arrays) if arrays else pa.record_batch({"": pa.nulls(rows)}).select([])


def tally(rows: int, arrays: Mapping[str, pa.Array], columns: Columns) -> RowCount:
    """Return the row count and the estimated size of the largest row, over the wanted columns."""
    sizes = sum(_value_bytes(array) for name, array in arrays.items() if is_wanted(name, columns))
    return RowCount(rows, int(np.max(sizes)) if rows else 0)


def tally_batch(batch: pa.RecordBatch, columns: Columns) -> RowCount:
    return tally(batch.num_rows, dict(zip(batch.schema.names, batch.columns, strict=True)), columns)


def _value_bytes(array: pa.Array) -> Any:
    """Estimate the bytes of each value: an array of sizes, or one number if all are the same."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _value_bytes(array.storage)
    if types.is_dictionary(kind):
        sizes = _value_bytes(array.dictionary)
        return sizes[_numbers(array.indices)] if np.ndim(sizes) and len(sizes) else 8
    if kind in _VIEWS:
        return _value_bytes(array.cast(pa.large_binary())) + 8
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _numbers(pc.binary_length(array)) + (8 if "large" in str(kind) else 4)
    if types.is_struct(kind):
        return sum(map(_value_bytes, array.flatten()))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        offsets = _numbers(array.offsets) if len(array) else np.zeros(1, np.int64)
    elif types.is_fixed_size_list(kind):
        offsets = (array.offset + np.arange(len(array) + 1)) * kind.list_size
    else:
        has_width = not (types.is_nested(kind) or types.is_null(kind) or kind.num_fields)
        return kind.bit_width / 8 if has_width else 0
    values = array.values[offsets[0] : offsets[-1]]
    items = _value_bytes(values) + bool(values.null_count) / 8
    if not np.ndim(items):
        return np.diff(offsets) * items + 4
    return np.diff(np.concatenate([[0], np.cumsum(items)])[offsets - offsets[0]]) + 4


def _numbers(array: pa.Array) -> Any:
    return array.cast(pa.int64()).fill_null(0).to_numpy()
