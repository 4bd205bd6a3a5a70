"""Decides which rank reads which rows of an epoch, and in what order. Pure arithmetic, no I/O.

In an epoch, each row must reach exactly one rank, and all ranks must take the same number of steps,
or DDP hangs. A job must also resume in mid-epoch, perhaps with another world size. No coordinator
hands out rows: each rank computes the same plan from the same inputs, and reads its own part.

Terms:
- Snapshot: a fixed range of offsets in each partition. Ranks settle on one when they open the
  stream, by a shared name or from rank 0. They exchange nothing after that.
- Block: the unit of reading: a record that holds an Arrow table, or a run of small tables or of
  one-row records. The broker's manifest lists each block's size, and its row count after any
  filter, split and sample.
- Lane: one topic's rows in an epoch. Only a mix has several lanes.
- Pass: one reading of a whole topic. A mix's lane has as many, or as little of one, as it needs.
- Shape: the world size, the batch size and `drop_last`. A step is one batch on every rank.
- Stage: the lanes' rows, divided among the ranks under one shape. An epoch has one stage, and
  gains another whenever the shape changes part of the way through.
- Share: one rank's part of a stage, which is a contiguous part of each pass.
- Window: slices of a share's blocks, whose rows are shuffled together in memory.

Planning an epoch:
1. List the non-empty blocks by partition and offset. With `shuffle`, permute that list, seeded by
   the user's seed and the pass but not by the rank. The blocks' rows, packed if that is asked for,
   form a lane of the first stage (`lanes.py`).
2. With `drop_last`, set aside the final rows that cannot fill a step. The stage then has
   `ceil(rows / (world_size * batch_size))` steps.
3. Split the rows into one share per rank, differing by at most one row. A rank fetches only the
   blocks of its share, so a block is fetched by several ranks only if it spans a boundary.
4. With `shuffle`, divide each share into windows (`windows.py`). Permute each window's rows, seeded
   by the stage, the rank and the window's number. Without `shuffle`, rows stay in order.
5. Slice the share into batches, which may span windows, and take from each lane in proportion. A
   rank that would run out one step early keeps a row back for the last step, so no batch is empty
   and only the last two can be short. With `uneven`, such a rank just ends early.

Resuming. A saved state (`position.py`) lists no delivered rows. It has the snapshot, the epoch, and
each stage's shape and steps taken, so it is small and any rank's copy serves all. With the same
shape, a rank recomputes its share and skips the delivered rows. It reads at most `shuffle_memory`
again, and gets the batches of an uninterrupted run. With another shape, every new rank does this:
1. Recompute the share of each old rank, and remove the rows that its steps delivered. For a partly
   delivered window, recomputing the permutation shows which rows those were.
2. Join each pass's remainders in rank order, followed by the rows that `drop_last` had set aside.
3. Make those rows a new stage, without permuting its blocks again. Divide it into shares,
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
- Every rank takes the same number of steps in a stage, unless the stream is `uneven`.
- Saved states rely on this arithmetic and these seeds. Changing either would make an existing
  checkpoint repeat some rows and miss others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from headrace.connection.feed import MAX_RUN_BYTES
from headrace.errors import InvalidArgument
from headrace.stream.packing import Packing
from headrace.stream.rows import Ints, RowSequence
from headrace.stream.windows import (
    MIN_PIECES,
    Floats,
    InOrder,
    SlidingWindows,
    WholeBlockWindows,
    Window,
    Windows,
)
from headrace.units import MIB

DEFAULT_SHUFFLE_BYTES = 512 * MIB


class Order(NamedTuple):
    """The settings of a plan that cannot change when a job resumes."""

    shuffle: bool
    seed: int
    memory_bytes: int
    """The stream's `shuffle_memory`."""
    uneven: bool = False
    by_whole_blocks: bool = False
    """Whether the job began under a state of version 3 or less. Its windows then have whole
    blocks, and its blocks one table each."""

    @property
    def max_run_bytes(self) -> int:
        """The largest run of small tables to read as one block. A shuffle needs many blocks."""
        if self.by_whole_blocks:
            return 0
        return min(
            self.memory_bytes // MIN_PIECES if self.shuffle else MAX_RUN_BYTES, MAX_RUN_BYTES
        )


class Shape(NamedTuple):
    """The settings that divide rows into steps. They may change when a job resumes."""

    world_size: int
    batch_size: int
    drop_last: bool


@dataclass(frozen=True)
class Lane:
    """One topic's rows in a stage."""

    passes: Sequence[RowSequence]
    """The rows of each pass over the topic. Only a mix can have several."""
    row_bytes: Floats
    """The mean size of a row in each block, by which windows are sized."""
    packing: Packing | None = None
    """If set, the rows are packed ones, and the blocks are the packing's."""

    @property
    def rows(self) -> int:
        return sum(line.rows for line in self.passes)

    def stored(self, lines: Sequence[RowSequence]) -> RowSequence:
        """Return some of the lane's rows as pieces of the topic's blocks.

        Packed rows become their tokens, followed by the tokens that fill no row.
        """
        if packing := self.packing:
            return RowSequence.join([*map(packing.unpacked, lines), packing.leftover()], ())
        return RowSequence.join(lines, self.passes[0].subsets)


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Divide a count in proportion to weights. No part shrinks when the count grows."""
    parts, rest = [], sum(weights)
    for weight in weights:
        parts.append(part := (2 * count * weight + rest) // (2 * rest) if rest else 0)
        count, rest = count - part, rest - weight
    return parts


class Stage:
    """The rows of some lanes, divided among ranks so that all take the same number of steps."""

    def __init__(
        self, lanes: Sequence[Lane], order: Order, seed: Sequence[int], shape: Shape
    ) -> None:
        self.lanes, self.order, self.seed, self.shape = lanes, order, seed, shape
        lane_rows = [lane.rows for lane in lanes]
        self.rows = self.used_rows = sum(lane_rows)
        rows_per_step = shape.world_size * shape.batch_size
        if shape.drop_last:
            self.used_rows -= self.used_rows % rows_per_step
        self.steps = -(-self.used_rows // rows_per_step)
        self.used = list(map(_fill, apportion(self.used_rows, lane_rows), lanes))
        """For each lane, how many rows of each of its passes `drop_last` leaves in."""

    def unused(self, lane: int) -> list[RowSequence]:
        """Return the rows that `drop_last` leaves out of each of a lane's passes."""
        passes = zip(self.lanes[lane].passes, self.used[lane], strict=True)
        return [line.slice_rows(used, line.rows) for line, used in passes]

    @property
    def is_possible(self) -> bool:
        """Whether every rank can have at least one row at each of its steps."""
        return self.order.uneven or self.used_rows // self.shape.world_size >= self.steps

    def require_possible(self) -> None:
        if not self.is_possible:
            world_size, batch_size, _ = self.shape
            raise InvalidArgument(
                f"{self.used_rows} rows cannot give {world_size} ranks the same number of batches "
                f"of 1 to {batch_size} rows; to evaluate on every row, pass uneven=True, and to "
                "train, pass drop_last=True or use fewer ranks"
            )

    def after(self, steps: int, shape: Shape) -> "Stage":
        """Return the stage that divides the rows left after `steps` steps under a new shape."""
        shares = [RankShare(self, rank) for rank in range(self.shape.world_size)]
        lanes = []
        for number, lane in enumerate(self.lanes):
            subsets = list(lane.passes[0].subsets)
            rests = [
                each.lanes[number].rest(each.rows_at(steps)[number], subsets) for each in shares
            ]
            passes = [
                RowSequence.join([*(line for rest in rests for line in rest[at]), unused], subsets)
                for at, unused in enumerate(self.unused(number))
            ]
            lanes.append(replace(lane, passes=passes))
        return Stage(lanes, self.order, [*self.seed, steps], shape)


def _fill(rows: int, lane: Lane) -> list[int]:
    """Return how many of a lane's first `rows` rows lie in each of its passes."""
    counts = [line.rows for line in lane.passes]
    return [
        max(min(rows - at, n), 0) for at, n in zip(accumulate([0, *counts]), counts, strict=False)
    ]


class RankShare:
    """One rank's part of a stage: a contiguous part of every pass of every lane."""

    def __init__(self, stage: Stage, rank: int) -> None:
        world_size, self.batch_size, _ = stage.shape
        self.lanes: list[LaneShare] = []
        lowest = 0
        for number, (lane, used) in enumerate(zip(stage.lanes, stage.used, strict=True)):
            lines = []
            for line, rows in zip(lane.passes, used, strict=True):
                # Deal the rows that do not divide evenly in turn, going on from the last pass's.
                each, extra = divmod(rows, world_size)
                turn = (rank - lowest) % world_size
                start = turn * each + min(turn, extra)
                lines.append(line.slice_rows(start, start + each + (turn < extra)))
                lowest += extra
            order = stage.order._replace(
                memory_bytes=-(-stage.order.memory_bytes // len(stage.lanes))
            )
            self.lanes.append(
                LaneShare(replace(lane, passes=lines), order, [*stage.seed, rank], number)
            )
        self._lane_rows = [each.lane.rows for each in self.lanes]
        self.rows = sum(self._lane_rows)
        self.steps = -(-self.rows // self.batch_size) if stage.order.uneven else stage.steps

    def row_at(self, step: int) -> int:
        """Return how many of the share's rows are delivered before a step.

        A rank with one row fewer than others could run out a step early. The result is therefore
        capped, so that at least one row is left for the last step.
        """
        return self.rows if step >= self.steps else min(step * self.batch_size, self.rows - 1)

    def rows_at(self, step: int) -> list[int]:
        """As `row_at`, for each lane. Every step takes from the lanes in proportion."""
        row = self.row_at(step)
        return [row] if len(self.lanes) == 1 else apportion(row, self._lane_rows)


@dataclass(frozen=True)
class LaneShare:
    """One rank's part of a lane. Its passes are delivered one after another."""

    lane: Lane
    order: Order
    seed: Sequence[int]
    number: int

    def windows(self, first_row: int) -> Iterator[Window]:
        """Yield the windows that still have rows to deliver after the first `first_row` rows."""
        for at, delivered in enumerate(_fill(first_row, self.lane)):
            if delivered < self.lane.passes[at].rows:
                yield from self._windows_of(at).after(delivered)

    def rest(self, first_row: int, subsets: list[Ints]) -> list[list[RowSequence]]:
        """Return each pass's undelivered rows. `subsets` is as for `Window.undelivered`."""
        return [
            self._windows_of(at).rest(delivered, subsets)
            if delivered < self.lane.passes[at].rows
            else []
            for at, delivered in enumerate(_fill(first_row, self.lane))
        ]

    def _windows_of(self, at: int) -> Windows:
        line, order = self.lane.passes[at], self.order
        if not order.shuffle:
            return InOrder(line)
        sizes = line.counts * self.lane.row_bytes[line.blocks]
        if order.by_whole_blocks:
            return WholeBlockWindows(line, sizes, self.seed, order.memory_bytes)
        return SlidingWindows(line, sizes, [*self.seed, self.number, at], order.memory_bytes)
