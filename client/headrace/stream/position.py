"""A stream's position, and the JSON state that `state_dict` saves and `load_state_dict` reads.

The field names here are a stored format, since they appear in users' checkpoints. `plan.py`
explains stages and shapes, and `cursor.py` explains the follow log and its increments.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from headrace.connection import feed
from headrace.connection.times import LATEST, TimeBounds, TimeRequest
from headrace.errors import InvalidArgument
from headrace.stream.carry import Carry
from headrace.stream.choice import RowChoice
from headrace.stream.lanes import Mix
from headrace.stream.packing import Pack
from headrace.stream.plan import Order, Shape
from headrace.stream.source import Layout
from headrace.tables.schemas import read_schema

VERSION = 4
"""The state format. A job that began under an earlier one keeps its order, and so its version: 3
for a snapshot with time bounds, 2 for any other following stream, and 1 for the rest."""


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
    others: tuple[feed.Snapshot, ...] = ()
    """In a mix, the snapshots of the topics after the first."""

    @property
    def snapshots(self) -> tuple[feed.Snapshot, ...]:
        return self.snapshot, *self.others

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


class StreamIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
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
    """In a stream that is not given one, 0, which matches any state's."""
    split: str = ""
    sample: str = ""
    """A digest of the sample and its seed."""
    weights: str = ""
    """A digest of a mix's weights."""
    epoch_rows: int | None = None
    pack: str = ""
    uneven: bool = False

    @classmethod
    def of(
        cls,
        topics: Sequence[str],
        choice: RowChoice,
        order: Order,
        mix: Mix | None,
        pack: Pack | None,
        *,
        follow: bool,
    ) -> "StreamIdentity":
        return cls(
            topic=", ".join(topics),
            filters=_digest(choice.filters),
            decode=choice.decode_name,
            on_error="skip" if choice.skip_bad else "raise",
            columns=_digest(sorted(choice.columns or ()) if choice.skip_bad else ()),
            follow=follow,
            shuffle=order.shuffle,
            seed=order.seed if order.shuffle else 0,
            shuffle_memory=order.memory_bytes if order.shuffle else 0,
            split=repr(msgspec.structs.astuple(choice.split)) if choice.split else "",
            sample=_digest(choice.sample) if choice.sample else "",
            weights=_digest(repr(mix.weights)) if mix else "",
            epoch_rows=mix.epoch_rows if mix else None,
            pack=repr(astuple(pack)) if pack else "",
            uneven=order.uneven,
        )

    def difference(self, ours: "StreamIdentity", names: Sequence[str] = ()) -> str:
        """Describe the first of some settings, or of all, in which a state's stream differed."""
        for name in names or self.__struct_fields__:
            was, now = getattr(self, name), getattr(ours, name)
            if was != now and (now or name != "shuffle_memory"):
                if name in ("filters", "columns", "weights"):
                    return f"other {name}"
                return (
                    "another sample or seed" if name == "sample" else f"{name} {was!r}, not {now!r}"
                )
        return ""


def _digest(value: object) -> str:
    return sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]


class _StoredTopic(msgspec.Struct, array_like=True):
    schema: bytes
    digest: int
    versions: tuple[feed.WriterId, ...]


class _State(msgspec.Struct, omit_defaults=True):
    version: int
    identity: StreamIdentity
    position: Position
    schema: bytes
    """A compressed Arrow schema message, or nothing."""
    digest: int
    versions: tuple[feed.WriterId, ...] = ()
    """`Layout.versions`."""
    has_last_step: bool = False
    others: tuple[_StoredTopic, ...] = ()


class TopicState(NamedTuple):
    """What a state says of one topic, besides its snapshot."""

    layout: Layout | None
    digest: int
    """`Source.digest` of the snapshot, which reveals whether compaction has changed it."""

    def encode(self) -> _StoredTopic:
        if (layout := self.layout) is None:
            return _StoredTopic(b"", self.digest, ())
        return _StoredTopic(zlib.compress(layout.schema.serialize()), self.digest, layout.versions)

    @classmethod
    def decode(cls, saved: _State | _StoredTopic) -> "TopicState":
        schema = saved.schema and zlib.decompress(saved.schema)
        return cls(Layout(read_schema(schema), saved.versions) if schema else None, saved.digest)


class SavedState(NamedTuple):
    """The contents of a state."""

    identity: StreamIdentity
    position: Position
    topics: Sequence[TopicState]
    has_last_step: bool
    """Whether the epoch's last batch has been delivered."""
    by_whole_blocks: bool
    """As in `Order`."""

    @property
    def is_finished(self) -> bool:
        """Whether the state is at the end of an epoch, or at the start of any but the first."""
        position = self.position
        return self.has_last_step or (
            position.epoch > 0 and not (position.steps or position.stages)
        )

    def encode(self) -> dict[str, Any]:
        identity, position, topics, has_last_step, by_whole_blocks = self
        version = VERSION
        if by_whole_blocks:
            version = 3 if position.snapshot.times else 2 if identity.follow else 1
        first, *others = (topic.encode() for topic in topics)
        fields = (first.schema, first.digest, first.versions, has_last_step, tuple(others))
        state = _State(version, identity, position, *fields)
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
            topics = [TopicState.decode(saved), *map(TopicState.decode, saved.others)]
        except (msgspec.ValidationError, zlib.error, LookupError, TypeError) as error:
            raise InvalidArgument(
                f"this is not a stream's state ({error}); pass what state_dict returned"
            ) from error
        return cls(saved.identity, saved.position, topics, saved.has_last_step, saved.version < 4)

    def require_same(self, identity: StreamIdentity, names: Sequence[str] = ()) -> None:
        """Raise `InvalidArgument` if the state's stream differed in these settings, or in any."""
        if difference := self.identity.difference(identity, names):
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
