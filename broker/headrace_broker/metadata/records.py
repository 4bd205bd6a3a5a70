"""What a cluster keeps in its store, as JSON. Every broker mirrors the keys under `state/`.

Durable records, of which each broker also saves a copy in its data folder (`store_image.py`):

state/charter                    `ClusterIdentity`
state/members/NODE               `BrokerRecord`
state/topics/NAME                `TopicSpec`
state/deleted/TOPIC              a tombstone: the name of a topic that has been deleted
state/partitions/TOPIC/INDEX     `Placement`, once it differs from the first
state/facts/KIND/KEY             users, ACLs and brokers' last addresses
state/notes/TOPIC/KIND/KEY       named snapshots, holds and log start offsets
state/producer-ids               the next producer id that is free
state/writers/GENERATION/FOLDER  the version vector: put with each change to the records above

Records that a recovery need not bring back:

state/live/NODE                  `BrokerRegistration`, on its lease
state/controller                 the controller's node id, on its lease
state/recovery                   `RecoveryRecord`, while the store is being rebuilt
state/clock                      put by every commit, so that a mirror can tell it is current
unwatched/TOPIC/...              what goes with a topic and is read on demand
link-pages/...                   when each page of the links there was last added to
"""

from uuid import UUID

import msgspec

VERSION = 1

STATE = "state/"
CLUSTER_IDENTITY = f"{STATE}charter"
MEMBERS = f"{STATE}members/"
TOPICS = f"{STATE}topics/"
DELETED = f"{STATE}deleted/"
PARTITIONS = f"{STATE}partitions/"
NOTES = f"{STATE}notes/"
PRODUCER_IDS = f"{STATE}producer-ids"
WRITERS = f"{STATE}writers/"
LIVE = f"{STATE}live/"
CONTROLLER = f"{STATE}controller"
RECOVERY = f"{STATE}recovery"
CLOCK = f"{STATE}clock"
UNWATCHED = "unwatched/"
LINK_PAGES = "link-pages/"

NO_FOLDER = UUID(int=0)


class ClusterIdentity(msgspec.Struct, frozen=True):
    version: int
    id: str
    secret: bytes
    """Whoever can read it is one of the cluster's brokers."""
    has_auth: bool | None = None
    """Whether the cluster's brokers authenticate their clients. None until one has said."""
    rules_from: UUID | None = None
    """The one data folder that may bring its users and ACLs. None while the cluster has never had
    any, and `NO_FOLDER` once they have been changed in the cluster itself."""


class RecoveryRecord(msgspec.Struct, frozen=True):
    """While this record exists, nothing is led, and no durable record changes but by recovery."""

    brokers: tuple[int, ...] = ()
    """The brokers to wait for, if an operator has named them. Otherwise it is every member."""
    awaited: tuple[int, ...] = ()
    """The brokers that have yet to start, for operators to see."""
    members: tuple[int, ...] = ()
    """Every member that a folder has told of, even if that folder's broker has stopped since."""


class BrokerRecord(msgspec.Struct, frozen=True):
    """A broker that has joined, whether or not it is running."""

    rack: str
    is_draining: bool = False
    run_id: UUID | None = None
    """Of its last start. Only that run's data folder has what its replicas are said to have."""


class Listener(msgspec.Struct, frozen=True, array_like=True):
    host: str | None
    """None for the address by which a client reached any other shard of the same host."""
    port: int


class BrokerRegistration(msgspec.Struct, frozen=True, kw_only=True):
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
    return f"{UNWATCHED}{topic_id.hex}/"
