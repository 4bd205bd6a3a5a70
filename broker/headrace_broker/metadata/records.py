"""The keys of the metadata store and their values. Brokers cache every key under `state/`.

The structs here are stored as JSON. Durable records, of which each broker also saves a copy in its
data folder (`saved_image.py`):

state/charter                    `ClusterIdentity`
state/members/NODE               `BrokerRecord`
state/topics/NAME                `TopicSpec`
state/deleted/TOPIC              a tombstone: the name of a topic that has been deleted
state/partitions/TOPIC/INDEX     `PartitionState`, once it has changed from the initial state
state/facts/KIND/KEY             cluster records: users, ACLs, quotas, broker configs, brokers' last
                                 addresses, and the schema registry (`schema_records.py`)
state/notes/TOPIC/KIND/KEY       topic records: named snapshots, holds and log start offsets
state/producer-ids               the next free producer id
state/writers/GENERATION/FOLDER  the version vector, written with each change to the keys above

Records that a recovery need not bring back:

state/live/NODE                  `BrokerRegistration`, attached to the broker's lease
state/controller                 the controller's node id, attached to its lease
state/recovery                   `RecoveryRecord`, while the store is being rebuilt
state/clock                      written by brokers' commits under `state/`, so that a cache can
                                 tell whether it is current
unwatched/TOPIC/...              per-topic data that is read on demand: the follow log's increments
link-pages/...                   an entry for each page of increments, with when it last grew

TOPIC is a topic id, and FOLDER a data folder's id, both in hexadecimal.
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
FACTS = f"{STATE}facts/"
NOTES = f"{STATE}notes/"
PRODUCER_IDS = f"{STATE}producer-ids"
WRITERS = f"{STATE}writers/"
LIVE = f"{STATE}live/"
CONTROLLER = f"{STATE}controller"
RECOVERY = f"{STATE}recovery"
CLOCK = f"{STATE}clock"
UNWATCHED = "unwatched/"
LINK_PAGES = "link-pages/"

CONFIG_KIND, QUOTA_KIND = SETTING_KINDS = ("config", "quota")
"""The kinds of cluster record that hold broker configs and client quotas."""

NO_FOLDER = UUID(int=0)


class ClusterIdentity(msgspec.Struct, frozen=True):
    """A cluster's id, its store's format version, and the settings that its brokers must share."""

    version: int
    id: str
    secret: bytes
    """The key by which brokers authenticate each other. Anyone who reads it can act as a broker."""
    has_auth: bool | None = None
    """Whether the cluster's brokers authenticate their clients. None until a broker records it."""
    rules_from: UUID | None = None
    """The one data folder that may import its users and ACLs. None while the cluster has never had
    any, and `NO_FOLDER` once they have been changed in the cluster itself."""


class RecoveryRecord(msgspec.Struct, frozen=True):
    """The marker of a store recovery in progress (`controller/store_recovery.py`).

    While it exists no partition has a leader, and only the recovery changes durable records.
    """

    brokers: tuple[int, ...] = ()
    """The brokers to wait for, if an operator has named them. Otherwise it is every member."""
    awaited: tuple[int, ...] = ()
    """The brokers that have yet to start, for operators to see."""
    members: tuple[int, ...] = ()
    """Every member that any folder has reported, even if that folder's broker has since stopped."""


class BrokerRecord(msgspec.Struct, frozen=True):
    """A broker that has joined, whether or not it is running."""

    rack: str
    is_draining: bool = False
    run_id: UUID | None = None
    """The id of the broker's latest run. Only the data folder of that run holds the records that
    partition states credit to this broker."""


class Listener(msgspec.Struct, frozen=True, array_like=True):
    """An address at which a broker accepts Kafka clients."""

    host: str | None
    """None means the host by which the client reached another shard on the same machine."""
    port: int


class BrokerRegistration(msgspec.Struct, frozen=True, kw_only=True):
    """A running broker's addresses and state. The record's revision is the *broker epoch*."""

    folder_id: UUID
    run_id: UUID
    lease: int = 0
    listeners: tuple[Listener, ...]
    http_port: int
    feed_socket: str
    peer_host: str
    peer_port: int
    is_stopping: bool = False
    serves_as_follower: bool = False
    """Whether clients may read from the broker's follower replicas. The last release's refuses."""


class TopicSpec(msgspec.Struct, frozen=True):
    """A topic's record in the metadata store. `config` holds only its overrides."""

    id: UUID
    config: dict[str, str]
    first_replicas: tuple[tuple[int, ...], ...]
    """Each partition's initial replicas. A partition needs no record of its own until its state
    changes, so a topic of any size is created in one commit."""
    first_epoch: int = 0
    has_default_factor: bool | None = None
    """True if nobody chose the topic's replication factor, so that it gains replicas as brokers
    join. None if the record lacks the field; the controller then infers and stores it."""


def unwatched(topic_id: UUID) -> str:
    """Return the key prefix of a topic's records that brokers do not cache."""
    return f"{UNWATCHED}{topic_id.hex}/"
