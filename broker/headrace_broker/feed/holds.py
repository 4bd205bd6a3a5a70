"""The records that keep retention and compaction away from data, and the rules by which they move.

A *hold* belongs to one open stream in one process, and lasts while the stream renews it. A *name*
is a snapshot that anyone can open again, and holds its data until it expires or is dropped.

A stream that follows its topic moves its hold forward. The followers that share a name are a *job*,
with a *slot* for each DataLoader worker of each rank. The name then moves too, to the least of its
slots' holds, and keeps what a resume needs once the job has stopped.
"""

from collections.abc import Iterable, Sequence
from uuid import UUID

import msgspec

from headrace.connection.feed import Snapshot

Offsets = tuple[int, ...]
"""One for each partition. A topic may since have gained more."""


class StreamHold(msgspec.Struct, frozen=True, omit_defaults=True):
    topic_id: UUID
    starts: Offsets
    ends: Offsets
    """Unused and left empty. Brokers that decode a hold as a `Snapshot` require the field."""
    follows: bool = False
    """A follower also holds all of each partition that `starts` does not reach."""
    job: str | None = None
    slot: int = 0
    slots: int = 1
    closed: bool = False
    """A closed hold keeps no data. Until it runs out, it tells its job where its slot stopped."""
    evicted: bool = False
    """An evicted hold gave way to a full disk. It keeps no data, and tells its stream why."""

    @property
    def is_active(self) -> bool:
        return not (self.closed or self.evicted)


class NamedSnapshot(msgspec.Struct):
    snapshot: Snapshot
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool = False
    expired: bool = False
    evicted: bool = False
    """Whether the name expired early, to make room on a full disk."""
    fixed_ms: int | None = None
    """The last use other than by a follower: 0 if none is within the expiry, None if `used_ms`."""
    resume_offsets: Offsets = ()
    """Where the job that follows under this name would resume."""

    @property
    def moves(self) -> bool:
        """Whether only followers need the name, so that it holds from `resume_offsets`."""
        return self.fixed_ms == 0 and not self.pinned

    @property
    def has_moved(self) -> bool:
        return self.fixed_ms == 0 and self.resume_offsets not in ((), self.snapshot.starts)

    @property
    def starts(self) -> Offsets:
        """Where the name holds each partition from."""
        return (self.resume_offsets if self.moves else ()) or self.snapshot.starts

    @property
    def follows(self) -> bool:
        return self.fixed_ms is not None


def held_from(record: StreamHold | NamedSnapshot, partitions: int) -> Offsets:
    """Return a record's first held offset in each partition, as far as it holds any."""
    starts = record.starts
    return starts + (0,) * (partitions - len(starts)) if record.follows else starts


def least(offsets: Iterable[Offsets]) -> Offsets:
    """Return followers' least offsets. A partition that one of them lacks is left out."""
    return tuple(map(min, zip(*offsets, strict=False)))


def goes_back(old: Offsets, new: Offsets) -> bool:
    """Say whether a follower at `new` needs anything that a hold at `old` does not keep."""
    return any(old[len(new) :]) or any(a > b for a, b in zip(old, new, strict=False))


def resume_offsets(current: Offsets, holds: Sequence[StreamHold]) -> Offsets:
    """Return where a job's name should hold from, given its holds, most recently renewed last.

    The name moves forward only when every slot has a hold, since a rank that has yet to open, or
    that has been killed, may need all from `current` on.
    """
    active = [hold for hold in holds if hold.is_active]
    slots = (active or holds)[-1].slots
    closed = {hold.slot: hold for hold in holds if hold.closed and hold.slots == slots}
    filled = {hold.slot for hold in active if hold.slots == slots}
    team = active + [hold for slot, hold in closed.items() if slot not in filled]
    is_complete = len(filled | closed.keys()) == slots
    return least([hold.starts for hold in team] + ([] if is_complete else [current]))
