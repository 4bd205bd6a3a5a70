"""Divides a rank's rows into *windows*, the sets of rows that are shuffled together in memory.

Sorted data needs each batch to draw on hundreds of blocks. So a block stays in memory for eight
windows and gives an eighth of its rows to each, while a new group of blocks arrives for every
window and the oldest leaves. Each block is fetched once, reads are spread evenly over the epoch,
and the blocks in memory take about `shuffle_memory`. Rows that all fit in it give a slice of every
block to every window.

    groups of blocks   0  1  2  3  4  5  6  7  8  9
    window 0           x  x  x  x  x
    window 3           x  x  x  x  x  x  x  x
    window 4              x  x  x  x  x  x  x  x
    window 9                             x  x  x  x

A state of the last release was planned with windows of whole blocks, and keeps that order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.stream.rows import Ints, RowSequence, numbers_of, permutation

Floats = NDArray[np.float64]

MIN_PIECES = 256
"""About the fewest places in the log that a window should have rows from."""
_SLICES = 8


@dataclass(frozen=True)
class Window:
    """Pieces whose rows are shuffled together. A piece may be empty, to keep its block at hand."""

    line: RowSequence
    seed: Sequence[int] | None
    """None if the stream does not shuffle."""
    skip: int = 0
    """How many of the window's rows, in shuffled order, were delivered before this loop began."""

    def order(self) -> Ints:
        """Return the indices of a shuffled window's rows, in the order of delivery."""
        return permutation(self.seed or (), self.line.rows)

    def undelivered(self, subsets: list[Ints]) -> RowSequence:
        """Return the rows after `skip`, and add to `subsets` the lists that they refer to."""
        line = self.line
        if not self.skip:
            return line.without_empty()
        is_left = np.ones(line.rows, bool)
        is_left[self.order()[: self.skip]] = False
        masks = np.split(is_left, np.cumsum(line.counts)[:-1])
        left = [
            numbers_of(rows)[mask] for (_, rows), mask in zip(line.pieces(), masks, strict=True)
        ]
        counts = np.array([len(rows) for rows in left], np.int64)
        picks = len(subsets) + np.arange(len(left))
        subsets += left
        return RowSequence(line.blocks, np.zeros_like(counts), counts, picks).without_empty()


class Windows(Protocol):
    """The order of one non-empty sequence of rows. `first_row` rows of it have been delivered."""

    def after(self, first_row: int) -> Iterator[Window]:
        """Yield the windows that still have rows to deliver."""

    def rest(self, first_row: int, subsets: list[Ints]) -> list[RowSequence]:
        """Return the undelivered rows. `subsets` is as for `Window.undelivered`."""


@dataclass(frozen=True)
class InOrder:
    """No shuffle: all the rows are one window, which is never gathered in memory."""

    line: RowSequence

    def after(self, first_row: int) -> Iterator[Window]:
        yield Window(self.line.slice_rows(first_row, self.line.rows), None)

    def rest(self, first_row: int, subsets: list[Ints]) -> list[RowSequence]:
        return [window.line for window in self.after(first_row)]


class SlidingWindows:
    """The shuffle that this module's docstring describes."""

    def __init__(
        self, line: RowSequence, sizes: Floats, seed: Sequence[int], memory_bytes: int
    ) -> None:
        """`sizes` has the bytes of each of the line's pieces."""
        ends, pieces = np.cumsum(sizes), len(sizes)
        self._count = count = max(1, min(ceil(_SLICES * ends[-1] / memory_bytes), _SLICES * pieces))
        groups = ((ends - sizes / 2) * count / max(ends[-1], 1)).astype(np.int64)
        # A slice is contiguous, so if there are few pieces, divide each. Its parts stay together.
        parts = MIN_PIECES * sizes // max(min(ends[-1], memory_bytes), 1) if count > 1 else 1
        parts = np.maximum(np.minimum(parts, line.counts // _SLICES), 1).astype(np.int64)
        self._line, pieces = divided(line, parts), parts.sum()
        self._seed, groups = seed, groups.repeat(parts)
        reach = _SLICES // 2 if count > _SLICES else count
        self._firsts = np.maximum(groups - reach, 0)
        self._ends = np.minimum(groups + reach, count)
        """With `_firsts`, the range of windows that each piece has a slice in."""
        self._turns = permutation(seed, max(pieces, _SLICES))[:pieces]
        """Rotates each piece's slices, so that its first rows do not always come first."""

    def _pieces_of(self, number: int) -> slice:
        first, end = (each.searchsorted(number, "right") for each in (self._ends, self._firsts))
        return slice(int(first), int(end))

    def _slices_of(self, number: int) -> tuple[RowSequence, Ints, Ints]:
        """Return a window's pieces whole, the index of its slice of each, and how many each has."""
        live = self._pieces_of(number)
        totals = self._ends[live] - self._firsts[live]
        indexes = (number - self._firsts[live] + self._turns[live]) % totals
        return self._line.part(live.start, live.stop), indexes, totals

    def _numbered(self, first_row: int) -> Iterator[tuple[int, Window]]:
        for number in range(self._count):
            whole, indexes, totals = self._slices_of(number)
            line = _between(whole, indexes, indexes + 1, totals)
            if line.rows > first_row:
                yield number, Window(line, [*self._seed, number], first_row)
            first_row = max(first_row - line.rows, 0)

    def after(self, first_row: int) -> Iterator[Window]:
        return (window for _, window in self._numbered(first_row))

    def rest(self, first_row: int, subsets: list[Ints]) -> list[RowSequence]:
        # Give what is left of a piece as two ranges, not as its slices, or every change of shape
        # would multiply the number of pieces.
        number, window = next(self._numbered(first_row))
        live, (whole, indexes, totals) = self._pieces_of(number), self._slices_of(number)
        ends = indexes + self._ends[live] - number
        return [
            window.undelivered(subsets),
            _between(whole, indexes + 1, np.minimum(ends, totals), totals).without_empty(),
            _between(whole, 0, np.maximum(ends - totals, 0), totals).without_empty(),
            self._line.part(live.stop, len(self._line.blocks)),
        ]


def divided(line: RowSequence, parts: Ints) -> RowSequence:
    """Return the same rows, with each piece `i` cut into `parts[i]` even ones."""
    indexes = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
    return _between(line.repeated(parts), indexes, indexes + 1, parts.repeat(parts))


def _between(whole: RowSequence, firsts: Ints | int, ends: Ints, totals: Ints) -> RowSequence:
    """Cut each piece into `totals` even slices, and return those from `firsts` up to `ends`."""
    skipped = whole.counts * firsts // totals
    return whole.trimmed(skipped, whole.counts * ends // totals - skipped)


@dataclass(frozen=True)
class WholeBlockWindows:
    """The shuffle of states up to version 3: even windows of whole pieces, up to `memory_bytes`."""

    line: RowSequence
    sizes: Floats
    seed: Sequence[int]
    memory_bytes: int

    def after(self, first_row: int) -> Iterator[Window]:
        line, ends = self.line, np.cumsum(self.sizes)
        count = max(1, ceil(ends[-1] / self.memory_bytes))
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, "right")
        bounds = np.unique([0, *cuts.tolist(), len(ends)]).tolist()
        row_ends = [0, *np.cumsum(line.counts).tolist()]
        for number, (first, end) in enumerate(pairwise(bounds)):
            if row_ends[end] > first_row:
                skip = max(0, first_row - row_ends[first])
                yield Window(line.part(first, end), [*self.seed, number], skip)

    def rest(self, first_row: int, subsets: list[Ints]) -> list[RowSequence]:
        return [window.undelivered(subsets) for window in self.after(first_row)]
