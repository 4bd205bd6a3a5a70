"""The descriptions of topics, snapshots, holds and consumer groups that `Admin` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PartitionInfo:
    """A partition's replicas, offsets and size in each storage tier.

    The tiers' sizes overlap, because data copied to a slower tier stays in the faster one until the
    space is needed. Offsets and sizes are the leader's. With no leader, they are None and 0.
    """

    index: int
    leader: int | None
    replicas: list[int]
    in_sync: list[int]
    start_offset: int | None
    end_offset: int | None
    size_bytes: int
    hot_bytes: int
    disk_bytes: int
    object_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class TopicInfo:
    """A topic's settings and partitions. Its properties are totals over the partitions."""

    name: str
    id: str
    config: dict[str, str]
    partitions: list[PartitionInfo]

    @property
    def records(self) -> int:
        return sum((p.end_offset or 0) - (p.start_offset or 0) for p in self.partitions)

    @property
    def size_bytes(self) -> int:
        return sum(p.size_bytes for p in self.partitions)

    @property
    def hot_bytes(self) -> int:
        return sum(p.hot_bytes for p in self.partitions)

    @property
    def disk_bytes(self) -> int:
        return sum(p.disk_bytes for p in self.partitions)

    @property
    def object_bytes(self) -> int:
        return sum(p.object_bytes for p in self.partitions)


@dataclass(frozen=True, kw_only=True)
class SnapshotInfo:
    """A named snapshot. The offsets are per partition, and the times are since the Unix epoch."""

    name: str
    start_offsets: list[int]
    end_offsets: list[int]
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool
    expired: bool
    since_ms: int | None = None
    until_ms: int | None = None
    """If either is set, the snapshot has only the records with `since_ms <= t < until_ms`."""


@dataclass(frozen=True, kw_only=True)
class HoldInfo:
    """A named snapshot or an open stream that keeps a topic's data from retention."""

    topic: str
    kind: str
    """`snapshot` or `stream`."""
    name: str | None
    """The snapshot's name, or the name that a stream follows under."""
    pinned: bool
    follows: bool
    used_ms: int
    start_offsets: list[int]
    held_bytes: int | None
    """One replica's bytes from `start_offsets` on. None while a partition has no leader."""
    expired_bytes: int | None
    """How many of the held bytes retention would otherwise have deleted."""


@dataclass(frozen=True, kw_only=True)
class MemberInfo:
    """A member of a consumer group."""

    id: str
    instance_id: str | None
    client_id: str
    client_host: str


@dataclass(frozen=True, kw_only=True)
class OffsetInfo:
    """A group's committed offset and lag in one partition.

    `offset` is None where nothing is committed yet. `lag` counts offsets, including transaction
    markers. `lag` and `end_offset` are None while the partition has no leader.
    """

    topic: str
    partition: int
    offset: int | None
    end_offset: int | None
    lag: int | None
    member_id: str | None


@dataclass(frozen=True, kw_only=True)
class GroupInfo:
    """A consumer group. `protocol` is `classic` or `consumer`, and `state` is as Kafka names it."""

    name: str
    protocol: str
    state: str
    members: list[MemberInfo]
    offsets: list[OffsetInfo]

    @property
    def lag(self) -> int:
        return sum(each.lag or 0 for each in self.offsets)
