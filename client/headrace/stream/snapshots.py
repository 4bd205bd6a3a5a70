"""A stream's snapshots: opening them, agreeing on them among ranks, and moving to a state's.

Invariants:
- Each process takes its own holds, on first use.
- After a state fails to load, the stream is where it was.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from headrace import ranks
from headrace.connection import feed
from headrace.errors import DataError, Error, InvalidArgument, SnapshotUnavailable
from headrace.stream.cursor import Cursor
from headrace.stream.plan import Order, Shape
from headrace.stream.position import Position, SavedState, StreamIdentity, TopicState, after
from headrace.stream.prefetch import StreamThreads
from headrace.stream.progress import WorkerLink
from headrace.stream.remote import Checkpoints, Hold
from headrace.stream.topics import TopicReader

_Chosen = tuple[Sequence[feed.Snapshot], str]
"""A snapshot of each topic, and the name of the follow log."""


class StreamSnapshots:
    """The holds on a stream's snapshots, one for each topic, and the threads of its process."""

    def __init__(
        self, cursor: Cursor, identity: StreamIdentity, name: str | None, workers: WorkerLink
    ) -> None:
        self.name = name
        self.is_agreed = name is not None
        """Whether every rank is known to have the same snapshots."""
        self.failure: Error | None = None
        """Why a snapshot that was opened cannot be read. This is raised on first use, unless a
        state is loaded, since a state's snapshot may lack the bad record or the deleted rows."""
        self.holds: list[Hold] = []
        self.threads = StreamThreads()
        self._cursor, self._identity, self._workers = cursor, identity, workers
        self._pid: int | None = os.getpid()
        self._set_order(cursor.order)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pid": None, "holds": []}

    def enter_process(self) -> bool:
        """Return whether this is a new fork or unpickled copy, which has no threads or holds."""
        if is_new := self._pid != os.getpid():
            self._pid, self.holds, self.threads = os.getpid(), [], StreamThreads()
        return is_new

    def hold(self, position: Position | None) -> None:
        """Make this process's holds, unless it has them. With no position they are left empty."""
        if self.holds:
            return
        follow = self._cursor.follow
        # When following with workers, the main process never advances. It releases its hold once
        # the workers have theirs, or it would block retention for ever.
        handed_over = self._workers.have_started if follow and not ranks.find_worker() else None
        self.holds = [
            topic.new_hold(
                self.name,
                self.threads.new_thread_group(),
                follows=follow,
                is_handed_over=handed_over,
            )
            for topic in self._cursor.topics
        ]
        if position:
            self._take(position.snapshots)

    def _take(self, snapshots: Sequence[feed.Snapshot | None]) -> list[feed.OpenResponse]:
        return [hold.take(each) for hold, each in zip(self.holds, snapshots, strict=True)]

    def release(self) -> None:
        """End the holds, and wait for all of the stream's threads."""
        for hold in self.holds:
            hold.release()
        self.threads.join()
        for topic in self._cursor.topics:
            topic.blocks.drop_kept(idle_s=0)

    def open(self, shape: Shape, *, asks_ranks: bool) -> Position:
        """Hold the snapshots, load their manifests, and return the initial position."""
        self.hold(None)
        cursor, chain = self._cursor, self.name or uuid4().hex
        wanted: Sequence[feed.Snapshot | None] = [None] * len(self.holds)
        if asks_ranks:
            self.require_one_seed(shape.world_size)
        if asks_ranks and not self.is_agreed:
            wanted, chain = self._agree(lambda: ([e.snapshot for e in self._take(wanted)], chain))
        opened = self._take(wanted)
        for topic, each in zip(cursor.topics, opened, strict=True):
            self._load(topic, each)
        cursor.opened_ms = opened[0].now_ms
        first, *others = (each.snapshot for each in opened)
        if cursor.follow:
            return Position(first, shape, chain=chain, full_batches=True)
        return Position(first, shape, others=tuple(others))

    def _load(self, topic: TopicReader, opened: feed.OpenResponse) -> None:
        topic.blocks.choose_transport()
        try:
            source = topic.source(opened.snapshot)
        except SnapshotUnavailable:
            if not opened.has_moved:
                raise
            self.failure = SnapshotUnavailable(
                f"the job that follows under snapshot {self.name!r} has moved on, and retention "
                "has deleted its first rows; load the job's state, or use another name"
            )
        except DataError as error:
            if not self._identity.decode:
                raise
            self.failure = DataError(str(error))
        else:
            if not self._cursor.follow:
                source.require_some(topic.name)

    def require_one_seed(self, world_size: int) -> None:
        """Raise `InvalidArgument` if torch.distributed shows that another rank has another seed."""
        identity, (rank, seed) = self._identity, (self._cursor.rank, str(self._cursor.order.seed))
        if not ((identity.shuffle or identity.sample) and ranks.process_group_module()):
            return
        if ranks.find_worker() or (rank, world_size) != ranks.find_rank(None, None):
            return
        subject = repr((self.name, replace(identity, seed=0, sample=""), bool(identity.sample)))
        # Ranks that share a name need not open their streams together.
        if (theirs := ranks.first_offered(subject, seed, each_time=self.name is None)) != seed:
            raise InvalidArgument(
                f"rank {rank} has seed {seed} and another has {theirs}, so they would repeat some "
                "rows and miss others; give all one seed, and each still gets rows of its own"
            )

    def _agree(self, choose: Callable[[], _Chosen]) -> _Chosen:
        """Return what rank 0 chooses, on every rank."""
        self.is_agreed = True
        return ranks.from_first_rank(repr(self._identity), choose)

    def adopt_first_ranks(self, ours: Position) -> Position:
        """Move to rank 0's snapshots, once there is a process group to ask."""
        snapshots, chain = self._agree(lambda: (ours.snapshots, ours.chain))
        for topic, hold, was, now in zip(
            self._cursor.topics, self.holds, ours.snapshots, snapshots, strict=True
        ):
            if now != was:
                hold.take(now)
                topic.start_over(now, None)
        return replace(ours, snapshot=snapshots[0], others=tuple(snapshots[1:]), chain=chain)

    def save(self, position: Position, *, has_last_step: bool) -> SavedState:
        cursor, identity, topics = self._cursor, self._identity, []
        self._note_checkpoint(position)
        # A snapshot of tables yields the same layout when it is reopened. One that was inferred,
        # or taken from a following stream's first snapshot, must be saved in the state.
        travels = identity.decode or cursor.follow
        for topic, snapshot in zip(cursor.topics, position.snapshots, strict=True):
            digest, layout, _ = topic.facts(snapshot)
            topics.append(TopicState(layout if travels else None, digest))
        if identity.shuffle:
            identity = replace(identity, shuffle_memory=cursor.order.memory_bytes)
        return SavedState(identity, position, topics, has_last_step, cursor.order.by_whole_blocks)

    def load(self, saved: SavedState, ours: Position) -> Position:
        """Hold and load what a state goes on with, and return the position there."""
        cursor, order = self._cursor, self._cursor.order
        layouts = [topic.manifests.layout for topic in cursor.topics]
        try:
            if cursor.follow and not saved.identity.follow:
                position = self._go_on_after(saved, ours)
            else:
                position = self._resume(saved, ours)
        except SnapshotUnavailable:
            # Go back to the previous snapshots. When following, their rows may be gone too.
            self._set_order(order)
            with suppress(SnapshotUnavailable, DataError):
                self._take(ours.snapshots)
                for topic, snapshot, layout in zip(
                    cursor.topics, ours.snapshots, layouts, strict=True
                ):
                    topic.start_over(snapshot, layout)
            raise
        self.failure = self.holds[0].checkpoints = None
        cursor.forget_links()
        self._note_checkpoint(position)
        return position

    def _set_order(self, order: Order) -> None:
        self._cursor.order = order
        for topic in self._cursor.topics:
            topic.manifests.max_run_bytes = order.max_run_bytes

    def _resume(self, saved: SavedState, ours: Position) -> Position:
        """Hold and load the snapshots of a state of a stream like this one. Return its position."""
        saved.require_same(self._identity)
        position, cursor, worker = saved.position, self._cursor, ranks.find_worker()
        if self.name and not cursor.follow and position.snapshots != ours.snapshots:
            raise InvalidArgument(
                f"this state is not of snapshot {self.name!r}; open the stream as it was then"
            )
        if not (self.name or cursor.follow):
            saved.require_times(cursor.topics[0].manifests.choice.times)
        if worker and worker[1] > 1 and position.shape != ours.shape:
            raise InvalidArgument(
                "a DataLoader worker's state needs the same world_size, batch_size and drop_last; "
                "to change them, checkpoint a stream that has no workers"
            )
        self._take(position.snapshots)
        max_run_bytes = cursor.order.max_run_bytes
        memory_bytes = saved.identity.shuffle_memory or cursor.order.memory_bytes
        self._set_order(
            cursor.order._replace(memory_bytes=memory_bytes, by_whole_blocks=saved.by_whole_blocks)
        )
        for topic, was, now, (layout, digest) in zip(
            cursor.topics, ours.snapshots, position.snapshots, saved.topics, strict=True
        ):
            if now != was or layout or cursor.order.max_run_bytes != max_run_bytes:
                topic.start_over(now, layout)
            if topic.facts(now).digest != digest:
                other = ", or they decode differently since an upgrade" * bool(
                    saved.identity.decode
                )
                raise SnapshotUnavailable(
                    f"compaction has changed this state's rows{other}; to hold compaction off, use "
                    "a named snapshot"
                )
        self.is_agreed = True
        return position.reshaped(ours.shape)

    def _go_on_after(self, saved: SavedState, ours: Position) -> Position:
        """Hold and load what follows a finished stream's snapshot. Return the position there."""
        saved.require_same(self._identity, ["topic"])
        if saved.identity.epoch_rows:
            raise InvalidArgument(
                "this state is from a stream with epoch_rows, whose epoch may leave rows unread; "
                "finish an epoch without it, and follow from that stream's state"
            )
        if not saved.is_finished:
            raise InvalidArgument(
                "this state is from the middle of an epoch, and a following stream goes on only "
                "after a whole one; finish the epoch with a stream that does not follow"
            )
        [topic], snapshot = self._cursor.topics, after(saved.position.snapshot)
        self._take([snapshot])
        theirs = saved.topics[0].layout if saved.identity.decode == self._identity.decode else None
        topic.start_over(snapshot, topic.manifests.layout_after(theirs), widens=True)
        worker, _ = ranks.find_worker() or (0, 1)
        return Position(snapshot, ours.shape, steps=worker, chain=ours.chain, full_batches=True)

    def join_job(self, position: Position) -> Checkpoints | None:
        """For a stream that follows under a name, make the hold cover the rows that a resume needs.

        Each rank and worker reports these in its own slot, and the broker advances the name no
        further than the slowest. Returns None for any other stream.
        """
        hold = self.holds[0]
        if hold.checkpoints is None and self.name and self._cursor.follow:
            worker, workers = ranks.find_worker() or (0, 1)
            slot, slots = self._cursor.rank * workers + worker, position.shape.world_size * workers
            hold.checkpoints = Checkpoints(slot, slots, position.snapshot)
        return hold.checkpoints

    def _note_checkpoint(self, position: Position) -> None:
        if checkpoints := self.join_job(position):
            checkpoints.note(position.snapshot)
