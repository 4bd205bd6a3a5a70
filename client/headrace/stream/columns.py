"""A block's fixed-width columns as addresses, and the copies that make batches of them.

Shuffling a window and joining a batch are each one call of `copy_rows`, however many blocks and
columns they span. A NumPy array is made only for a column of a block that a batch is sliced from.

Invariant: a `ColumnBlock` keeps alive the memory that its addresses point into, and each of its
columns is contiguous there, with the layout's type and the block's number of rows.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.stream.arrays import Array
from headrace.stream.gather_twin import ROW_BITS
from headrace.stream.rows import Ints

try:
    from headrace.stream._gather import copy_rows
except ImportError as error:
    from headrace.stream.gather_twin import copy_rows

    logging.getLogger("headrace").warning(
        "Headrace's C module does not load (%s), so batches are made in NumPy, several times "
        "slower; install a C compiler and reinstall Headrace",
        error,
    )

_CACHE_LINE_BYTES = 64
_ALIGNMENT = 8


class ColumnBlock:
    """Rows in NumPy's form: a fetched block, or some of a shuffled window."""

    num_rows: int
    arrays: dict[str, Array]
    """The fixed-width columns."""
    addresses: Ints
    """Where each of `arrays` starts."""
    others: Mapping[str, Any]
    """The remaining columns, as arrays of Arrow or of Python objects."""


class _OfArrays(ColumnBlock):
    def __init__(self, rows: int, arrays: dict[str, Array], others: Mapping[str, Any]) -> None:
        self.num_rows, self.arrays, self.others = rows, arrays, others

    @cached_property
    def addresses(self) -> Ints:  # type: ignore[override]
        return np.array([each.ctypes.data for each in self.arrays.values()], np.int64)


class _InBuffer(ColumnBlock):
    def __init__(
        self, layout: "ColumnLayout", rows: int, memory: memoryview, address: int, positions: Ints
    ) -> None:
        self.num_rows, self.others = rows, {}
        self._layout, self._memory, self._address, self._positions = (
            layout,
            memory,
            address,
            positions,
        )

    @cached_property
    def addresses(self) -> Ints:  # type: ignore[override]
        return self._address + self._positions

    @cached_property
    def arrays(self) -> dict[str, Array]:  # type: ignore[override]
        rows, memory = self.num_rows, np.frombuffer(self._memory, np.uint8)
        columns = zip(self._layout.columns.items(), self._positions.tolist(), strict=True)
        return {
            name: np.ndarray((rows, *shape), dtype, memory, position)
            for (name, (dtype, shape)), position in columns
        }


class Sources:
    """Some blocks to copy from, which stay alive for as long as their addresses are at hand."""

    def __init__(self, blocks: Sequence[ColumnBlock]) -> None:
        self.addresses = np.array([block.addresses for block in blocks])
        self._blocks = blocks


class ColumnLayout:
    """The types and row shapes of a stream's fixed-width columns."""

    def __init__(self, columns: Mapping[str, tuple["np.dtype[Any]", tuple[int, ...]]]) -> None:
        self.columns = columns
        self._widths = np.array(
            [d.itemsize * prod(shape) for d, shape in columns.values()], np.int64
        )
        self._bytes_before = self._widths.cumsum() - self._widths
        self.row_bytes = int(self._widths.sum())

    @property
    def is_narrow(self) -> bool:
        """Whether a column's rows share cache lines, so that a window is best gathered at once."""
        return self.row_bytes <= _CACHE_LINE_BYTES * len(self.columns)

    def of_arrays(
        self, rows: int, arrays: Mapping[str, Array], others: Mapping[str, Any]
    ) -> ColumnBlock:
        contiguous = {name: np.ascontiguousarray(arrays[name]) for name in self.columns}
        for values, (dtype, shape) in zip(contiguous.values(), self.columns.values(), strict=True):
            if (values.dtype, values.shape) != (dtype, (rows, *shape)):
                raise ValueError(f"a column became {values.dtype} {values.shape}, not {dtype}")
        return _OfArrays(rows, contiguous, others)

    def in_buffer(self, rows: int, data: pa.Buffer, positions: Ints) -> ColumnBlock:
        """Return the read-only columns that a `ColumnLocator` has found in `data`."""
        return _InBuffer(self, rows, memoryview(data).toreadonly(), data.address, positions)

    def copy(self, sources: Sources, places: Ints, counts: Ints | None = None) -> ColumnBlock:
        """Return a writable copy of some rows. The arguments are as for `copy_rows`."""
        rows = len(places) if counts is None else int(counts.sum())
        room = rows + -rows % _ALIGNMENT  # Each column then starts at a multiple of that.
        # Arrow's pool reuses memory. NumPy would ask the kernel afresh for each large array, and
        # faulting those pages in takes longer than the copy.
        data = pa.allocate_buffer(room * self.row_bytes)
        memory, positions = memoryview(data), room * self._bytes_before
        copy_rows(memory, positions, self._widths, sources.addresses, places, counts)
        return _InBuffer(self, rows, memory, data.address, positions)


def place_of(block: int, row: int) -> int:
    """Return one of the `places` of `copy_rows`."""
    return (block << ROW_BITS) + row


def places_of(parts: Sequence[slice | Ints]) -> Ints:
    """Return the place of each row of some parts, where part `i` has rows of block `i`."""
    spans = [rows if isinstance(rows, slice) else slice(0, len(rows)) for rows in parts]
    starts, ends = np.array([(span.start, span.stop) for span in spans]).T
    blocks, counts = np.arange(len(parts)) << ROW_BITS, ends - starts
    firsts = counts.cumsum() - counts
    places: Ints = np.repeat(blocks + starts - firsts, counts)
    places += np.arange(len(places))
    for block, first, rows in zip(blocks.tolist(), firsts.tolist(), parts, strict=True):
        if not isinstance(rows, slice):
            places[first : first + len(rows)] = block + rows
    return places
