"""A stream's position, and the JSON state that `state_dict` saves and `load_state_dict` reads.

The field names here are a stored format, since they appear in users' checkpoints. `plan.py`
explains stages and shapes, and `cursor.py` explains the follow log and its increments.
"""

import zlib
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec

from headrace.connection import feed
from headrace.errors import InvalidArgument
from headrace.stream.carry import Carry
from headrace.stream.plan import Order, Shape

VERSION = 2
"""The newest state format. Only following streams write it; the others write version 1."""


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
        query: feed.Query,
        order: Order,
        columns: Sequence[str] | None,
        *,
        follow: bool,
    ) -> "StreamIdentity":
        on_error = "skip" if query.skip_bad else "raise"
        digests = _digest(query.filters), _digest(sorted(columns or ()) if query.skip_bad else ())
        mixing = order if order.shuffle else Order(False, 0, 0)
        return cls(topic, digests[0], query.decode, on_error, digests[1], follow, *mixing)


def _digest(value: object) -> str:
    return sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]


class _State(msgspec.Struct):
    version: int
    identity: StreamIdentity
    position: Position
    schema: bytes
    """A compressed Arrow schema message, or nothing."""
    digest: int
    """`Source.digest` of the snapshot, which reveals whether compaction has changed it."""


def to_state(
    identity: StreamIdentity, position: Position, schema: bytes, digest: int
) -> dict[str, Any]:
    version = VERSION if identity.follow else 1
    state: dict[str, Any] = msgspec.json.decode(
        msgspec.json.encode(
            _State(version, identity, position, schema and zlib.compress(schema), digest)
        )
    )
    return state


def from_state(state: Any, identity: StreamIdentity) -> tuple[Position, bytes, int]:
    """Return a state's position, schema and digest.

    Raises `InvalidArgument` if the state is malformed, too new, or from a stream of another
    identity.
    """
    try:
        if state["version"] > VERSION:
            raise InvalidArgument("this state is from a newer Headrace; upgrade to resume from it")
        saved = msgspec.convert(state, _State)
        schema = saved.schema and zlib.decompress(saved.schema)
    except (msgspec.ValidationError, zlib.error, LookupError, TypeError) as error:
        raise InvalidArgument(
            f"this is not a stream's state ({error}); pass what state_dict returned"
        ) from error
    for name in StreamIdentity.__struct_fields__:
        theirs, ours = getattr(saved.identity, name), getattr(identity, name)
        if theirs != ours:
            hashed = name in ("filters", "columns")
            difference = f"other {name}" if hashed else f"{name} {theirs!r}, not {ours!r}"
            raise InvalidArgument(
                f"this state is from a stream with {difference}; open the stream as it was then"
            )
    return saved.position, schema, saved.digest
