"""Walking a stream: through one snapshot's steps and, when following, on to the next snapshot."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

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

IDLE = object()
"""In place of a batch: the ranks have agreed to end this loop."""
_POLL_S = 2.0
_REMEMBERED_DIGESTS = 256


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
    _digests: dict[feed.Snapshot, int] = field(default_factory=dict)
    """Of the latest snapshots: when following, the reading runs ahead of the trainer."""

    def source(self, snapshot: feed.Snapshot) -> Source:
        source = self._source
        if source is None or source.snapshot != snapshot:
            source = self._source = self.surveyor.survey(snapshot, self.reader)
            latest = list(self._digests.items())[-_REMEMBERED_DIGESTS:]
            self._digests = dict([*latest, (snapshot, source.digest)])
        return source

    def digest(self, snapshot: feed.Snapshot) -> int:
        digest = self._digests.get(snapshot)
        return self.source(snapshot).digest if digest is None else digest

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
            if not grow:
                stage.require_possible()
                steps = range(position.steps, stage.steps, stride)
                source, share = self.source(position.snapshot), Share(stage, self.rank)
                form = make_format(self.format, self.reader.schema, self.fill_null)
                for step, batch in zip(
                    steps, batches(source, share, steps, self.reader, form, crew), strict=False
                ):
                    yield batch, replace(position, steps=step + stride)
                position = replace(
                    position, steps=position.steps + len(steps) * stride - stage.steps
                )
            if not self.follow:
                return
            with probes.span(records.Stage.PRODUCER):
                number, link = self._next_link(position, crew)
            if link.ends == position.snapshot.ends:
                yield IDLE, replace(position, idle_link=number)
                return
            last = position.snapshot
            starts, seals = (
                (last.starts, last.seals) if grow and stage.line.rows else (last.ends, ())
            )
            added = (0,) * (len(link.ends) - len(starts))  # The topic may have gained partitions.
            snapshot = feed.Snapshot(last.topic_id, starts + added, link.ends, link.marks, seals)
            position = replace(position, snapshot=snapshot, link=number, stages=())
            with probes.span(records.Stage.PRODUCER):  # Only who has caught up does this often.
                hold.take(snapshot)
                self.source(snapshot)

    def _next_link(self, position: Position, crew: Crew) -> tuple[int, feed.Link]:
        """Return the next link that has records, or an empty one that ends the loop."""
        number, timeout_s = position.link + 1, self.idle_timeout_s
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            crew.check()
            left_s = max(0, deadline - time.monotonic())
            wait = (int(min(left_s, _POLL_S) * 1000), left_s <= _POLL_S)
            link = self.remote.follow(
                feed.Follow(position.chain, number, position.snapshot, *wait), crew.stopped
            )
            if link is None:
                continue
            # An empty link is some rank's timeout. An old one has had its effect already.
            fresh = link.made_ms >= self.opened_ms and number > position.idle_link
            if link.ends != position.snapshot.ends or (fresh and timeout_s is not None):
                return number, link
            number += 1
