"""`Stream`: a topic as a dataset."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self
from uuid import uuid4

import pyarrow as pa
from msgspec.structs import replace

from headrace import ranks
from headrace.credentials import Credentials
from headrace.errors import Error, InvalidArgument, SnapshotUnavailable
from headrace.formats import feed
from headrace.names import check_snapshot_name, check_topic_name
from headrace.profiling import probes, session
from headrace.profiling.records import Stage
from headrace.stream.checkpoints import Checkpoints
from headrace.stream.cursor import Cursor, Signal
from headrace.stream.device import Mover
from headrace.stream.formats import make_format
from headrace.stream.odometer import Odometer
from headrace.stream.plan import Order, Shape
from headrace.stream.position import Identity, Position, from_state, to_state
from headrace.stream.prefetch import Crew
from headrace.stream.reader import Reader
from headrace.stream.remote import Hold, Remote
from headrace.stream.source import Surveyor
from headrace.stream.workers import WorkerLink
from headrace.target import Target
from headrace.units import parse_size, seconds


class Stream:
    """A fixed range of a topic's rows, in batches, shared among the ranks of a job.

    In each epoch every row goes to exactly one rank, and every rank takes `len(stream)` steps. The
    order depends on the snapshot, the seed, the epoch and these settings alone. Each loop over the
    stream starts the current epoch afresh, except the first after `load_state_dict`, and except
    when following.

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
        decode: Literal["json", "msgpack"] | None = None,
        follow: bool = False,
        drop_last: bool = False,
        shuffle_memory: int | str = "64MiB",
        schema: pa.Schema | None = None,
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
        idle_s = None if idle_timeout is None else seconds("idle_timeout", idle_timeout)
        rank, world_size = ranks.find_rank(rank, world_size)
        shape = Shape(world_size, _whole("batch_size", batch_size, 1), bool(drop_last))
        window_bytes = _whole("shuffle_memory", parse_size(str(shuffle_memory)), 1)
        order = Order(bool(shuffle), _whole("seed", seed, -(2**63)), window_bytes)
        make_format(format, pa.schema([]), None)
        threads = min(os.cpu_count() or 1, 8) if transform_threads is None else transform_threads
        self._transform, self._threads = transform, _whole("transform_threads", threads, 1)
        self._device = device
        if device is not None:
            Mover(device)
        session.on_new_stream()

        remote = Remote(
            Target(address, credentials),
            topic,
            reconnect_s=seconds("reconnect_timeout", reconnect_timeout),
        )
        surveyor = Surveyor(
            remote,
            columns=columns,
            filters=filters,
            decode=decode,
            schema=schema,
            on_error=on_error,
        )
        reader = Reader(remote, transport)
        self._cursor = Cursor(
            remote, reader, surveyor, order, rank, format, fill_null, follow, idle_s
        )
        self._identity = Identity.of(topic, surveyor.asked, order, columns, follow=follow)
        self._name = snapshot
        self._workers = WorkerLink()
        self._needs_state = False
        """Whether the job that follows under this name has moved on, and its start is gone."""
        self._hold: Hold | None = self._new_hold()
        self._position = self._open(self._hold, shape)
        self._resuming = False
        self._crew: Crew | None = None
        self._odometer: Odometer | None = None
        self._rank = rank
        self._closed = False
        self._pid = os.getpid()
        self._inherited = False
        """Whether this is a worker that still has the position that it was started with."""
        make_format(format, self.schema, fill_null)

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
        # Workers go on from the main process's position, which would otherwise be held for good.
        hands_over = cursor.follow and ranks.find_worker() is None
        return Hold(
            cursor.remote,
            self._name,
            cursor.reader.drop_kept,
            follows=cursor.follow,
            is_handed_over=self._workers.have_started if hands_over else None,
        )

    def _open(self, hold: Hold, shape: Shape) -> Position:
        agreed: feed.Snapshot | None = None
        chain = self._name or uuid4().hex
        if shape.world_size > 1 and self._name is None:
            agreed, chain = ranks.from_first_rank(lambda: (hold.take(None).snapshot, chain))
        opened = hold.take(agreed)
        self._cursor.opened_ms = opened.now_ms
        self._cursor.reader.choose_transport()
        try:
            self._cursor.source(opened.snapshot)
        except SnapshotUnavailable:
            if not opened.has_moved:
                raise
            self._needs_state = True
        return Position(opened.snapshot, shape, chain=chain if self._cursor.follow else "")

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the chosen columns. It is empty until the topic has a record."""
        return self._cursor.reader.schema

    @property
    def transport(self) -> str:
        """The transport in use: `local`, or `network` if any partition's leader was not local."""
        return self._cursor.reader.transport

    @property
    def skipped(self) -> int:
        """How many of the snapshot's records `on_error="skip"` leaves out, over all ranks."""
        self._require_start()
        return self._cursor.facts(self._position.snapshot).bad_records

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next loop. Setting a restored epoch keeps its position."""
        if _whole("epoch", epoch, 0) != self.epoch and self._cursor.follow:
            raise InvalidArgument(
                "a stream that follows its topic has no epochs; leave out set_epoch"
            )
        if epoch != self.epoch or not (self._resuming or self._cursor.follow):
            self._position = replace(self._position, epoch=int(epoch), steps=0, stages=())
            self._resuming = False
        if ranks.find_worker() is None:
            self._workers.announce(self.epoch, loaded=False)

    def state_dict(self) -> dict[str, Any]:
        """Return, as plain JSON values, the place after the last batch that was delivered.

        It is the same on every rank. With DataLoader workers, ask a `StatefulDataLoader` instead.
        """
        self._require_start()
        if checkpoints := self._join_job(self._settle_in()):
            checkpoints.note(self._position.snapshot)
        query = self._cursor.surveyor.query
        # A table snapshot gives its own schema again. An inferred or an earlier one must travel.
        travels = query and (query.decode or self._cursor.follow)
        schema = query.schema if query and travels else b""
        digest = self._cursor.facts(self._position.snapshot).digest
        return to_state(self._identity, self._position, schema, digest)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a state, over the same rows as then.

        The world size and the batch size may differ. Raises `InvalidArgument` if the state is of
        another topic, filter or shuffle, and `SnapshotUnavailable` if its rows are gone.
        """
        hold = self._settle_in(will_move=self._cursor.follow)
        position, schema, digest = from_state(state, self._identity)
        ours, cursor, worker = self._position, self._cursor, ranks.find_worker()
        if self._name and not cursor.follow and position.snapshot != ours.snapshot:
            raise InvalidArgument(
                f"this state is not of snapshot {self._name!r}; open the stream as it was then"
            )
        if worker and worker[1] > 1 and position.shape != ours.shape:
            raise InvalidArgument(
                "a DataLoader worker's state needs the same world_size, batch_size and drop_last; "
                "to change them, checkpoint a stream that has no workers"
            )
        hold.take(position.snapshot)
        try:
            if position.snapshot != ours.snapshot or schema:
                cursor.start_over(position.snapshot, schema)
            if cursor.facts(position.snapshot).digest != digest:
                raise SnapshotUnavailable(
                    "compaction has changed this state's rows; to hold it off, use a named snapshot"
                )
        except SnapshotUnavailable:
            with suppress(SnapshotUnavailable):  # A follower's own rows may be gone too.
                hold.take(ours.snapshot)
                cursor.start_over(ours.snapshot, b"")
            raise
        self._position, self._resuming, self._inherited = position.reshaped(ours.shape), True, False
        if worker is None:
            self._workers.announce(self.epoch, loaded=True)
        self._needs_state, hold.checkpoints = False, None
        cursor.forget_links()
        if checkpoints := self._join_job(hold):
            checkpoints.note(position.snapshot)

    def _join_job(self, hold: Hold) -> Checkpoints | None:
        """Make a named follower's hold cover a resume, and count toward where its name moves."""
        if hold.checkpoints is None and self._name and self._cursor.follow:
            worker, workers = ranks.find_worker() or (0, 1)
            slot, slots = self._rank * workers + worker, self._position.shape.world_size * workers
            hold.checkpoints = Checkpoints(slot, slots, self._position.snapshot)
        return hold.checkpoints

    def _require_start(self) -> None:
        if self._needs_state:
            raise SnapshotUnavailable(
                f"the job that follows under snapshot {self._name!r} has moved on, and retention "
                "has deleted its first rows; load the job's state, or use another name"
            )

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        if self._cursor.follow:
            raise _Endless("a stream that follows its topic has no length")
        stage = self._cursor.stage(replace(self._position, stages=()))
        stage.require_possible()
        return stage.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        try:
            return self._begin_loop()
        except Error as error:
            return _failing(error)  # Raised here, it would kill a persistent worker unexplained.

    def _begin_loop(self) -> Iterator[Any]:
        self._require_start()
        hold = self._settle_in()
        worker, workers = ranks.find_worker() or (0, 1)
        if self._cursor.follow:  # The last loop may have read, and moved the hold, further ahead.
            self._join_job(hold)
            hold.take(self._position.snapshot)
        if (epoch := self._workers.new_epoch()) not in (None, self.epoch):
            self._position, self._resuming = replace(self._position, epoch=epoch), False
        claims = self._inherited or (self._cursor.follow and ranks.find_worker())
        if claims and not self._workers.claim_start(worker, workers) and self._inherited:
            if self._cursor.follow:
                raise InvalidArgument(
                    "new workers would repeat what this stream has followed so far; "
                    "give the DataLoader persistent_workers=True"
                )
            self._resuming = False
        self._inherited = False
        if not (self._resuming or self._cursor.follow):
            self._position = replace(self._position, steps=worker, stages=())
        self._resuming = False
        if self._crew:
            self._crew.stop()
        self._crew = Crew()
        steps = self._cursor.walk(self._position, workers, hold, self._crew)
        if self._odometer is None:
            self._odometer = Odometer(self._cursor.remote, hold, self._rank, self._position)
        self._odometer.transport = self.transport
        batches = self._deliver(self._odometer.counting(steps), hold, self._crew, self._odometer)
        return probes.fetches(batches, transport=self.transport)

    def _deliver(
        self, steps: Iterator[tuple[Any, Position]], hold: Hold, crew: Crew, odometer: Odometer
    ) -> Iterator[Any]:
        mover = None if self._device is None else Mover(self._device)
        transform, checkpoints = self._transform, hold.checkpoints

        def prepare(step: tuple[Any, Position]) -> tuple[Any, Position]:
            batch, position = step
            if type(batch) is Signal:
                return step
            if transform:
                with probes.span(Stage.TRANSFORM):
                    batch = transform(batch)
            return mover.start(batch) if mover else batch, position

        odometer.asked_at = perf_counter()
        try:
            if transform or mover:
                steps = crew.map(prepare, steps, threads=self._threads if transform else 1)
            for batch, position in steps:
                crew.check()
                if batch is Signal.IDLE:
                    self._position = replace(self._position, idle_link=position.idle_link)
                    return
                self._position = position
                if checkpoints:
                    checkpoints.delivered = position.snapshot
                if batch is Signal.PASSED:
                    continue
                batch = mover.finish(batch) if mover else batch
                odometer.arrive(position)
                yield batch
                odometer.asked_at = perf_counter()
        except SnapshotUnavailable as error:
            raise self._cursor.remote.explain(error) from None
        finally:
            odometer.arrive(self._position)
            crew.stop()

    def _settle_in(self, *, will_move: bool = False) -> Hold:
        """Return this process's hold. A fork or a copy takes one of its own, on first use."""
        if self._closed:
            raise Error("this stream is closed; open a new one")
        if self._hold is None or self._pid != os.getpid():
            self._pid, self._crew, self._odometer = os.getpid(), None, None
            self._hold = self._new_hold()
            if not will_move:
                self._hold.take(self._position.snapshot)
            if worker := ranks.find_worker():  # Workers take the steps in turn.
                self._inherited = True
                self._position = replace(self._position, steps=self._position.steps + worker[0])
        return self._hold

    def close(self) -> None:
        """Stop reading and let go of the snapshot. Batches that were delivered stay valid."""
        self._closed = True
        if self._crew:
            self._crew.stop()
        self._cursor.reader.drop_kept(idle_s=0)
        if self._hold:
            self._hold.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_hold": None, "_crew": None, "_odometer": None}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A DataLoader asks whether this is an IterableDataset, and `isinstance` looks here first.
        # That is the moment to say so: inheriting would make every trainer import PyTorch.
        ranks.register_as_dataset(Stream)
        return type(self)


class _Endless(Error, TypeError):
    """A `TypeError`, as `list` and tqdm expect of something that has no length."""


def _failing(error: Error) -> Iterator[Any]:
    yield from ()
    raise error


def _whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        bound = f", {least} or more" if least >= 0 else ""
        raise InvalidArgument(f"{name} is {value!r}; give a whole number{bound}")
    return int(value)
