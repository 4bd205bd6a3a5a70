"""The batch formats: NumPy, PyTorch and Arrow. A block is converted once, and then sliced."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidArgument, importing_extra
from headrace.stream import copies
from headrace.stream.arrays import Array, make_columns
from headrace.stream.copies import Columns
from headrace.stream.plan import Ints
from headrace.tables.failures import as_data_error


class Format(Protocol):
    """The operations that `batching.py` needs in order to build batches of one format."""

    def convert(self, block: pa.RecordBatch) -> Any:
        """Convert one block into rows that `cut` can slice."""

    def mix(self, blocks: Iterable[pa.RecordBatch], order: Ints) -> Any:
        """Convert, concatenate and permute blocks: output row `i` is input row `order[i]`."""

    def cut(self, rows: Any, start: int, end: int) -> Any:
        """Slice converted rows without copying them."""

    def join(self, pieces: Sequence[Any]) -> Any:
        """Combine slices into the batch that the trainer gets."""


class ArrowFormat:
    """Batches as `pyarrow.RecordBatch`."""

    def convert(self, block: pa.RecordBatch) -> pa.RecordBatch:
        return block

    def mix(self, blocks: Iterable[pa.RecordBatch], order: Ints) -> pa.RecordBatch:
        with as_data_error("pyarrow cannot shuffle these tables"):
            return pa.concat_batches(list(blocks)).take(order)

    def cut(self, rows: pa.RecordBatch, start: int, end: int) -> pa.RecordBatch:
        return rows.slice(start, end - start)

    def join(self, pieces: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        if len(pieces) == 1:
            return pieces[0]
        with as_data_error("pyarrow cannot join these tables"):
            return pa.concat_batches(pieces)


class NumpyFormat:
    """Batches as dicts of arrays, which may be read-only views."""

    def __init__(self, schema: pa.Schema, fill_null: Any) -> None:
        self._columns = make_columns(schema, fill_null)

    def convert(self, block: pa.RecordBatch) -> Columns:
        pairs = zip(self._columns.items(), block.columns, strict=True)
        with as_data_error('a table has no NumPy form, so try format="arrow"'):
            return {name: convert(array) for (name, convert), array in pairs}

    def mix(self, blocks: Iterable[pa.RecordBatch], order: Ints) -> Columns:
        return copies.mix(list(map(self.convert, blocks)), order)

    def cut(self, rows: Columns, start: int, end: int) -> Columns:
        return {name: values[start:end] for name, values in rows.items()}

    def join(self, pieces: Sequence[Columns]) -> dict[str, Any]:
        return pieces[0] if len(pieces) == 1 else copies.join(pieces)


class WritableFormat(NumpyFormat):
    """Batches as dicts of writable arrays, for a DataLoader to turn into tensors.

    Tensors cannot be read-only, and a write to a read-only mapping would crash the process.
    """

    def join(self, pieces: Sequence[Columns]) -> dict[str, Any]:
        return {name: _writable(values) for name, values in super().join(pieces).items()}


class TorchFormat(NumpyFormat):
    """Batches as dicts of writable tensors. Times become int64, and text and lists become lists."""

    def __init__(self, schema: pa.Schema, fill_null: Any) -> None:
        self._from_numpy = import_torch().from_numpy
        super().__init__(schema, fill_null)

    def join(self, pieces: Sequence[Columns]) -> dict[str, Any]:
        return {name: self._tensor(values) for name, values in super().join(pieces).items()}

    def _tensor(self, values: Array) -> Any:
        if values.dtype == object:
            return [self._tensor(v) if isinstance(v, np.ndarray) else v for v in values]
        values = _writable(values)
        return self._from_numpy(values.view(np.int64) if values.dtype.kind in "mM" else values)


def _writable(values: Array) -> Array:
    if values.ndim == 1 and len(values) and isinstance(values[0], np.ndarray):  # A list column.
        return np.fromiter(map(_writable, values), object, len(values))
    return values if values.flags.writeable else values.copy()


def import_torch() -> Any:
    with importing_extra('format="torch"', extra="torch", torch="PyTorch"):
        import torch
    return torch


def make_format(name: str, schema: pa.Schema, fill_null: Any, *, writable: bool = False) -> Format:
    match name:
        case "numpy":
            return (WritableFormat if writable else NumpyFormat)(schema, fill_null)
        case "torch":
            return TorchFormat(schema, fill_null)
        case "arrow":
            return ArrowFormat()
    raise InvalidArgument(f"{name!r} is not a format; use numpy, torch or arrow")
