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
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.connection import feed
from headrace.errors import SnapshotUnavailable
from headrace.profiling import probes, records
from headrace.stream.batching import batches
from headrace.stream.carry import carry_over, owed_rows, renumbered, undelivered
from headrace.stream.formats import make_format
from headrace.stream.lag import Plan
from headrace.stream.manifests import ManifestLoader
from headrace.stream.plan import Order, RankShare, Stage
from headrace.stream.position import Position
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.reader import BlockReader
from headrace.stream.remote import FeedClient, Hold
from headrace.stream.source import Layout, Source

_POLL_S = 2.0
_FLUSH_AFTER_S = 5.0
"""With no `idle_timeout`, how long a topic is quiet before carried rows go out as short batches."""
_NO_BLOCKS_DIGEST = 0
_REMEMBERED_SNAPSHOTS = 256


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


class SnapshotFacts(NamedTuple):
    """What a stream remembers of a snapshot once it has moved on to another manifest."""

    digest: int
    """`Source.digest`."""
    layout: Layout | None
    skipped: Counter[str]
    """The records that have been left out so far, by cause."""


@dataclass
class Cursor:
    """One rank's reader of a stream, which turns a `Position` into the steps that follow it."""

    remote: FeedClient
    reader: BlockReader
    manifest_loader: ManifestLoader
    order: Order
    rank: int
    format: str
    fill_null: Any
    follow: bool
    idle_timeout_s: float | None
    opened_ms: int = 0
    """When the stream was opened, by the broker's clock."""
    _source: Source | None = None
    _seen: feed.SeenIncrement | None = None
    """The latest increment received since the stream was opened or resumed."""
    _facts: dict[feed.Snapshot, SnapshotFacts] = field(default_factory=dict)
    """Kept for recent snapshots, because a following stream reads ahead of the trainer's state."""
    _counted: tuple[Position, int] | None = None
    """The start of the last stage whose steps were counted, and that count."""
    _skipped_earlier: Counter[str] = field(default_factory=Counter)
    """What a following stream has skipped before its current snapshot."""

    def source(self, snapshot: feed.Snapshot, *, is_increment: bool = False) -> Source:
        """Return a snapshot's blocks, loading the manifest unless it was the last one used."""
        source = self._source
        if source is None or source.snapshot != snapshot:
            source = self._source = self.manifest_loader.load(snapshot, is_increment=is_increment)
            self._remember(snapshot, source.digest, self._skipped_earlier + source.skipped)
        return source

    def _remember(self, snapshot: feed.Snapshot, digest: int, skipped: Counter[str]) -> None:
        latest = list(self._facts.items())[-_REMEMBERED_SNAPSHOTS:]
        facts = SnapshotFacts(digest, self.manifest_loader.layout, skipped)
        self._facts = dict([*latest, (snapshot, facts)])

    def facts(self, snapshot: feed.Snapshot) -> SnapshotFacts:
        if facts := self._facts.get(snapshot):
            return facts
        source = self.source(snapshot)
        return SnapshotFacts(source.digest, self.manifest_loader.layout, source.skipped)

    def forget_links(self) -> None:
        """Stop asking the broker to check that it still has the last increment received.

        Ranks that resume from one state agree with each other even if the follow log has been lost.
        """
        self._seen = None

    def start_over(
        self, snapshot: feed.Snapshot, layout: Layout | None, *, widens: bool = False
    ) -> None:
        """Switch to another snapshot, such as a loaded state's. With no layout, it settles one."""
        self.reader.drop_kept(idle_s=0)
        self._source, self._counted, self._skipped_earlier = None, None, Counter()
        self.manifest_loader.start_over(layout)
        self.source(snapshot, is_increment=widens)

    def plan(self, position: Position) -> Plan:
        return Plan(self.source(position.snapshot), self.stage(position))

    def stage(self, position: Position) -> Stage:
        """Rebuild a position's current stage, by replaying the earlier ones."""
        source, is_full = self.source(position.snapshot), position.full_batches
        shapes = [*(shape for shape, _ in position.stages), position.shape]
        shapes = [shape._replace(drop_last=shape.drop_last or is_full) for shape in shapes]
        seed = [self.order.seed, position.epoch, position.link]
        line = undelivered(source, position.carried)
        stage = Stage.first(line, source.row_bytes, self.order, seed, shapes[0], keeps_tail=is_full)
        for (_, steps), shape in zip(position.stages, shapes[1:], strict=True):
            stage = stage.after(steps, shape)
        return stage

    def require_unexpired(self, snapshot: feed.Snapshot) -> None:
        """Raise `SnapshotUnavailable` if the topic once had rows and the snapshot has none.

        Otherwise a loop of zero steps would look like successful training.
        """
        has_no_blocks = snapshot.starts == snapshot.ends or self.manifest_loader.layout is None
        if has_no_blocks and any(snapshot.starts) and not snapshot.times:
            raise SnapshotUnavailable(
                f"all the rows of topic {self.remote.topic!r} have expired or been deleted; write "
                "them again, and keep them with `headrace topic alter --config retention.ms=-1`"
            )

    def count_steps(self, position: Position) -> int:
        start = replace(position, steps=0)
        if self._counted is None or self._counted[0] != start:
            self._counted = start, self.stage(position).steps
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
        self.reader.begin_pass()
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
        numbers = range(position.steps, stage.steps, stride)
        source, share = self.source(position.snapshot), RankShare(stage, self.rank)
        plan = Plan(source, stage)
        form = make_format(
            self.format, self.manifest_loader.schema, self.fill_null, writable=writable
        )
        for number, batch in zip(
            numbers, batches(source, share, numbers, self.reader, form, thread_group), strict=False
        ):
            after = (
                end if end and number == numbers[-1] else replace(position, steps=number + stride)
            )
            is_last = not end and number == stage.steps - 1
            seed, left_in = (*stage.seed, self.rank, number), None if after is end else plan
            yield StreamStep(batch, after, seed, is_last, left_in)

    def _after_increment(self, position: Position, stage: Stage, stride: int) -> Position:
        """Return the position after an increment's last step.

        The snapshot of that position is shrunk to what the carried rows need.
        """
        source, steps = self.source(position.snapshot), stage.steps if stage.is_possible else 0
        starts, carried = carry_over(source, stage.unused if steps else stage.line)
        rest = replace(position.snapshot, starts=starts, seals=())
        if rest != position.snapshot:
            left = self.manifest_loader.load(rest) if carried else None
            skipped = self.facts(position.snapshot).skipped
            self._skipped_earlier = skipped - left.skipped if left else skipped
            self._remember(rest, left.digest if left else _NO_BLOCKS_DIGEST, skipped)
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
        loader, carried = self.manifest_loader, position.carried
        earlier = loader.layout
        self.source(snapshot, is_increment=True)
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
        can_flush = not shape.drop_last and owed_rows(position.carried) >= shape.world_size
        if timeout_s is None and can_flush:
            timeout_s = _FLUSH_AFTER_S
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            thread_group.check()
            left_s = max(0, deadline - time.monotonic())
            wait = (int(min(left_s, _POLL_S) * 1000), left_s <= _POLL_S)
            increment = self.remote.follow(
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
