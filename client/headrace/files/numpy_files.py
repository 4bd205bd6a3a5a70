"""Reads NumPy arrays for a load. Each array is a column, whose rows run along its first axis."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import DataError
from headrace.files.input import RowCount
from headrace.files.raw import RawFile
from headrace.tables.blocks import as_table
from headrace.units import MIB

MAGIC = b"\x93NUMPY"
_BATCH_BYTES = 8 * MIB


class NumpyFiles:
    """An `Input` for .npy files of equal length. A structured array gives one column per field."""

    def __init__(self, columns: Mapping[str, RawFile]) -> None:
        self.name = ", ".join(file.name for file in columns.values())
        self._files = columns
        arrays = self._map()
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
            raise DataError(
                f"arrays need the same number of rows, but {lengths}; choose with --column"
            )
        names = Counter(f for name, array in arrays.items() for f in array.dtype.names or [name])
        if repeated := [name for name, count in names.items() if count > 1]:
            raise DataError(
                f"more than one of {self.name} has a column {repeated[0]!r}; rename it, or to add "
                "their rows one after another, load each file by itself"
            )
        self._rows = len(next(iter(arrays.values())))
        self._row_bytes = sum(array[:1].nbytes for array in arrays.values())

    def _map(self) -> dict[str, Any]:
        arrays = {}
        for name, file in self._files.items():
            try:
                arrays[name] = np.atleast_1d(np.load(file.path, mmap_mode="r"))
            except ValueError as error:
                raise DataError(f"cannot read {file.name} ({error}); save plain arrays") from error
        return arrays

    def _slice(self, start: int, end: int) -> pa.Table:
        columns = {}
        # Map the files afresh for each slice, so that resident pages do not accumulate.
        for name, array in self._map().items():
            part = array[start:end]
            fields: Sequence[str] = part.dtype.names or ()
            for field, values in {f: part[f] for f in fields}.items() or [(name, part)]:
                columns[field] = np.array(values, values.dtype.newbyteorder("="), order="C")
        return as_table(columns)

    def survey(self) -> Iterator[RowCount]:
        yield RowCount(self._rows, self._row_bytes)

    def schema(self) -> pa.Schema:
        return self._slice(0, 1).schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        step = max(1, _BATCH_BYTES // max(self._row_bytes, 1))
        for start in range(0, self._rows, step):
            yield from self._slice(start, start + step).to_batches()
