"""What a cluster keeps in its store, as JSON. Every broker mirrors the keys under `state/`.

state/charter                    `Charter`
state/controller                 the controller's node id, on its lease
state/members/NODE               `Member`
state/live/NODE                  `Registration`, on its lease
state/topics/NAME                `TopicSpec`
state/partitions/TOPIC/INDEX     `Placement`, once it differs from the first
state/facts/KIND/KEY             users and ACLs, as a single broker keeps them
state/notes/TOPIC/KIND/KEY       snapshots and deleted records, likewise
state/clock                      put by every commit, so that a mirror can tell it is current
unwatched/TOPIC/...              what goes with a topic and is read on demand
link-pages/...                   when each page of the links there was last added to
producer-ids                     the next that is free
"""

from uuid import UUID

import msgspec

VERSION = 1


class Charter(msgspec.Struct, frozen=True):
    version: int
    id: str
    secret: bytes
    """Whoever can read it is one of the cluster's brokers."""


class Member(msgspec.Struct, frozen=True):
    """A broker that has joined, whether or not it is running."""

    rack: str
    is_draining: bool = False


class Listener(msgspec.Struct, frozen=True, array_like=True):
    host: str | None
    """None for the address by which a client reached any other shard of the same host."""
    port: int


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    """A running broker. The revision of this record is its *broker epoch*."""

    folder_id: UUID
    run_id: UUID
    lease: int = 0
    listeners: tuple[Listener, ...]
    http_port: int
    feed_socket: str
    peer_host: str
    peer_port: int
    is_stopping: bool = False


class TopicSpec(msgspec.Struct, frozen=True):
    id: UUID
    config: dict[str, str]
    first_replicas: tuple[tuple[int, ...], ...]
    """By partition. With these, a topic of any size is made in one commit."""
    first_epoch: int = 0
    has_default_factor: bool | None = None
    """True if nobody chose the topic's replication factor, so that it gains replicas as brokers
    join. None in a record that does not say; the controller then works it out and stores it."""


def unwatched(topic_id: UUID) -> str:
    return f"unwatched/{topic_id.hex}/"
