"""Divides a partition's tables into blocks, making one block of each run of small tables.

Reading a table costs the same in requests and objects whatever its size, and a live service may
write a few rows at a time. Saved stream states rely on these boundaries.
"""

from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

from headrace.units import KIB
from headrace_broker.log.index import TableIndex

MAX_RUN_TABLES = 64
_MIN_RUN_TABLES = 8
_SMALL_TABLE_BYTES = 8 * KIB


class TableBlocks(NamedTuple):
    """A partition's blocks, as parallel columns."""

    firsts: "array[int]"
    """The index of each block's first table."""
    starts: "array[int]"
    ends: "array[int]"
    rows: "array[int]"
    sizes: "array[int]"

    @classmethod
    def of(cls, tables: TableIndex, max_run_bytes: int) -> Self:
        count, offsets = len(tables.offsets), tables.offsets
        firsts = array("q", _run_starts(tables, max_run_bytes) if max_run_bytes else range(count))
        spans = list(pairwise([*firsts, count]))
        return cls(
            firsts,
            array("q", [offsets[first] for first in firsts]),
            array("q", [offsets[end - 1] + 1 for _, end in spans]),
            array("q", [sum(tables.rows[first:end]) for first, end in spans]),
            array("q", [sum(tables.sizes[first:end]) for first, end in spans]),
        )


def _run_starts(tables: TableIndex, max_bytes: int) -> Iterator[int]:
    count = len(tables.offsets)
    for first in range(0, count, MAX_RUN_TABLES):
        yield from _halved(tables, first, min(first + MAX_RUN_TABLES, count), max_bytes)


def _halved(tables: TableIndex, first: int, end: int, max_bytes: int) -> Iterator[int]:
    """Yield the starts of the blocks among some tables, halving them until each part is a run."""
    if end - first < _MIN_RUN_TABLES:
        yield from range(first, end)
    elif _is_run(tables, first, end) and sum(tables.sizes[first:end]) <= max_bytes:
        yield first
    else:
        yield from _halved(tables, first, middle := (first + end) // 2, max_bytes)
        yield from _halved(tables, middle, end, max_bytes)


def _is_run(tables: TableIndex, first: int, end: int) -> bool:
    # A run has a table at every offset, so that a read needs nothing but its bounds.
    is_dense = tables.offsets[end - 1] - tables.offsets[first] == end - 1 - first
    return is_dense and max(tables.sizes[first:end]) < _SMALL_TABLE_BYTES
