"""Produces a stream's steps from a position: one epoch or, with `follow=True`, an open-ended run.

A following stream needs all ranks to agree on where each group of new records ends. The broker
therefore keeps a *follow log* per job, of numbered *increments*, each giving new end offsets. The
first rank to ask for a number creates that increment, and every other rank or resumed run gets the
same one. Identifiers call the follow log a `chain` and an increment a `link`.

For each increment, the cursor does this:
1. Plan the snapshot as if it were an epoch with `drop_last` (`plan.py`), and yield its steps.
2. Shrink the snapshot and the hold to the rows that were left over (`carry.py`).
3. Wait for the next increment, and extend the snapshot to its end offsets.

A rank that times out while waiting records an *empty* increment. Since all ranks see it at the same
step, they all flush their carried rows as short batches (unless the user set `drop_last`) and, if
they have an `idle_timeout`, end their loops together.

The cursor may run ahead of the trainer. Each step therefore carries the position that follows it,
and `Stream` adopts that position only on delivery.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from headrace.connection import feed
from headrace.profiling import probes, records
from headrace.stream.batching import LaneReader, batches
from headrace.stream.carry import carry_over, owed_rows, renumbered, undelivered
from headrace.stream.formats import FormatChoice
from headrace.stream.lag import Plan
from headrace.stream.lanes import LaneMaker, Mix, mixed_schema
from headrace.stream.packing import Pack
from headrace.stream.plan import Order, RankShare, Stage
from headrace.stream.position import Position
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.remote import Hold
from headrace.stream.source import Source
from headrace.stream.topics import TopicReader

_POLL_S = 2.0
_FLUSH_AFTER_S = 5.0
"""With no `idle_timeout`, how long a topic is quiet before carried rows go out as short batches."""


class Signal(Enum):
    """A marker that a following stream's cursor yields in place of a batch. Users never see one."""

    IDLE = auto()
    """The ranks have agreed to end this loop, and this is its last step."""
    PASSED = auto()
    """The position has moved past a snapshot in which this reader had no batch."""


class StreamStep(NamedTuple):
    """One item from `Cursor.walk`."""

    batch: Any
    """The batch, or a `Signal` in its place."""
    position: Position
    """The stream's position once this batch has been delivered."""
    seed: tuple[int, ...] = ()
    """The seed of `transform_rng` for this batch."""
    is_last: bool = False
    """Whether this is the epoch's last step."""
    plan: Plan | None = None
    """What `position` counts its steps in, or None if it is between increments."""
    rows: Sequence[int] = ()
    """How many of the batch's rows each topic gave."""


@dataclass
class Cursor:
    """One rank's reader of a stream, which turns a `Position` into the steps that follow it."""

    topics: Sequence[TopicReader]
    """Several only in a mix, which never follows."""
    mix: Mix | None
    pack: Pack | None
    order: Order
    rank: int
    format: FormatChoice
    follow: bool
    idle_timeout_s: float | None
    opened_ms: int = 0
    """When the stream was opened, by the broker's clock."""
    _seen: feed.SeenIncrement | None = None
    """The latest increment received since the stream was opened or resumed."""
    _counted: tuple[object, int] | None = None
    """What the steps of a stage were last counted for, and that count."""

    @property
    def schema(self) -> pa.Schema:
        """The schema of a batch."""
        if self.pack:
            return self.pack.schema
        return mixed_schema({topic.name: topic.manifests.schema for topic in self.topics})

    def forget_links(self) -> None:
        """Stop asking the broker to check that it still has the last increment received.

        Ranks that resume from one state agree with each other even if the follow log has been lost.
        """
        self._seen = None

    def sources(self, position: Position) -> list[Source]:
        return [topic.source(s) for topic, s in zip(self.topics, position.snapshots, strict=True)]

    def plan(self, position: Position) -> Plan:
        return Plan(self.sources(position)[0], self.stage(position))

    def stage(self, position: Position) -> Stage:
        """Rebuild a position's current stage, by replaying the earlier ones."""
        sources, is_full = self.sources(position), position.full_batches
        shapes = [*(shape for shape, _ in position.stages), position.shape]
        first, *later = [shape._replace(drop_last=shape.drop_last or is_full) for shape in shapes]
        seed, maker = (
            [self.order.seed, position.epoch, position.link],
            LaneMaker(self.order, self.pack),
        )
        if self.mix:
            lanes = maker.mixed(self.mix, sources, position.epoch)
        else:
            units = undelivered(sources[0], position.carried)
            step_rows = first.world_size * first.batch_size if is_full else None
            lanes = [maker.single(sources[0], units, seed, step_rows=step_rows)]
        stage = Stage(lanes, self.order, seed, first)
        for (_, steps), shape in zip(position.stages, later, strict=True):
            stage = stage.after(steps, shape)
        return stage

    def count_steps(self, position: Position) -> int:
        """Return the number of this rank's steps in a position's stage."""
        key = (
            replace(position, steps=0),
            self.order,
            self.rank,
            [each.digest for each in self.sources(position)],
        )
        if self._counted is None or self._counted[0] != key:
            self._counted = key, RankShare(self.stage(position), self.rank).steps
        return self._counted[1]

    def walk(
        self,
        position: Position,
        stride: int,
        hold: Hold,
        thread_group: ThreadGroup,
        *,
        writable: bool,
    ) -> Iterator[StreamStep]:
        """Yield every `stride`th step from a position on. `stride` is the number of workers."""
        for topic in self.topics:
            topic.blocks.begin_pass()
        take = partial(self._take, stride=stride, thread_group=thread_group, writable=writable)
        if not self.follow:
            (stage := self.stage(position)).require_possible()
            yield from take(position, stage)
            return
        is_shared, idle_link = stride > 1 or position.shape.world_size > 1, None
        while True:
            stage = self.stage(position)
            end = self._after_increment(position, stage, stride)
            has_batches = stage.is_possible and position.steps < stage.steps
            if has_batches:
                yield from take(position, stage, end=end)
            hold.advance(end.snapshot)
            if not has_batches:
                yield StreamStep(Signal.PASSED, end)
            if idle_link is not None:
                yield StreamStep(Signal.IDLE, replace(end, idle_link=idle_link))
                return
            # Charge this wait to the producer: only a reader that has caught up waits here often.
            with probes.span(records.PipelineStage.PRODUCER):
                number, increment = self._next_increment(end, thread_group, is_shared=is_shared)
                position = self._enter_increment(end, number, increment, hold)
            if increment.ends == end.snapshot.ends and self._ends_loop(end, number, increment):
                idle_link = number

    def _take(
        self,
        position: Position,
        stage: Stage,
        *,
        stride: int,
        thread_group: ThreadGroup,
        writable: bool,
        end: Position | None = None,
    ) -> Iterator[StreamStep]:
        """Yield a stage's steps. `end` is the position after the last of them, when following."""
        sources, share, schema = self.sources(position), RankShare(stage, self.rank), self.schema
        numbers = range(position.steps, share.steps, stride)
        plan, form = Plan(sources[0], stage), self.format.make(schema, writable=writable)
        lanes = [
            LaneReader(lane, source, topic.blocks, form, schema, self.pack, thread_group)
            for lane, source, topic in zip(share.lanes, sources, self.topics, strict=True)
        ]
        for number, (batch, rows) in zip(
            numbers, batches(share, numbers, lanes, form), strict=False
        ):
            after = (
                end if end and number == numbers[-1] else replace(position, steps=number + stride)
            )
            is_last = not end and number == share.steps - 1
            seed, left_in = (*stage.seed, self.rank, number), None if after is end else plan
            yield StreamStep(batch, after, seed, is_last, left_in, rows)

    def _after_increment(self, position: Position, stage: Stage, stride: int) -> Position:
        """Return the position after an increment's last step.

        The snapshot of that position is shrunk to what the carried rows need.
        """
        [topic], [lane], steps = self.topics, stage.lanes, stage.steps if stage.is_possible else 0
        left = lane.stored(stage.unused(0) if steps else lane.passes)
        starts, carried = carry_over(topic.source(position.snapshot), left)
        rest = replace(position.snapshot, starts=starts, seals=())
        if rest != position.snapshot:
            topic.shrink(position.snapshot, rest, has_rows=bool(carried))
        # Workers continue round-robin, so each starts as far into the next increment as it is past
        # the end of this one.
        steps = position.steps + len(range(position.steps, steps, stride)) * stride - steps
        return replace(
            position, snapshot=rest, steps=steps, stages=(), carried=carried, full_batches=True
        )

    def _enter_increment(
        self, position: Position, number: int, increment: feed.Increment, hold: Hold
    ) -> Position:
        """Return the position at an increment's start. An empty one flushes the carried rows."""
        last = position.snapshot
        if increment.ends == last.ends:
            return replace(position, link=number, full_batches=False)
        added = (0,) * (len(increment.ends) - len(last.starts))  # Partitions may have been added.
        snapshot = replace(
            last, starts=last.starts + added, ends=increment.ends, marks=increment.marks
        )
        hold.take(snapshot)
        [topic], carried = self.topics, position.carried
        earlier = (loader := topic.manifests).layout
        topic.source(snapshot, is_increment=True)
        if carried and loader.choice.skip_bad and loader.layout != earlier:
            offsets = (loader.row_offsets(last, each) for each in (earlier, loader.layout))
            carried = renumbered(carried, *offsets)
        return replace(position, snapshot=snapshot, link=number, carried=carried)

    def _ends_loop(self, position: Position, number: int, increment: feed.Increment) -> bool:
        """Return whether an empty increment, which records some rank's timeout, ends this loop.

        One that predates this stream, or that has ended a loop already, does not.
        """
        is_fresh = increment.made_ms >= self.opened_ms and number > position.idle_link
        return is_fresh and self.idle_timeout_s is not None

    def _next_increment(
        self, position: Position, thread_group: ThreadGroup, *, is_shared: bool
    ) -> tuple[int, feed.Increment]:
        """Wait for the next increment that has records, flushes carried rows or ends the loop."""
        number, timeout_s, after = position.link + 1, self.idle_timeout_s, position.snapshot
        shape = position.shape
        owed = owed_rows(position.carried) // (self.pack.length if self.pack else 1)
        can_flush = not shape.drop_last and owed >= shape.world_size
        if timeout_s is None and can_flush:
            timeout_s = _FLUSH_AFTER_S
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            thread_group.check()
            left_s = max(0, deadline - time.monotonic())
            wait = (int(min(left_s, _POLL_S) * 1000), left_s <= _POLL_S)
            increment = self.topics[0].remote.follow(
                feed.FollowRequest(position.chain, number, after, *wait, self._seen),
                thread_group.stopped,
            )
            if increment is None:
                continue
            # A sole reader gets every row once however the increments fall, so only a reader with
            # peers asks the broker to check that the follow log is intact.
            if is_shared and (self._seen is None or number > self._seen.number):
                self._seen = feed.SeenIncrement(number, sum(after.ends), increment.made_ms)
            if (
                increment.ends != after.ends
                or can_flush
                or self._ends_loop(position, number, increment)
            ):
                return number, increment
            number += 1
