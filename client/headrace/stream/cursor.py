"""Walking a stream: through one snapshot's steps and, when following, on to the next snapshot."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.formats import feed
from headrace.formats.schemas import read_schema
from headrace.profiling import probes, records
from headrace.stream.batching import batches
from headrace.stream.formats import make_format
from headrace.stream.plan import Order, Share, Stage
from headrace.stream.position import Position
from headrace.stream.prefetch import Crew
from headrace.stream.reader import Reader
from headrace.stream.remote import Hold, Remote
from headrace.stream.source import Source, Surveyor

_POLL_S = 2.0
_NO_BLOCKS_DIGEST = 0
_REMEMBERED_SNAPSHOTS = 256


class Signal(Enum):
    """What a following stream yields in place of a batch."""

    IDLE = auto()
    """The ranks have agreed to end this loop."""
    PASSED = auto()
    """The position has moved past a snapshot in which this reader had no batch."""


class Facts(NamedTuple):
    digest: int
    bad_records: int


@dataclass
class Cursor:
    remote: Remote
    reader: Reader
    surveyor: Surveyor
    order: Order
    rank: int
    format: str
    fill_null: Any
    follow: bool
    idle_timeout_s: float | None
    opened_ms: int = 0
    """On the broker's clock."""
    _source: Source | None = None
    _seen: feed.Seen | None = None
    """The furthest link that this stream has been given since it was opened or resumed."""
    _facts: dict[feed.Snapshot, Facts] = field(default_factory=dict)
    """Of the latest snapshots: when following, the reading runs ahead of the trainer."""

    def source(self, snapshot: feed.Snapshot) -> Source:
        source = self._source
        if source is None or source.snapshot != snapshot:
            source = self._source = self.surveyor.survey(snapshot, self.reader)
            self._remember(snapshot, Facts(source.digest, source.bad_records))
        return source

    def _remember(self, snapshot: feed.Snapshot, facts: Facts) -> None:
        latest = list(self._facts.items())[-_REMEMBERED_SNAPSHOTS:]
        self._facts = dict([*latest, (snapshot, facts)])

    def facts(self, snapshot: feed.Snapshot) -> Facts:
        if facts := self._facts.get(snapshot):
            return facts
        source = self.source(snapshot)
        return Facts(source.digest, source.bad_records)

    def forget_links(self) -> None:
        """Ranks that resume from one state agree, even if the broker has lost the links."""
        self._seen = None

    def start_over(self, snapshot: feed.Snapshot, schema: bytes) -> None:
        """Turn to a resumed run's snapshot, whose schema may not be today's."""
        self.reader.drop_kept(idle_s=0)
        self._source = self.surveyor.query = None
        if schema:
            self.surveyor.settle(read_schema(schema), self.reader)
        self.source(snapshot)

    def stage(self, position: Position) -> Stage:
        source = self.source(position.snapshot)
        shapes = [*(shape for shape, _ in position.stages), position.shape]
        seed = [self.order.seed, position.epoch, position.link]
        stage = Stage.first(source.rows, source.sizes, self.order, seed, shapes[0])
        for (_, steps), shape in zip(position.stages, shapes[1:], strict=True):
            stage = stage.after(steps, shape)
        return stage

    def walk(
        self, position: Position, stride: int, hold: Hold, crew: Crew
    ) -> Iterator[tuple[Any, Position]]:
        """Yield every `stride`th batch, each with the position of the one that would follow it."""
        self.reader.begin_pass()
        while True:
            stage = self.stage(position)
            # A link that is too small for all the ranks waits for the next to join it.
            grow = self.follow and not position.stages and not (stage.steps and stage.is_possible)
            steps = range(0)
            if not grow:
                stage.require_possible()
                steps = range(position.steps, stage.steps, stride)
                source, share = self.source(position.snapshot), Share(stage, self.rank)
                form = make_format(self.format, self.reader.schema, self.fill_null)
                end = replace(position, steps=position.steps + len(steps) * stride - stage.steps)
                end = self._past(end) if self.follow else end
                for step, batch in zip(
                    steps, batches(source, share, steps, self.reader, form, crew), strict=False
                ):
                    is_past = self.follow and step == steps[-1]
                    yield batch, end if is_past else replace(position, steps=step + stride)
                position = end
            elif not stage.line.rows:
                position = self._past(position)
            if not self.follow:
                return
            hold.advance(position.snapshot)
            if not steps:
                yield Signal.PASSED, position
            with probes.span(records.Stage.PRODUCER):
                is_shared = stride > 1 or position.shape.world_size > 1
                number, link = self._next_link(position, crew, is_shared=is_shared)
            if link.ends == (last := position.snapshot).ends:
                yield Signal.IDLE, replace(position, idle_link=number)
                return
            added = (0,) * (len(link.ends) - len(last.starts))  # The topic may have gained some.
            snapshot = replace(last, starts=last.starts + added, ends=link.ends, marks=link.marks)
            position = replace(position, snapshot=snapshot, link=number, stages=())
            with probes.span(records.Stage.PRODUCER):  # Only who has caught up does this often.
                hold.take(snapshot)
                self.source(snapshot)

    def _past(self, position: Position) -> Position:
        """Return the position after a snapshot's last row. A resume from it needs none of them."""
        done = position.snapshot
        empty = replace(done, starts=done.ends, seals=())
        self._remember(empty, Facts(_NO_BLOCKS_DIGEST, self.facts(done).bad_records))
        return replace(position, snapshot=empty, stages=())

    def _next_link(
        self, position: Position, crew: Crew, *, is_shared: bool
    ) -> tuple[int, feed.Link]:
        """Return the next link that has records, or an empty one that ends the loop."""
        number, timeout_s, after = position.link + 1, self.idle_timeout_s, position.snapshot
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            crew.check()
            left_s = max(0, deadline - time.monotonic())
            wait = (int(min(left_s, _POLL_S) * 1000), left_s <= _POLL_S)
            link = self.remote.follow(
                feed.Follow(position.chain, number, after, *wait, self._seen), crew.stopped
            )
            if link is None:
                continue
            # A lone reader gets every row once from any links, so it need not ask for a check.
            if is_shared and (self._seen is None or number > self._seen.number):
                self._seen = feed.Seen(number, sum(after.ends), link.made_ms)
            # An empty link is some rank's timeout. An old one has had its effect already.
            fresh = link.made_ms >= self.opened_ms and number > position.idle_link
            if link.ends != after.ends or (fresh and timeout_s is not None):
                return number, link
            number += 1
