"""Decides which rank reads which rows of an epoch, and in what order. Pure arithmetic, no I/O.

In an epoch, each row must reach exactly one rank, and all ranks must take the same number of steps,
or DDP hangs. A job must also resume in mid-epoch, perhaps with another world size. No coordinator
hands out rows: each rank computes the same plan from the same inputs, and reads its own part.

Terms:
- Snapshot: a fixed range of offsets in each partition. Ranks settle on one when they open the
  stream, by a shared name or from rank 0. They exchange nothing after that.
- Block: the unit of reading, either one record that holds an Arrow table or a run of one-row
  records. The broker's manifest lists each block's size and its row count after filtering.
- Shape: the world size, the batch size and `drop_last`. A step is one batch on every rank.
- Stage: a sequence of rows, divided among the ranks under one shape. An epoch has one stage, and
  gains another whenever the shape changes part of the way through.
- Share: one rank's contiguous part of a stage.
- Window: consecutive blocks of a share, whose rows are shuffled together in memory.

Planning an epoch:
1. List the non-empty blocks by partition and offset. With `shuffle`, permute that list, seeded by
   the user's seed and the epoch but not by the rank. The blocks' rows form the first stage.
2. With `drop_last`, set aside the final rows that cannot fill a step. The stage then has
   `ceil(rows / (world_size * batch_size))` steps.
3. Split the rows into one share per rank, differing by at most one row. A rank fetches only the
   blocks of its share, so a block is fetched by several ranks only if it spans a boundary.
4. With `shuffle`, split each share between blocks into windows of even size, up to about
   `shuffle_memory` bytes. Permute each window's rows, seeded by the stage, the rank and the
   window's number. Without `shuffle`, rows stay in order and are not gathered in memory.
5. Slice the share into batches, which may span windows. A rank that would run out one step early
   keeps a row back for the last step, so no batch is empty and only the last two can be short.

Resuming. A saved state (`position.py`) lists no delivered rows. It has the snapshot, the epoch, and
each stage's shape and steps taken, so it is small and any rank's copy serves all. With the same
shape, a rank recomputes its share and skips the delivered rows. It reads at most one window again,
and gets the batches of an uninterrupted run. With another shape, every new rank does this:
1. Recompute the share of each old rank, and remove the rows that its steps delivered. For a partly
   delivered window, recomputing the permutation shows which rows those were.
2. Join the remainders in rank order, followed by the rows that `drop_last` had set aside.
3. Make that sequence a new stage, without permuting its blocks again. Divide it into shares,
   windows and batches as above, counting steps from zero. Each further change of shape adds a
   stage, and the next epoch starts afresh with a single stage.

For example, 1,000 rows on 4 ranks in batches of 50 take 5 steps. After 2 steps, 600 rows remain.
Resumed on 3 ranks, they make a second stage with shares of 200 rows and 4 steps.

A stream with `follow=True` has no epochs. It plans each increment (the records that have arrived
since the last, as recorded by the broker for all ranks) in the same way; see `cursor.py`.

Failures. If there are too few rows to give every rank a non-empty batch at every step, every rank
raises `InvalidArgument` before its first batch. A broker's failover does not change the plan. No
rank takes over from one that dies: the job restarts from its last state. Loading a state raises if
the topic, filters or shuffle settings differ, or if retention or compaction has removed its rows.

Invariants:
- The plan depends only on the manifest, the shuffle settings, the epoch and the stages' shapes and
  steps. Timing, threads, the transport and the number of DataLoader workers play no part.
- Over all stages of an epoch, each row is delivered exactly once, except for those that the last
  stage's `drop_last` sets aside, which are fewer than one step's worth.
- Every rank takes the same number of steps in a stage.
- Saved states rely on this arithmetic and these seeds. Changing either would make an existing
  checkpoint repeat some rows and miss others.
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
"""In `RowSequence.picks`: the piece indexes its block directly, not a subset of its rows."""


class Order(NamedTuple):
    """The shuffle settings. `window_bytes` is the stream's `shuffle_memory`."""

    shuffle: bool
    seed: int
    window_bytes: int


class Shape(NamedTuple):
    """The settings that divide rows into steps. They may change when a job resumes."""

    world_size: int
    batch_size: int
    drop_last: bool


class Piece(NamedTuple):
    """Some rows of one block. `block` is an index into the arrays of a `Source`."""

    block: int
    rows: slice | Ints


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

    def shuffled(self, seed: Sequence[int]) -> "RowSequence":
        """Return the pieces in a seeded random order. Rows keep their order within each piece."""
        order = _permutation(seed, len(self.blocks))
        blocks, starts, counts, picks = (column[order] for column in self._columns)
        return RowSequence(blocks, starts, counts, picks, self.subsets)

    def pieces(self) -> Iterator[Piece]:
        for block, start, count, pick in zip(*(c.data for c in self._columns), strict=True):
            rows = slice(start, start + count)
            yield Piece(block, rows if pick == _WHOLE else self.subsets[pick][rows])


@dataclass(frozen=True)
class Window:
    """Consecutive pieces of a rank's share, whose rows are shuffled together."""

    line: RowSequence
    seed: Sequence[int] | None
    """None if the stream does not shuffle."""
    skip: int = 0
    """How many of the window's rows, in shuffled order, were delivered before this loop began."""

    def order(self) -> Ints:
        """Return the indices of a shuffled window's rows, in the order of delivery."""
        return _permutation(self.seed or (), self.line.rows)


class RankShare:
    """One rank's contiguous part of a stage. Low ranks get one extra row if the split is uneven."""

    def __init__(self, stage: "Stage", rank: int) -> None:
        world_size, self._batch_size, _ = stage.shape
        each, extra = divmod(stage.used_rows, world_size)
        start = rank * each + min(rank, extra)
        self.rows = each + (rank < extra)
        self._steps = stage.steps
        self._line = stage.line.slice_rows(start, start + self.rows)
        self._seed = [*stage.seed, rank] if stage.order.shuffle else None
        self.shuffled = stage.order.shuffle
        self._window_bytes = stage.order.window_bytes
        self._row_bytes = stage.row_bytes

    def row_at(self, step: int) -> int:
        """Return how many of the share's rows are delivered before a step.

        A rank with one row fewer than others could run out a step early. The result is therefore
        capped, so that at least one row is left for the last step.
        """
        return self.rows if step >= self._steps else min(step * self._batch_size, self.rows - 1)

    def windows(self, first_row: int) -> Iterator[Window]:
        """Yield the windows that still have rows to deliver after the first `first_row` rows.

        Without shuffling, the whole rest of the share is one window.
        """
        line = self._line
        if first_row >= self.rows:
            return
        if self._seed is None:
            yield Window(line.slice_rows(first_row, self.rows), None)
            return
        # Make the windows even in size, because a small last one would be poorly shuffled.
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
    """A sequence of rows, divided among ranks so that all take the same number of steps."""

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
        """The mean size of a row in each block, by which windows are sized."""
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
        """Return the first stage of an epoch or an increment, with its blocks shuffled if asked.

        With `keeps_tail`, the rows that `drop_last` leaves out are chosen before the shuffle. A
        following stream needs that: it carries them over, and they should be the newest of their
        partitions.
        """
        stage = cls(line, row_bytes, order, seed, shape)
        if order.shuffle and keeps_tail:
            used = line.slice_rows(0, stage.used_rows)
            stage.line = RowSequence.join([used.shuffled(seed), stage.unused], line.subsets)
        elif order.shuffle:
            stage.line = line.shuffled(seed)
        return stage

    @property
    def unused(self) -> RowSequence:
        """The rows that `drop_last` leaves out."""
        return self.line.slice_rows(self.used_rows, self.line.rows)

    @property
    def is_possible(self) -> bool:
        """Whether every rank can have at least one row at every step."""
        return self.used_rows // self.shape.world_size >= self.steps

    def require_possible(self) -> None:
        if not self.is_possible:
            world_size, batch_size, _ = self.shape
            raise InvalidArgument(
                f"{self.used_rows} rows cannot give {world_size} ranks the same number of batches "
                f"of 1 to {batch_size} rows; pass drop_last=True, or use fewer ranks"
            )

    def after(self, steps: int, shape: Shape) -> "Stage":
        """Return the stage that divides the rows left after `steps` steps under a new shape."""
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
    """Encode a seed as 32-bit words for NumPy.

    The length comes first, because NumPy's `SeedSequence` ignores trailing zeros.
    """
    return [word for value in (len(seed), *seed) for word in divmod(value % 2**64, 2**32)]


def _permutation(seed: Sequence[int], count: int) -> Ints:
    # NumPy promises that RandomState, unlike Generator, draws the same in every release.
    return RandomState(PCG64(seed_words(seed))).permutation(count)
