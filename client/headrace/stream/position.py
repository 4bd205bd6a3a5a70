"""A stream's position, and the JSON state that `state_dict` saves and `load_state_dict` reads.

The field names here are a stored format, since they appear in users' checkpoints. `plan.py`
explains stages and shapes, and `cursor.py` explains the follow log and its increments.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from headrace.connection import feed
from headrace.connection.times import LATEST, TimeBounds, TimeRequest
from headrace.errors import InvalidArgument
from headrace.stream.carry import Carry
from headrace.stream.choice import RowChoice
from headrace.stream.plan import Order, Shape
from headrace.stream.source import Layout
from headrace.tables.schemas import read_schema

VERSION = 3
"""The newest state format, for a snapshot with time bounds. Other following streams write version
2, and the rest version 1."""


class Position(msgspec.Struct, frozen=True):
    """How far a job has read. After a given step, the position is the same on every rank."""

    snapshot: feed.Snapshot
    shape: Shape
    epoch: int = 0
    steps: int = 0
    """The steps taken in the current stage."""
    stages: tuple[tuple[Shape, int], ...] = ()
    """The shape of each earlier stage of this epoch or increment, and the steps taken in it."""
    chain: str = ""
    """The name of the job's follow log. This field and those below are used only when following."""
    link: int = 0
    """The number of the last increment that `snapshot` includes."""
    idle_link: int = 0
    """The number of the last empty increment that ended a loop."""
    carried: tuple[Carry, ...] = ()
    """The rows of `snapshot` that an earlier increment covered, and which of them are
    undelivered."""
    full_batches: bool = False
    """Whether rows that cannot fill a step are carried over to the next increment."""

    def reshaped(self, shape: Shape) -> "Position":
        """Return this position under another shape, which starts a new stage if steps were
        taken."""
        if shape == self.shape:
            return self
        # If the shape changed and changed back with no step taken, reopen the previous stage.
        if not self.steps and self.stages and self.stages[-1][0] == shape:
            steps = self.stages[-1][1]
            return msgspec.structs.replace(self, shape=shape, steps=steps, stages=self.stages[:-1])
        stages = (*self.stages, (self.shape, self.steps)) if self.steps else self.stages
        return msgspec.structs.replace(self, shape=shape, steps=0, stages=stages)


class StreamIdentity(msgspec.Struct, frozen=True):
    """The settings that must match for a saved position to refer to the same rows."""

    topic: str
    filters: str
    """A digest of the filters."""
    decode: str | None
    on_error: str
    columns: str
    """A digest of the columns, which count only with `on_error="skip"`: they decide what is bad."""
    follow: bool
    shuffle: bool
    seed: int
    shuffle_memory: int

    @classmethod
    def of(
        cls,
        topic: str,
        choice: RowChoice,
        order: Order,
        *,
        follow: bool,
    ) -> "StreamIdentity":
        on_error = "skip" if choice.skip_bad else "raise"
        columns = sorted(choice.columns or ()) if choice.skip_bad else ()
        digests = _digest(choice.filters), _digest(columns)
        mixing = order if order.shuffle else Order(False, 0, 0)
        return cls(topic, digests[0], choice.decode_name, on_error, digests[1], follow, *mixing)


def _digest(value: object) -> str:
    return sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]


class _State(msgspec.Struct, omit_defaults=True):
    version: int
    identity: StreamIdentity
    position: Position
    schema: bytes
    """A compressed Arrow schema message, or nothing."""
    digest: int
    """`Source.digest` of the snapshot, which reveals whether compaction has changed it."""
    versions: tuple[feed.WriterId, ...] = ()
    """`Layout.versions`."""
    has_last_step: bool = False


class SavedState(NamedTuple):
    """The contents of a state."""

    identity: StreamIdentity
    position: Position
    layout: Layout | None
    digest: int
    has_last_step: bool = False
    """Whether the epoch's last batch has been delivered."""

    @property
    def is_finished(self) -> bool:
        """Whether the state is at the end of an epoch, or at the start of any but the first."""
        position = self.position
        return self.has_last_step or (
            position.epoch > 0 and not (position.steps or position.stages)
        )

    def encode(self) -> dict[str, Any]:
        identity, position, layout, digest, has_last_step = self
        version = VERSION if position.snapshot.times else 2 if identity.follow else 1
        schema = zlib.compress(layout.schema.serialize()) if layout else b""
        versions = layout.versions if layout else ()
        state = _State(version, identity, position, schema, digest, versions, has_last_step)
        encoded: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
        return encoded

    @classmethod
    def decode(cls, state: Any) -> "SavedState":
        """Raises `InvalidArgument` if the state is malformed or too new."""
        try:
            if state["version"] > VERSION:
                raise InvalidArgument(
                    "this state is from a newer Headrace; upgrade to resume from it"
                )
            saved = msgspec.convert(state, _State)
            schema = saved.schema and zlib.decompress(saved.schema)
        except (msgspec.ValidationError, zlib.error, LookupError, TypeError) as error:
            raise InvalidArgument(
                f"this is not a stream's state ({error}); pass what state_dict returned"
            ) from error
        layout = Layout(read_schema(schema), saved.versions) if schema else None
        return cls(saved.identity, saved.position, layout, saved.digest, saved.has_last_step)

    def require_same(self, identity: StreamIdentity, names: Sequence[str] = ()) -> None:
        """Raise `InvalidArgument` if the state's stream differed in these settings, or in any."""
        for name in names or StreamIdentity.__struct_fields__:
            theirs, ours = getattr(self.identity, name), getattr(identity, name)
            if theirs != ours:
                hashed = name in ("filters", "columns")
                difference = f"other {name}" if hashed else f"{name} {theirs!r}, not {ours!r}"
                raise InvalidArgument(
                    f"this state is from a stream with {difference}; open the stream as it was then"
                )

    def require_times(self, asked: TimeRequest | None) -> None:
        """Raise `InvalidArgument` unless a `since` and `until` gave the state's snapshot."""
        theirs = self.position.snapshot.times or TimeBounds()
        with suppress(InvalidArgument):
            if (asked or TimeRequest()).fixed(theirs.now_ms) == theirs:
                return
        raise InvalidArgument(
            f"this state is of the rows {str(theirs) or 'of all times'}; give since and until as "
            'they were then, and write a moving time as a duration, such as "7d"'
        )


def after(snapshot: feed.Snapshot) -> feed.Snapshot:
    """Return the snapshot that a following stream starts with, to go on after a finished one.

    It is empty, unless `until` left out rows within the finished one's offsets.
    """
    if snapshot.times and snapshot.times.until_ms != LATEST:
        later = TimeBounds(snapshot.times.until_ms, since_ends=snapshot.ends)
        return msgspec.structs.replace(snapshot, times=later)
    return msgspec.structs.replace(snapshot, starts=snapshot.ends, seals=(), times=None)
