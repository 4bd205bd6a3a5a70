"""Sequences of rows as references into blocks, and the seeded permutations that plans use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import PCG64, RandomState
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_WHOLE = -1
"""In `RowSequence.picks`: the piece indexes its block directly, not a subset of its rows."""


class Piece(NamedTuple):
    """Some rows of one block. `block` is an index into the arrays of a `Source`."""

    block: int
    rows: slice | Ints

    def runs(self) -> list[tuple[int, int]]:
        """Return the rows as half-open ranges."""
        rows = self.rows
        return [(rows.start, rows.stop)] if isinstance(rows, slice) else runs_of(rows)


@dataclass(frozen=True)
class RowSequence:
    """An ordered sequence of rows, stored as parallel arrays with one entry per `Piece`.

    Piece `i` is `counts[i]` rows of block `blocks[i]`, from `starts[i]` on. If `picks[i]` is
    `_WHOLE`, that range indexes the block itself. Otherwise it indexes `subsets[picks[i]]`, which
    lists the rows of the block that an earlier stage left undelivered.

    Variables and attributes named `line` hold a `RowSequence`.
    """

    blocks: Ints
    starts: Ints
    counts: Ints
    picks: Ints
    subsets: Sequence[Ints] = ()

    @classmethod
    def of_blocks(cls, blocks: Ints, rows: Ints) -> "RowSequence":
        """Return every row of `blocks`. `rows` has the row counts of all the snapshot's blocks."""
        return cls(blocks, np.zeros_like(blocks), rows[blocks], np.full_like(blocks, _WHOLE))

    @classmethod
    def join(cls, lines: Sequence["RowSequence"], subsets: Sequence[Ints]) -> "RowSequence":
        """Concatenate sequences whose `picks` all refer to `subsets`."""
        blocks, starts, counts, picks = map(
            np.concatenate, zip(*(line._columns for line in lines), strict=True)
        )
        return cls(blocks, starts, counts, picks, subsets)

    @property
    def _columns(self) -> tuple[Ints, Ints, Ints, Ints]:
        return self.blocks, self.starts, self.counts, self.picks

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def part(self, first: int, end: int) -> "RowSequence":
        """Return the pieces from `first` up to, but not including, `end`."""
        blocks, starts, counts, picks = (column[first:end].copy() for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def slice_rows(self, start: int, end: int) -> "RowSequence":
        """Return the rows from `start` up to, but not including, `end`, trimming the end pieces."""
        if start >= end:
            return self.part(0, 0)
        ends = np.cumsum(self.counts)
        first, last = np.searchsorted(ends, [start, end - 1], "right").tolist()
        line = self.part(first, last + 1)
        skipped = start - (ends[first] - self.counts[first])
        line.starts[0] += skipped
        line.counts[0] -= skipped
        line.counts[-1] -= ends[last] - end
        return line

    def trimmed(self, skipped: Ints, counts: Ints) -> "RowSequence":
        """Return `counts[i]` rows of each piece `i`, after its first `skipped[i]`."""
        return RowSequence(self.blocks, self.starts + skipped, counts, self.picks, self.subsets)

    def repeated(self, times: Ints) -> "RowSequence":
        """Return each piece `i`, `times[i]` times over."""
        blocks, starts, counts, picks = (column.repeat(times) for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def without_empty(self) -> "RowSequence":
        blocks, starts, counts, picks = (column[self.counts > 0] for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def shuffled(self, seed: Sequence[int]) -> "RowSequence":
        """Return the pieces in a seeded random order. Rows keep their order within each piece."""
        order = permutation(seed, len(self.blocks))
        blocks, starts, counts, picks = (column[order] for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def pieces(self) -> Iterator[Piece]:
        for block, start, count, pick in zip(*(c.data for c in self._columns), strict=True):
            rows = slice(start, start + count)
            yield Piece(block, rows if pick == _WHOLE else self.subsets[pick][rows])


def numbers_of(rows: slice | Ints) -> Ints:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def runs_of(numbers: Ints) -> list[tuple[int, int]]:
    """Collapse sorted row numbers into half-open ranges."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def seed_words(seed: Sequence[int]) -> list[int]:
    """Encode a seed as 32-bit words for NumPy.

    The length comes first, because NumPy's `SeedSequence` ignores trailing zeros.
    """
    return [word for value in (len(seed), *seed) for word in divmod(value % 2**64, 2**32)]


def permutation(seed: Sequence[int], count: int) -> Ints:
    # NumPy promises that RandomState, unlike Generator, draws the same in every release.
    return RandomState(PCG64(seed_words(seed))).permutation(count)
