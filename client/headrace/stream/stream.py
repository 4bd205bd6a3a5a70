"""`Stream`, the public class that reads a topic as a dataset.

This module validates arguments and connects the parts: a `Hold` protects the snapshot from
retention, `EpochProgress` decides where each loop starts, and a `Cursor` yields the batches.
`plan.py` explains their order.

Invariants:
- Only the newest loop is live. Starting a loop stops the previous one's threads.
- The position advances when a batch is delivered, never when it is prefetched, so a saved state is
  exact.
- Each process takes its own hold and starts its own threads, on first use.
- With several ranks, no loop starts until they are known to have the same snapshot.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self
from uuid import uuid4

import pyarrow as pa
from msgspec.structs import replace

from headrace import ranks
from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials
from headrace.connection.times import When
from headrace.errors import DataError, Error, InvalidArgument, SnapshotUnavailable
from headrace.names import check_snapshot_name, check_topic_name
from headrace.profiling import probes, session
from headrace.profiling.records import PipelineStage
from headrace.stream import adapters, callers
from headrace.stream.choice import Decode, RowChoice, Types
from headrace.stream.cursor import Cursor, Signal, StreamStep
from headrace.stream.device import DeviceMover, device_for_threads
from headrace.stream.formats import make_format
from headrace.stream.lag import backlog_at
from headrace.stream.manifests import ManifestLoader
from headrace.stream.plan import Order, Shape
from headrace.stream.position import Position, SavedState, StreamIdentity, after
from headrace.stream.prefetch import StreamThreads, ThreadGroup
from headrace.stream.progress import EpochProgress, WorkerLink
from headrace.stream.reader import BlockReader
from headrace.stream.remote import Checkpoints, FeedClient, Hold
from headrace.stream.reporting import ProgressReporter
from headrace.stream.rng import seeded
from headrace.units import parse_size, seconds


class Stream(adapters.Adaptable):
    """A fixed range of a topic's rows, in batches, shared among the ranks of a job.

    In each epoch every row goes to exactly one rank, and every rank takes `len(stream)` steps. The
    order depends on the snapshot, the seed, the epoch and these settings alone. Each loop over the
    stream starts the current epoch afresh, except the first after `load_state_dict`, and except
    when following. Until `set_epoch` is called, each finished loop moves on to the next epoch.

    NumPy and Arrow batches may be read-only views of the broker's memory, and stay valid while
    they are held. Torch batches are the trainer's own. `docs/streams.md` explains each argument.
    """

    def __init__(
        self,
        address: str,
        topic: str,
        *,
        batch_size: int,
        columns: Sequence[str] | None = None,
        filters: Sequence[Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        snapshot: str | None = None,
        format: Literal["numpy", "torch", "arrow"] = "numpy",
        fill_null: Any = None,
        transport: Literal["auto", "local", "network"] = "auto",
        decode: Decode = None,
        registry: str | None = None,
        metadata: Sequence[feed.Metadata] | None = None,
        since: When | None = None,
        until: When | None = None,
        follow: bool = False,
        drop_last: bool = False,
        shuffle_memory: int | str = "64MiB",
        schema: pa.Schema | None = None,
        types: Types | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        idle_timeout: float | str | None = None,
        reconnect_timeout: float | str = 60,
        transform: Callable[[Any], Any] | None = None,
        transform_threads: int | None = None,
        device: Any = None,
        credentials: Credentials | None = None,
    ) -> None:
        check_topic_name(topic)
        if snapshot is not None:
            check_snapshot_name(snapshot)
        if device is not None and format != "torch":
            raise InvalidArgument('device is for tensors; pass format="torch" with it')
        if idle_timeout is not None and not follow:
            raise InvalidArgument("idle_timeout is for use with follow=True")
        if until is not None and follow:
            raise InvalidArgument("a stream that follows its topic has no end; leave out until")
        choice = RowChoice.of(
            columns=columns,
            filters=filters,
            decode=decode,
            schema=schema,
            types=types,
            registry=registry,
            metadata=metadata,
            since=since,
            until=until,
            on_error=on_error,
        )
        idle_s = None if idle_timeout is None else seconds("idle_timeout", idle_timeout)
        self._awaits_group = ranks.may_join_later(rank, world_size)
        """Whether the rank and snapshot are provisional, until torch.distributed is initialised."""
        rank, world_size = ranks.find_rank(rank, world_size, may_be_unknown=self._awaits_group)
        shape = Shape(world_size, _whole("batch_size", batch_size, 1), bool(drop_last))
        window_bytes = _whole("shuffle_memory", parse_size(str(shuffle_memory)), 1)
        order = Order(bool(shuffle), _whole("seed", seed, -(2**63)), window_bytes)
        make_format(format, pa.schema([]), None)
        threads = min(os.cpu_count() or 1, 8) if transform_threads is None else transform_threads
        self._transform = transform
        self._transform_threads = _whole("transform_threads", threads, 1)
        self._device = device
        if device is not None:
            DeviceMover(device)
        session.on_new_stream()

        remote = FeedClient(
            Bootstrap(address, credentials),
            topic,
            reconnect_s=seconds("reconnect_timeout", reconnect_timeout),
        )
        reader = BlockReader(remote, transport)
        manifest_loader = ManifestLoader(remote, reader, choice)
        self._cursor = Cursor(
            remote, reader, manifest_loader, order, rank, format, fill_null, follow, idle_s
        )
        self._identity = StreamIdentity.of(topic, choice, order, follow=follow)
        self._name = snapshot
        self._workers = WorkerLink()
        self._threads = StreamThreads()
        self._failure: Error | None = None
        """Why the snapshot that was opened cannot be read. This is raised on first use, unless a
        state is loaded, since a state's snapshot may lack the bad record or the deleted rows."""
        self._is_agreed = snapshot is not None
        """Whether every rank is known to have the same snapshot."""
        self._hold: Hold | None = self._new_hold()
        count_steps = None if follow else self._cursor.count_steps
        self._progress = EpochProgress(self._open(self._hold, shape), self._workers, count_steps)
        self._thread_group: ThreadGroup | None = None
        self._reporter: ProgressReporter | None = None
        self._closed = False
        self._pid: int | None = os.getpid()
        make_format(format, manifest_loader.schema, fill_null)
        adapters.adapt_imported()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Open the snapshot that a flow has given a step as `{in.NAME}`. It needs `batch_size`."""
        try:
            given = json.loads(Path(path).read_bytes())
            address, topic, snapshot = given["address"], given["topic"], given["snapshot"]
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError):
            raise InvalidArgument(f'{path} is not a step\'s "topic:NAME" input') from None
        return cls(address, topic, snapshot=snapshot, **options)

    def _new_hold(self) -> Hold:
        cursor = self._cursor
        # When following with workers, the main process never advances. It releases its hold once
        # the workers have theirs, or it would block retention for ever.
        hands_over = cursor.follow and ranks.find_worker() is None
        return Hold(
            cursor.remote,
            self._name,
            cursor.reader.drop_kept,
            self._threads.new_thread_group(),
            follows=cursor.follow,
            is_handed_over=self._workers.have_started if hands_over else None,
            times=cursor.manifest_loader.choice.times,
        )

    def _open(self, hold: Hold, shape: Shape) -> Position:
        """Hold the snapshot, load its manifest, and return the initial position."""
        agreed: feed.Snapshot | None = None
        chain = self._name or uuid4().hex
        if shape.world_size > 1 and not (self._is_agreed or self._awaits_group):
            agreed, chain = self._agree(lambda: (hold.take(None).snapshot, chain))
        opened = hold.take(agreed)
        self._cursor.opened_ms = opened.now_ms
        self._cursor.reader.choose_transport()
        try:
            source = self._cursor.source(opened.snapshot)
        except SnapshotUnavailable:
            if not opened.has_moved:
                raise
            self._failure = SnapshotUnavailable(
                f"the job that follows under snapshot {self._name!r} has moved on, and retention "
                "has deleted its first rows; load the job's state, or use another name"
            )
        except DataError as error:
            if not self._identity.decode:
                raise
            self._failure = DataError(str(error))
        else:
            if not self._cursor.follow:
                source.require_some(self._identity.topic)
        if not self._cursor.follow:
            return Position(opened.snapshot, shape)
        return Position(opened.snapshot, shape, chain=chain, full_batches=True)

    def _agree(self, choose: Callable[[], tuple[feed.Snapshot, str]]) -> tuple[feed.Snapshot, str]:
        """Return the snapshot and the follow log's name that rank 0 chooses, on every rank."""
        self._is_agreed = True
        return ranks.from_first_rank(repr(self._identity), choose)

    def _join_group(self) -> None:
        """Adopt this process's rank and rank 0's snapshot, once torch.distributed is initialised.

        Lightning and Trainer initialise it only after the user has made the dataset.
        """
        if not (self._awaits_group and ranks.process_group_module()):
            return
        rank, world_size = ranks.find_rank(None, None)
        cursor, ours = self._cursor, self._progress.position
        needs_agreement = world_size > 1 and not self._is_agreed
        if ranks.find_worker():
            if needs_agreement or (rank, world_size) != (cursor.rank, ours.shape.world_size):
                raise InvalidArgument(
                    "this stream was opened before torch.distributed was initialised, and workers "
                    "cannot ask that for their rank; open the stream afterwards"
                )
            return
        self._awaits_group, cursor.rank = False, rank
        hold = self._ensure_hold()
        if needs_agreement:
            snapshot, chain = self._agree(lambda: (ours.snapshot, ours.chain))
            if snapshot != ours.snapshot:
                hold.take(snapshot)
                cursor.start_over(snapshot, None)
            self._progress.position = replace(ours, snapshot=snapshot, chain=chain)
        self._progress.reshape(world_size=world_size)

    def _take_rank(self) -> None:
        self._enter_process()
        self._join_group()

    def _control(self) -> adapters.StreamControl:
        return adapters.StreamControl(
            self._progress, self._cursor, self._identity, self._name is not None, self._take_rank
        )

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the chosen columns. It is empty until the topic has a record."""
        if isinstance(self._failure, DataError):
            raise self._failure
        return self._cursor.manifest_loader.schema

    @property
    def transport(self) -> str:
        """The transport in use: `local`, or `network` if any partition's leader was not local."""
        return self._cursor.reader.transport

    @property
    def skipped(self) -> int:
        """How many records `on_error="skip"` leaves out, over all ranks.

        A following stream counts from where it was opened or resumed.
        """
        return sum(self.skipped_by_cause.values())

    @property
    def skipped_by_cause(self) -> dict[str, int]:
        """The records in `skipped`, counted by why they were left out."""
        self._require_start()
        return dict(self._cursor.facts(self._progress.position.snapshot).skipped)

    @property
    def lag(self) -> feed.Lag:
        """How far a following stream is behind, as `rows` and `seconds`. This asks the broker."""
        if not self._cursor.follow:
            raise InvalidArgument("lag is for use with follow=True")
        position = self._own_position()
        reported, plan = self._reporter.place if self._reporter else (None, None)
        if reported != position:
            plan = self._cursor.plan(position)
        backlog = backlog_at(position, plan)
        return self._cursor.remote.lag(feed.LagRequest(position.snapshot.topic_id, backlog))

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of loops from now on. Setting a restored epoch keeps its position."""
        self._take_rank()
        self._progress.set_epoch(_whole("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as plain JSON values.

        The state is the same on every rank. Raises `InvalidArgument` if DataLoader workers have
        been delivering the batches, because only a `StatefulDataLoader` can collect their
        positions.
        """
        position = self._own_position()
        if checkpoints := self._join_job(self._ensure_hold()):
            checkpoints.note(position.snapshot)
        digest, layout, _ = self._cursor.facts(position.snapshot)
        # A snapshot of tables yields the same layout when it is reopened. One that was inferred,
        # or taken from a following stream's first snapshot, must be saved in the state.
        travels = self._identity.decode or self._cursor.follow
        saved = SavedState(self._identity, position, layout if travels else None, digest)
        return saved._replace(has_last_step=self._progress.has_last_step).encode()

    def _own_position(self) -> Position:
        """Return the position after the last delivered batch, if this process knows it."""
        self._require_start()
        self._join_group()
        self._ensure_hold()
        if self._progress.is_behind_workers:
            raise InvalidArgument(
                "this process cannot see how far the DataLoader's workers have come; use "
                "torchdata's StatefulDataLoader and save its state, or use num_workers=0"
            )
        return self._progress.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop resume from a state, over the snapshot that the state was taken from.

        The world size and the batch size may differ. A following stream also takes the state of a
        stream that has finished an epoch, and goes on after that stream's snapshot. Raises
        `InvalidArgument` if the state is of another topic, filter, time range or shuffle, and
        `SnapshotUnavailable` if its rows are gone.
        """
        self._join_group()
        hold, saved = self._ensure_hold(will_move=self._cursor.follow), SavedState.decode(state)
        ours, cursor = self._progress.position, self._cursor
        our_layout = cursor.manifest_loader.layout
        try:
            if cursor.follow and not saved.identity.follow:
                position = self._go_on_after(saved, hold)
            else:
                position = self._resume(saved, hold)
        except SnapshotUnavailable:
            # Go back to the previous snapshot. When following, its rows may be gone too.
            with suppress(SnapshotUnavailable, DataError):
                hold.take(ours.snapshot)
                cursor.start_over(ours.snapshot, our_layout)
            raise
        self._progress.load(position, is_deferred=callers.is_stateful_data_loader())
        self._failure = hold.checkpoints = None
        cursor.forget_links()
        if checkpoints := self._join_job(hold):
            checkpoints.note(position.snapshot)

    def _resume(self, saved: SavedState, hold: Hold) -> Position:
        """Hold and load the snapshot of a state of a stream like this one. Return its position."""
        saved.require_same(self._identity)
        position, ours = saved.position, self._progress.position
        cursor, worker = self._cursor, ranks.find_worker()
        if self._name and not cursor.follow and position.snapshot != ours.snapshot:
            raise InvalidArgument(
                f"this state is not of snapshot {self._name!r}; open the stream as it was then"
            )
        if not (self._name or cursor.follow):
            saved.require_times(cursor.manifest_loader.choice.times)
        if worker and worker[1] > 1 and position.shape != ours.shape:
            raise InvalidArgument(
                "a DataLoader worker's state needs the same world_size, batch_size and drop_last; "
                "to change them, checkpoint a stream that has no workers"
            )
        hold.take(position.snapshot)
        if position.snapshot != ours.snapshot or saved.layout:
            cursor.start_over(position.snapshot, saved.layout)
        if cursor.facts(position.snapshot).digest != saved.digest:
            other = ", or they decode differently since an upgrade" if saved.identity.decode else ""
            raise SnapshotUnavailable(
                f"compaction has changed this state's rows{other}; to hold compaction off, use a "
                "named snapshot"
            )
        self._is_agreed = True
        return position.reshaped(ours.shape)

    def _go_on_after(self, saved: SavedState, hold: Hold) -> Position:
        """Hold and load what follows a finished stream's snapshot. Return the position there."""
        saved.require_same(self._identity, ["topic"])
        if not saved.is_finished:
            raise InvalidArgument(
                "this state is from the middle of an epoch, and a following stream goes on only "
                "after a whole one; finish the epoch with a stream that does not follow"
            )
        snapshot, ours = after(saved.position.snapshot), self._progress.position
        hold.take(snapshot)
        theirs = saved.layout if saved.identity.decode == self._identity.decode else None
        layout = self._cursor.manifest_loader.layout_after(theirs)
        self._cursor.start_over(snapshot, layout, widens=True)
        worker, _ = ranks.find_worker() or (0, 1)
        return Position(snapshot, ours.shape, steps=worker, chain=ours.chain, full_batches=True)

    def _join_job(self, hold: Hold) -> Checkpoints | None:
        """For a stream that follows under a name, make the hold cover the rows that a resume needs.

        Each rank and worker reports these in its own slot, and the broker advances the name no
        further than the slowest. Returns None for any other stream.
        """
        if hold.checkpoints is None and self._name and self._cursor.follow:
            worker, workers = ranks.find_worker() or (0, 1)
            rank, position = self._cursor.rank, self._progress.position
            slot, slots = rank * workers + worker, position.shape.world_size * workers
            hold.checkpoints = Checkpoints(slot, slots, position.snapshot)
        return hold.checkpoints

    def _require_start(self) -> None:
        if self._failure:
            raise self._failure

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        if self._cursor.follow:
            raise _Endless("a stream that follows its topic has no length")
        self._require_start()
        self._join_group()
        self._progress.ends_at_last_batch |= callers.is_lightning()
        self._cursor.require_unexpired(self._progress.position.snapshot)
        stage = self._cursor.stage(replace(self._progress.position, stages=()))
        stage.require_possible()
        return stage.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        try:
            return self._begin_loop()
        except Error as error:
            # Defer the error to `next`. Raised in `iter`, it would kill a persistent DataLoader
            # worker with no explanation.
            return _failing(error)

    def _begin_loop(self) -> Iterator[Any]:
        self._require_start()
        self._join_group()
        hold, progress = self._ensure_hold(), self._progress
        self._check_ranks()
        if progress.resumes and callers.is_accelerate_skipping():
            raise InvalidArgument(
                "the loaded state already skips the batches that were taken; leave out "
                "skip_first_batches, or call it on the Accelerator"
            )
        if self._cursor.follow:  # The last loop may have prefetched, and moved the hold too far.
            self._join_job(hold)
            hold.take(progress.position.snapshot)
        else:
            self._cursor.require_unexpired(progress.position.snapshot)
        progress.open_loop()
        if self._thread_group:
            self._thread_group.stop()
        self._thread_group = self._threads.new_thread_group()
        return probes.fetches(self._deliver(hold, self._thread_group), transport=self.transport)

    def _check_ranks(self) -> None:
        """Raise if the ranks might read different snapshots, or have their rows sharded twice."""
        if self._progress.position.shape.world_size == 1:
            return
        if not self._is_agreed:
            raise ranks.no_agreement()
        if self._awaits_group:
            self._cursor.rank, _ = ranks.find_rank(None, None)
        if callers.is_accelerate_sharing():
            raise InvalidArgument(
                "Accelerate would share out this rank's rows again, and lose the rest; import it "
                "first, and write accelerator.prepare(DataLoader(stream, batch_size=None)) or "
                "Trainer(train_dataset=stream), with any work on batches in the stream's transform"
            )

    def _deliver(self, hold: Hold, thread_group: ThreadGroup) -> Iterator[Any]:
        """Yield one loop's batches, and advance the position as each is delivered."""
        thread_group.check()
        self._awaits_group = False
        cursor, progress, checkpoints = self._cursor, self._progress, hold.checkpoints
        start, (worker, workers) = progress.start_loop(), ranks.find_worker() or (0, 1)
        if self._reporter is None:
            tells_lag = cursor.follow and cursor.rank == worker == 0
            self._reporter = ProgressReporter(
                cursor.remote, hold, cursor.rank, start, tells_lag=tells_lag
            )
        reporter, mover = (
            self._reporter,
            None if self._device is None else DeviceMover(self._device),
        )
        reporter.transport, reporter.asked_at = self.transport, perf_counter()
        try:
            reporter.place = start, cursor.plan(start) if cursor.follow else None
            steps = cursor.walk(
                start, workers, hold, thread_group, writable=callers.is_data_loader()
            )
            for batch, position, _, is_last, plan in self._prepared(
                reporter.counting(steps), mover, thread_group
            ):
                thread_group.check()
                progress.arrive(position, is_last=is_last)
                reporter.place = position, plan
                if checkpoints:
                    checkpoints.delivered = position.snapshot
                if type(batch) is not Signal:
                    batch = mover.finish(batch) if mover else batch
                    reporter.end_wait()
                    yield batch
                    reporter.asked_at = perf_counter()
            if not thread_group.stopped.is_set():  # If stopped, a newer loop may own the position.
                progress.end_loop()
        except SnapshotUnavailable as error:
            raise cursor.remote.explain(error) from None
        finally:
            reporter.end_wait()
            if not cursor.follow:
                reporter.place = progress.position, None
            thread_group.stop()

    def _prepared(
        self, steps: Iterator[StreamStep], mover: DeviceMover | None, thread_group: ThreadGroup
    ) -> Iterator[StreamStep]:
        """Run the transform, and start the copy to the device, ahead of the trainer."""
        if not ((transform := self._transform) or mover):
            return steps
        choose_device = device_for_threads(self._device)

        def prepare(step: StreamStep) -> StreamStep:
            if type(batch := step.batch) is Signal:
                return step
            choose_device()
            if transform:
                with probes.span(PipelineStage.TRANSFORM), seeded(step.seed):
                    batch = transform(batch)
            return step._replace(batch=mover.start(batch) if mover else batch)

        return thread_group.map(prepare, steps, threads=self._transform_threads if transform else 1)

    def _enter_process(self) -> None:
        """Reset per-process state in a fork or an unpickled copy.

        Such a copy has none of the original's threads, and needs a hold of its own.
        """
        if self._pid != os.getpid():
            self._pid, self._hold, self._thread_group, self._reporter = (
                os.getpid(),
                None,
                None,
                None,
            )
            self._threads = StreamThreads()
            self._progress.enter_process()

    def _ensure_hold(self, *, will_move: bool = False) -> Hold:
        """Return this process's hold, taking it on first use.

        With `will_move`, a new hold is left empty, because the caller is about to take another
        snapshot.
        """
        if self._closed:
            raise Error("this stream is closed; open a new one")
        self._enter_process()
        if self._hold is None:
            self._hold = self._new_hold()
            if not will_move:
                self._hold.take(self._progress.position.snapshot)
        return self._hold

    def close(self) -> None:
        """Stop reading, release the snapshot, and wait for the stream's threads to end.

        Batches that were delivered stay valid.
        """
        self._closed = True
        self._enter_process()
        if self._thread_group:
            self._thread_group.stop()
        if self._hold:
            self._hold.release()
        self._threads.join()
        self._cursor.reader.drop_kept(idle_s=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            self._join_group()  # A spawned worker has no process group to ask.
        return self.__dict__ | dict.fromkeys(["_pid", "_hold", "_thread_group", "_reporter"])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A DataLoader checks for an IterableDataset with `isinstance`, which reads this property.
        # Register as one at that point, since inheriting would make every trainer import PyTorch.
        ranks.register_as_dataset(Stream)
        adapters.adapt_imported()
        return type(self)


class _Endless(Error, TypeError):
    """Raised by `len` when following. `list` and tqdm expect a `TypeError` if there is no
    length."""


def _failing(error: Error) -> Iterator[Any]:
    yield from ()
    raise error


def _whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        bound = f", {least} or more" if least >= 0 else ""
        raise InvalidArgument(f"{name} is {value!r}; give a whole number{bound}")
    return int(value)
