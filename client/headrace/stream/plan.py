"""Who reads which rows, and in what order. This is arithmetic on row counts, with no I/O.

An epoch lays the blocks end to end, shuffled or not, and gives each rank one stretch of that line.
A rank cuts its stretch into *windows*, shuffles the rows within each, and cuts the result into
batches. So a rank reads only its own blocks, and its place is one number: the steps it has taken.

To go on with other ranks, the rows that the old ones had not reached are laid end to end, and
shared out afresh. Each such *stage* can be worked out again from its shape and its steps alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import PCG64, RandomState
from numpy.typing import NDArray

from headrace.errors import InvalidArgument

Ints = NDArray[np.int64]

_WHOLE = -1


class Order(NamedTuple):
    shuffle: bool
    seed: int
    window_bytes: int


class Shape(NamedTuple):
    world_size: int
    batch_size: int
    drop_last: bool


class Piece(NamedTuple):
    block: int
    rows: slice | Ints


@dataclass(frozen=True)
class RowSequence:
    """Rows end to end. Piece `i` is `counts[i]` rows from `starts[i]` on: of its block, or of
    `subsets[picks[i]]`, which lists the rows that are left of a block that was partly used."""

    blocks: Ints
    starts: Ints
    counts: Ints
    picks: Ints
    subsets: Sequence[Ints] = ()

    @classmethod
    def of_blocks(cls, blocks: Ints, rows: Ints) -> "RowSequence":
        return cls(blocks, np.zeros_like(blocks), rows[blocks], np.full_like(blocks, _WHOLE))

    @classmethod
    def join(cls, lines: Sequence["RowSequence"], subsets: Sequence[Ints]) -> "RowSequence":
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
        """Return a range of the pieces."""
        blocks, starts, counts, picks = (column[first:end].copy() for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def stretch(self, start: int, end: int) -> "RowSequence":
        """Return a range of the rows."""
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

    def shuffled(self, seed: Sequence[int]) -> "RowSequence":
        """Return the pieces in another order."""
        order = _permutation(seed, len(self.blocks))
        blocks, starts, counts, picks = (column[order] for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def pieces(self) -> Iterator[Piece]:
        for block, start, count, pick in zip(*(c.data for c in self._columns), strict=True):
            rows = slice(start, start + count)
            yield Piece(block, rows if pick == _WHOLE else self.subsets[pick][rows])


@dataclass(frozen=True)
class Window:
    line: RowSequence
    seed: Sequence[int] | None
    skip: int = 0
    """How many of its rows, in their final order, were delivered already."""

    def order(self) -> Ints:
        """Return its rows' numbers, in the order of delivery. It must be a shuffled window."""
        return _permutation(self.seed or (), self.line.rows)


class RankShare:
    """One rank's part of a stage."""

    def __init__(self, stage: "Stage", rank: int) -> None:
        world_size, self._batch_size, _ = stage.shape
        each, extra = divmod(stage.used_rows, world_size)
        start = rank * each + min(rank, extra)
        self.rows = each + (rank < extra)
        self._steps = stage.steps
        self._line = stage.line.stretch(start, start + self.rows)
        self._seed = [*stage.seed, rank] if stage.order.shuffle else None
        self.shuffled = stage.order.shuffle
        self._window_bytes = stage.order.window_bytes
        self._row_bytes = stage.row_bytes

    def row_at(self, step: int) -> int:
        """Return how many rows come before a step.

        A rank with one row fewer than others could end a step early. It keeps one row back.
        """
        return self.rows if step >= self._steps else min(step * self._batch_size, self.rows - 1)

    def windows(self, first_row: int) -> Iterator[Window]:
        line = self._line
        if first_row >= self.rows:
            return
        if self._seed is None:
            yield Window(line.stretch(first_row, self.rows), None)
            return
        # Windows of even size: a small last one would be poorly mixed.
        ends = np.cumsum(line.counts * self._row_bytes[line.blocks])
        count = max(1, int(np.ceil(ends[-1] / self._window_bytes)))
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, "right")
        bounds = np.unique([0, *cuts.tolist(), len(ends)]).tolist()
        row_ends = [0, *np.cumsum(line.counts).tolist()]
        for number, (first, end) in enumerate(pairwise(bounds)):
            if row_ends[end] > first_row:
                skip = max(0, first_row - row_ends[first])
                yield Window(line.part(first, end), [*self._seed, number], skip)


class Stage:
    """Rows shared among ranks, so that all take the same number of steps."""

    def __init__(
        self,
        line: RowSequence,
        row_bytes: NDArray[np.float64],
        order: Order,
        seed: Sequence[int],
        shape: Shape,
    ) -> None:
        self.line = line
        self.row_bytes = row_bytes
        self.order = order
        self.seed = seed
        self.shape = shape
        self.used_rows = line.rows
        rows_per_step = shape.world_size * shape.batch_size
        if shape.drop_last:
            self.used_rows -= self.used_rows % rows_per_step
        self.steps = -(-self.used_rows // rows_per_step)

    @classmethod
    def first(
        cls,
        line: RowSequence,
        row_bytes: NDArray[np.float64],
        order: Order,
        seed: Sequence[int],
        shape: Shape,
        *,
        keeps_tail: bool = False,
    ) -> "Stage":
        """With `keeps_tail`, the rows that `drop_last` leaves are the last before the shuffle."""
        stage = cls(line, row_bytes, order, seed, shape)
        if order.shuffle and keeps_tail:
            used = line.stretch(0, stage.used_rows)
            stage.line = RowSequence.join([used.shuffled(seed), stage.unused], line.subsets)
        elif order.shuffle:
            stage.line = line.shuffled(seed)
        return stage

    @property
    def unused(self) -> RowSequence:
        """The rows that `drop_last` leaves out."""
        return self.line.stretch(self.used_rows, self.line.rows)

    @property
    def is_possible(self) -> bool:
        return self.used_rows // self.shape.world_size >= self.steps

    def require_possible(self) -> None:
        if not self.is_possible:
            world_size, batch_size, _ = self.shape
            raise InvalidArgument(
                f"{self.used_rows} rows cannot give {world_size} ranks the same number of batches "
                f"of 1 to {batch_size} rows; pass drop_last=True, or use fewer ranks"
            )

    def after(self, steps: int, shape: Shape) -> "Stage":
        """Return the stage that shares out what is left once every rank has taken `steps`."""
        subsets = list(self.line.subsets)
        lines = []
        for rank in range(self.shape.world_size):
            share = RankShare(self, rank)
            for window in share.windows(share.row_at(steps)):
                lines.append(_unused(window, subsets) if window.skip else window.line)
        lines.append(self.unused)
        return Stage(
            RowSequence.join(lines, subsets), self.row_bytes, self.order, [*self.seed, steps], shape
        )


def _unused(window: Window, subsets: list[Ints]) -> RowSequence:
    """Return the rows of a window that were not delivered, and add their lists to `subsets`."""
    line = window.line
    unused = np.ones(line.rows, bool)
    unused[window.order()[: window.skip]] = False
    masks = np.split(unused, np.cumsum(line.counts)[:-1])
    left = [
        (np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)[mask]
        for (_, rows), mask in zip(line.pieces(), masks, strict=True)
    ]
    counts = np.array([len(rows) for rows in left], np.int64)
    picks = len(subsets) + np.arange(len(left))
    subsets += left
    kept = counts > 0
    return RowSequence(line.blocks[kept], np.zeros_like(counts[kept]), counts[kept], picks[kept])


def seed_words(seed: Sequence[int]) -> list[int]:
    """The length comes first, because NumPy's SeedSequence ignores trailing zeros."""
    return [word for value in (len(seed), *seed) for word in divmod(value % 2**64, 2**32)]


def _permutation(seed: Sequence[int], count: int) -> Ints:
    # NumPy promises that RandomState, unlike Generator, draws the same in every release.
    return RandomState(PCG64(seed_words(seed))).permutation(count)
