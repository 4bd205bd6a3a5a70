"""The batch formats: NumPy, PyTorch and Arrow. A block is converted once, and then sliced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidArgument, importing_extra
from headrace.stream.arrays import Array, Column, make_columns
from headrace.stream.columns import ColumnBlock, ColumnLayout, Sources, place_of, places_of
from headrace.stream.rows import Ints
from headrace.tables.failures import as_data_error
from headrace.tables.fixed_width import ColumnLocator
from headrace.tables.lists import is_variable_list
from headrace.tables.numbers import arrow_of
from headrace.units import KIB

Part = tuple[Any, slice | Ints]
"""A converted block, and some of its rows."""

_CHUNK_BYTES = 512 * KIB
"""Wide rows are gathered this much at a time, so that they are still cached when they are used."""
_NO_NUMPY_FORM = 'a table has no NumPy form, so try format="arrow"'
_CANNOT_SHUFFLE = "pyarrow cannot shuffle these tables"
_LIST_FORMS = {"offsets": Column.with_offsets, "padded": Column.padded}


class Format(Protocol):
    """The operations that `batching.py` needs in order to build batches of one format."""

    def view(self, data: pa.Buffer) -> ColumnBlock | None:
        """Return an encoded table as a converted block, if that takes no decoding."""

    def convert(self, block: pa.RecordBatch) -> Any:
        """Return a block in the form that a `Part` has."""

    def mix(self, parts: Sequence[Part], order: Ints, batch_ends: range) -> Iterator[Any]:
        """Return, in converted blocks, rows `order` of the parts' rows laid end to end.

        Wide rows are copied only as the iterator advances. Each block but the last ends at one of
        `batch_ends`, so that batches need no second copy.
        """

    def join(self, parts: Sequence[tuple[Any, slice]]) -> Any:
        """Combine parts into the batch that the trainer gets. A single part is not copied."""


class ArrowFormat:
    """Batches as `pyarrow.RecordBatch`."""

    def view(self, data: pa.Buffer) -> None:
        return None

    def convert(self, block: pa.RecordBatch) -> pa.RecordBatch:
        return block

    def mix(self, parts: Sequence[Part], order: Ints, batch_ends: range) -> Iterator[Any]:
        with as_data_error(_CANNOT_SHUFFLE):
            joined = pa.concat_batches([_rows_of(*part) for part in parts])
            return iter([joined.take(arrow_of(order))])

    def join(self, parts: Sequence[tuple[Any, slice]]) -> pa.RecordBatch:
        pieces = [block[rows] for block, rows in parts]
        if len(pieces) == 1:
            return pieces[0]
        with as_data_error("pyarrow cannot join these tables"):
            return pa.concat_batches(pieces)


class _ObjectColumn:
    """A column of Python objects, which are made as late as possible, since they are large."""

    def __init__(self, column: Column) -> None:
        self._column = column

    def mix(self, pieces: Sequence[pa.Array], order: Ints) -> Array:
        return np.concatenate(list(map(self._column, pieces)))[order]

    def join(self, pieces: Sequence[Any]) -> Any:
        arrays = [each if isinstance(each, np.ndarray) else self._column(each) for each in pieces]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _ListColumn:
    """A list column that stays in Arrow until each batch is given as a pair of arrays."""

    def __init__(self, column: Column, as_pair: Callable[[Column, pa.Array], Any]) -> None:
        self._column, self._as_pair = column, as_pair

    def mix(self, pieces: Sequence[pa.Array], order: Ints) -> pa.Array:
        return pa.concat_arrays(pieces).take(arrow_of(order))

    def join(self, pieces: Sequence[Any]) -> Any:
        return self._as_pair(
            self._column, pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)
        )


class NumpyFormat:
    """Batches as dicts of arrays, which may be read-only views."""

    def __init__(self, schema: pa.Schema, fill_null: Any, lists: str | None) -> None:
        self._columns = columns = make_columns(schema, fill_null)
        forms = {name: column.fixed_form() for name, column in columns.items()}
        self._layout = ColumnLayout({name: form for name, form in forms.items() if form})
        self._others = {
            name: _ListColumn(columns[name], _LIST_FORMS[lists])
            if lists and is_variable_list(schema.field(name).type)
            else _ObjectColumn(columns[name])
            for name, form in forms.items()
            if not form
        }
        is_plain = not self._others and all(column.is_as_stored for column in columns.values())
        self._locator = ColumnLocator(schema) if is_plain else None

    def view(self, data: pa.Buffer) -> ColumnBlock | None:
        found = self._locator and self._locator.locate(memoryview(data).cast("B"))
        return self._layout.in_buffer(found.rows, data, found.positions) if found else None

    def convert(self, block: pa.RecordBatch) -> ColumnBlock:
        stored = dict(zip(self._columns, block.columns, strict=True))
        with as_data_error(_NO_NUMPY_FORM):
            arrays = {name: self._columns[name](stored.pop(name)) for name in self._layout.columns}
            return self._layout.of_arrays(block.num_rows, arrays, stored)

    def mix(self, parts: Sequence[Part], order: Ints, batch_ends: range) -> Iterator[ColumnBlock]:
        layout, sources = self._layout, Sources([block for block, _ in parts])
        places = places_of([rows for _, rows in parts]).take(order)
        with as_data_error(_NO_NUMPY_FORM):
            others = {
                name: column.mix(
                    [_rows_of(block.others[name], rows) for block, rows in parts], order
                )
                for name, column in self._others.items()
            }

        def gather(start: int, end: int) -> ColumnBlock:
            chunk = layout.copy(sources, places[start:end])
            if others:
                chunk.others = {name: values[start:end] for name, values in others.items()}
            return chunk

        if layout.is_narrow:
            return iter([gather(0, len(order))])
        cuts = batch_ends[:: max(1, _CHUNK_BYTES // (layout.row_bytes * batch_ends.step))]
        return starmap(gather, pairwise([0, *cuts, len(order)]))

    def join(self, parts: Sequence[tuple[Any, slice]]) -> dict[str, Any]:
        if len(parts) == 1:
            [(block, rows)] = parts
            batch = {name: values[rows] for name, values in block.arrays.items()}
        else:
            places = [place_of(number, rows.start) for number, (_, rows) in enumerate(parts)]
            counts = [rows.stop - rows.start for _, rows in parts]
            sources = Sources([block for block, _ in parts])
            batch = self._layout.copy(sources, np.array(places), np.array(counts)).arrays
        if not self._others:
            return batch
        with as_data_error(_NO_NUMPY_FORM):
            for name, column in self._others.items():
                batch[name] = column.join([block.others[name][rows] for block, rows in parts])
        return {name: batch[name] for name in self._columns}


class WritableFormat(NumpyFormat):
    """Batches as dicts of writable arrays, for a DataLoader to turn into tensors.

    Tensors cannot be read-only, and a write to a read-only mapping would crash the process.
    """

    def join(self, parts: Sequence[tuple[Any, slice]]) -> dict[str, Any]:
        return {name: _writable(values) for name, values in super().join(parts).items()}


class TorchFormat(NumpyFormat):
    """Batches as dicts of writable tensors. Times become int64, and text and lists become lists."""

    def __init__(self, schema: pa.Schema, fill_null: Any, lists: str | None) -> None:
        self._from_numpy = import_torch().from_numpy
        super().__init__(schema, fill_null, lists)

    def join(self, parts: Sequence[tuple[Any, slice]]) -> dict[str, Any]:
        return {name: self._tensor(values) for name, values in super().join(parts).items()}

    def _tensor(self, values: Any) -> Any:
        if isinstance(values, tuple):
            return type(values)(*map(self._tensor, values))
        if values.dtype == object:
            return [self._tensor(v) if isinstance(v, np.ndarray) else v for v in values]
        values = _writable(values)
        return self._from_numpy(values.view(np.int64) if values.dtype.kind in "mM" else values)


def _rows_of(arrow: Any, rows: slice | Ints) -> Any:
    return arrow[rows] if isinstance(rows, slice) else arrow.take(arrow_of(rows))


def _writable(values: Any) -> Any:
    if isinstance(values, tuple):
        return type(values)(*map(_writable, values))
    if values.ndim == 1 and len(values) and isinstance(values[0], np.ndarray):  # A list column.
        return np.fromiter(map(_writable, values), object, len(values))
    return values if values.flags.writeable else values.copy()


def import_torch() -> Any:
    with importing_extra('format="torch"', extra="torch", torch="PyTorch"):
        import torch
    return torch


@dataclass(frozen=True)
class FormatChoice:
    """A stream's `format`, `fill_null` and `lists`."""

    name: str
    fill_null: Any = None
    lists: str | None = None

    def __post_init__(self) -> None:
        if self.name not in ("numpy", "torch", "arrow"):
            raise InvalidArgument(f"{self.name!r} is not a format; use numpy, torch or arrow")
        if self.lists not in (None, *_LIST_FORMS):
            raise InvalidArgument(f"lists is {self.lists!r}; use offsets or padded, or None")
        if self.lists and self.name == "arrow":
            raise InvalidArgument(
                'lists does not go with format="arrow", whose lists are values and offsets already'
            )
        if self.name == "torch":
            import_torch()

    def make(self, schema: pa.Schema, *, writable: bool = False) -> Format:
        """Raises `headrace.Error` if `fill_null` does not fit the schema."""
        if self.name == "arrow":
            return ArrowFormat()
        kind = TorchFormat if self.name == "torch" else WritableFormat if writable else NumpyFormat
        return kind(schema, self.fill_null, self.lists)
