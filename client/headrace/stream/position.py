"""A stream's place, and the state that carries it to another run."""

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
"""Only a following stream's state needs it. Any other is written as version 1."""


class Position(msgspec.Struct, frozen=True):
    """The same on every rank."""

    snapshot: feed.Snapshot
    shape: Shape
    epoch: int = 0
    steps: int = 0
    """Taken in the current stage."""
    stages: tuple[tuple[Shape, int], ...] = ()
    """The earlier stages of this epoch or link, and the steps that were taken in each."""
    chain: str = ""
    link: int = 0
    """When following: the number of the last link that `snapshot` takes in."""
    idle_link: int = 0
    """And of the last empty link that ended a loop."""
    carried: tuple[Carry, ...] = ()
    """Which rows of `snapshot` an earlier link had too."""
    full_batches: bool = False
    """Whether this link's rows that cannot fill a step are carried over to the next."""

    def reshaped(self, shape: Shape) -> "Position":
        if shape == self.shape:
            return self
        if not self.steps and self.stages and self.stages[-1][0] == shape:  # Changed, and back.
            steps = self.stages[-1][1]
            return msgspec.structs.replace(self, shape=shape, steps=steps, stages=self.stages[:-1])
        stages = (*self.stages, (self.shape, self.steps)) if self.steps else self.stages
        return msgspec.structs.replace(self, shape=shape, steps=0, stages=stages)


class StreamIdentity(msgspec.Struct, frozen=True):
    """What a state's position means nothing without."""

    topic: str
    filters: str
    decode: str | None
    on_error: str
    columns: str
    """Only where they decide which records are skipped."""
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
    """Raises `InvalidArgument` unless the state is of a stream like this one."""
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
