"""Holds and named snapshots: the records that keep retention and compaction away from data.

A *hold* belongs to one open stream in one process, and lasts while the stream renews it. A *named
snapshot* can be opened again by anyone, and keeps its data until it expires or is dropped.

A following stream (`follow=True`) moves its hold forward as it reads. The following streams that
share a snapshot name are a *job*, with one *slot* for each DataLoader worker of each rank. The
job's named snapshot moves forward too, to the lowest of its slots' holds, so that it keeps what a
resume needs after the job has stopped.

This module has the record types and the rules for moving them, and does no I/O.
"""

from collections.abc import Iterable, Sequence
from uuid import UUID

import msgspec

from headrace.connection.feed import Snapshot

Offsets = tuple[int, ...]
"""One offset per partition. The tuple is short if the topic has gained partitions since."""


class StreamHold(msgspec.Struct, frozen=True, omit_defaults=True):
    """One open stream's hold, which keeps each partition's records from `starts` onwards."""

    topic_id: UUID
    starts: Offsets
    ends: Offsets
    """Unused and left empty. Brokers that decode a hold as a `Snapshot` require the field."""
    follows: bool = False
    """A following stream also holds the whole of each partition that `starts` does not list."""
    job: str | None = None
    """The snapshot name that a following stream shares with the rest of its job."""
    slot: int = 0
    slots: int = 1
    closed: bool = False
    """A closed hold keeps no data. Until it expires, `starts` says where its slot stopped."""
    evicted: bool = False
    """Whether the hold was ended to free a full disk. The record stays, to tell the stream why."""
    owner: str = ""
    """The user whose `snapshot_bytes` the hold counts against."""

    @property
    def is_active(self) -> bool:
        return not (self.closed or self.evicted)


class NamedSnapshot(msgspec.Struct):
    """A snapshot that is stored under a name. An expired one keeps no data."""

    snapshot: Snapshot
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool = False
    expired: bool = False
    evicted: bool = False
    """Whether the name expired early, to make room on a full disk."""
    fixed_ms: int | None = None
    """When the snapshot was last used other than by a following stream.

    0 means that there was no such use within `snapshot_expiry`. None means that no stream has
    followed it, so that `used_ms` applies."""
    resume_offsets: Offsets = ()
    """Where the job that follows under this name would resume."""
    owner: str = ""
    """The user who named the snapshot."""

    @property
    def moves(self) -> bool:
        """Whether only following streams need the snapshot, so it holds from `resume_offsets`."""
        return self.fixed_ms == 0 and not self.pinned

    @property
    def has_moved(self) -> bool:
        """Whether only a job uses the name, and the job has left the snapshot's start behind."""
        return self.fixed_ms == 0 and self.resume_offsets not in ((), self.snapshot.starts)

    @property
    def starts(self) -> Offsets:
        """The first held offset in each partition."""
        return (self.resume_offsets if self.moves else ()) or self.snapshot.starts

    @property
    def follows(self) -> bool:
        return self.fixed_ms is not None


def held_from(record: StreamHold | NamedSnapshot, partitions: int) -> Offsets:
    """Return the first held offset in each partition. Partitions past the result are not held."""
    starts = record.starts
    return starts + (0,) * (partitions - len(starts)) if record.follows else starts


def least(offsets: Iterable[Offsets]) -> Offsets:
    """Return the lowest offset in each partition, leaving out partitions that any input lacks."""
    return tuple(map(min, zip(*offsets, strict=False)))


def goes_back(old: Offsets, new: Offsets) -> bool:
    """Say whether a following stream at `new` needs records that a hold at `old` does not keep."""
    return any(old[len(new) :]) or any(a > b for a, b in zip(old, new, strict=False))


def resume_offsets(current: Offsets, holds: Sequence[StreamHold]) -> Offsets:
    """Return where a job's named snapshot should hold from.

    `holds` are the job's holds, most recently renewed last. The result moves past `current` only
    when every slot has a hold, since a rank that has yet to open its stream, or that has been
    killed, may need everything from `current` onwards.
    """
    active = [hold for hold in holds if hold.is_active]
    slots = (active or holds)[-1].slots
    closed = {hold.slot: hold for hold in holds if hold.closed and hold.slots == slots}
    filled = {hold.slot for hold in active if hold.slots == slots}
    team = active + [hold for slot, hold in closed.items() if slot not in filled]
    is_complete = len(filled | closed.keys()) == slots
    return least([hold.starts for hold in team] + ([] if is_complete else [current]))
