"""A stream's place, and the state that carries it to another run."""

from hashlib import sha256
from typing import Any

import msgspec

from headrace.errors import InvalidArgument
from headrace.formats import feed
from headrace.stream.plan import Order, Shape

VERSION = 1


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

    def reshaped(self, shape: Shape) -> "Position":
        if shape == self.shape:
            return self
        stages = (*self.stages, (self.shape, self.steps)) if self.steps else self.stages
        return msgspec.structs.replace(self, shape=shape, steps=0, stages=stages)


class Identity(msgspec.Struct, frozen=True):
    """What a state's position means nothing without."""

    topic: str
    filters: str
    decode: str | None
    on_error: str
    follow: bool
    shuffle: bool
    seed: int
    shuffle_memory: int

    @classmethod
    def of(cls, topic: str, query: feed.Query, order: Order, *, follow: bool) -> "Identity":
        filters = sha256(msgspec.msgpack.encode(query.filters)).hexdigest()[:16]
        on_error = "skip" if query.skip_bad else "raise"
        mixing = order if order.shuffle else Order(False, 0, 0)
        return cls(topic, filters, query.decode, on_error, follow, *mixing)


class _State(msgspec.Struct):
    version: int
    identity: Identity
    position: Position


def to_state(identity: Identity, position: Position) -> dict[str, Any]:
    state: dict[str, Any] = msgspec.json.decode(
        msgspec.json.encode(_State(VERSION, identity, position))
    )
    return state


def from_state(state: Any, identity: Identity) -> Position:
    """Raises `InvalidArgument` unless the state is of a stream like this one."""
    try:
        if state["version"] > VERSION:
            raise InvalidArgument("this state is from a newer Headrace; upgrade to resume from it")
        saved = msgspec.convert(state, _State)
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        raise InvalidArgument(
            f"this is not a stream's state ({error}); pass what state_dict returned"
        ) from error
    for name in Identity.__struct_fields__:
        theirs, ours = getattr(saved.identity, name), getattr(identity, name)
        if theirs != ours:
            difference = (
                "other filters" if name == "filters" else f"{name} {theirs!r}, not {ours!r}"
            )
            raise InvalidArgument(
                f"this state is from a stream with {difference}; open the stream as it was then"
            )
    return saved.position
