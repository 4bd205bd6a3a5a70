"""Images of the store's durable records, and how to detect that a store has lost history.

An *image* is the set of durable records at one revision. A store can be lost, or restored from a
backup. Revisions alone do not reveal that: a restored etcd goes on counting, and soon passes the
revision that a broker last saw. So the durable records carry a version vector, with one entry for
each data folder that has changed them.

- A broker writes its own `writers` key in every commit that changes a durable record. Its entry in
  the vector is the revision of that key.
- The commit is conditional on that key being no older than the broker last saw it. So in a store
  that has lost one of a broker's commits, that broker's entry can never catch up.
- One image therefore includes all the history of another exactly if its vector is at least as large
  in every entry. If neither includes the other, the history has branched.

Each recovery begins a new *generation* of `writers` keys, since a rebuilt store has different
revisions. The recovery preserves the final entries of earlier generations as their keys' values.
"""

from collections.abc import Iterable, Mapping, Sequence
from uuid import UUID

import msgspec

from headrace_broker.metadata import records
from headrace_broker.metadata.partition_state import PartitionState, TopicIdPartition
from headrace_broker.metadata.records import ClusterIdentity, TopicSpec
from headrace_broker.metadata.stores.store import ABSENT, StoreEntry

Image = Mapping[str, StoreEntry]
"""Durable records, by key."""
VersionVector = Mapping[str, int]
"""Revisions, by `writers` key."""

_EPHEMERAL = (records.LIVE, records.CONTROLLER, records.RECOVERY, records.CLOCK)
_PARTITION_STATE = msgspec.json.Decoder(PartitionState)


def is_durable(key: str) -> bool:
    """Say whether a key under `state/` is one that brokers save and a recovery restores."""
    return not key.startswith(_EPHEMERAL)


def image_of(entries: Iterable[StoreEntry]) -> dict[str, StoreEntry]:
    """Return the durable records that remain after applying a sequence of changes."""
    last = {entry.key: entry for entry in entries if is_durable(entry.key)}
    return {key: entry for key, entry in last.items() if entry.value is not None}


def differences(old: Image, new: Image, revision: int) -> list[StoreEntry]:
    """Return the changes that turn `old` into `new`. Deletions get `revision`."""
    deleted = [StoreEntry(key, None, revision) for key in old if key not in new]
    return deleted + [entry for key, entry in new.items() if old.get(key) != entry]


def under(image: Image, prefix: str) -> dict[str, bytes]:
    """Return the values of the keys that begin with `prefix`, by the rest of each key."""
    entries = (entry for key, entry in image.items() if key.startswith(prefix))
    return {entry.key.removeprefix(prefix): entry.value or b"" for entry in entries}


def topic_specs(image: Image) -> dict[str, TopicSpec]:
    specs = under(image, records.TOPICS)
    return {name: msgspec.json.decode(value, type=TopicSpec) for name, value in specs.items()}


def leader_epochs(image: Image) -> dict[TopicIdPartition, int]:
    specs = topic_specs(image).values()
    epochs = {(s.id, index): s.first_epoch for s in specs for index in range(len(s.first_replicas))}
    for key, value in under(image, records.PARTITIONS).items():
        topic, index = key.split("/")
        epochs[UUID(topic), int(index)] = _PARTITION_STATE.decode(value).leader_epoch
    return epochs


def deleted_topics(image: Image) -> set[UUID]:
    return set(map(UUID, under(image, records.DELETED)))


def writer_key(generation: int, folder_id: UUID) -> str:
    return f"{records.WRITERS}{generation}/{folder_id.hex}"


def version_vector(image: Image) -> dict[str, int]:
    return {key: _version(each) for key, each in image.items() if key.startswith(records.WRITERS)}


def _version(writer: StoreEntry) -> int:
    return ABSENT if writer.value is None else int(writer.value or writer.revision)


def generation_of(writer_keys: Iterable[str]) -> int:
    """Return the latest generation among some `writers` keys, or 0 if there are none."""
    generations = (key.removeprefix(records.WRITERS).partition("/")[0] for key in writer_keys)
    return max(map(int, generations), default=0)


def writer_ids(image: Image) -> set[UUID]:
    """Return the ids of the folders that have changed the image's records."""
    return {UUID(key.rpartition("/")[2]) for key in version_vector(image)}


def includes(newer: VersionVector, older: VersionVector) -> bool:
    """Say whether the image with vector `newer` has all the history of the one with `older`."""
    return all(newer.get(key, ABSENT) >= revision for key, revision in older.items())


def cluster_identity_of(image: Image) -> ClusterIdentity | None:
    entry = image.get(records.CLUSTER_IDENTITY)
    return msgspec.json.decode(entry.value or b"", type=ClusterIdentity) if entry else None


def is_restored(image: Image, *, known: Image) -> bool:
    """Say whether `image` is of the same cluster as `known`, but lacks some of its history.

    An image of a later generation never counts, even if it lacks something. That cluster was
    recovered without the folder that knows more, and only an operator may stop it again.
    """
    identity, own = cluster_identity_of(image), cluster_identity_of(known)
    has, needs = version_vector(image), version_vector(known)
    is_same_cluster = identity is not None and own is not None and identity.id == own.id
    return (
        is_same_cluster and generation_of(has) <= generation_of(needs) and not includes(has, needs)
    )


def loses_history(image: Image, changes: Sequence[StoreEntry]) -> bool:
    """Say whether the changes lower or delete an entry of the image's version vector."""
    writers = (each for each in changes if each.key.startswith(records.WRITERS))
    return any(w.key in image and _version(w) < _version(image[w.key]) for w in writers)


def lost_record(image: Image, changes: Sequence[StoreEntry]) -> str | None:
    """Describe a change that no broker would make, such as a manual deletion, or return None.

    Brokers never delete a topic without writing a tombstone, and never lower a leader epoch.
    """
    suspects = [each for each in changes if each.key in image and _is_undone(image[each.key], each)]
    if not suspects:
        return None
    after = image_of([*image.values(), *changes])
    if records.CLUSTER_IDENTITY not in after:
        return "the cluster has been deleted from it"
    names, tombstones = (
        {s.id: name for name, s in topic_specs(after).items()},
        deleted_topics(after),
    )
    for key, _, _ in suspects:
        if key.startswith(records.TOPICS):
            topic_id = _topic_id(image[key])
            if topic_id not in names and topic_id not in tombstones:
                return lacks_topic(key.removeprefix(records.TOPICS))
        else:
            topic, index = key.removeprefix(records.PARTITIONS).split("/")
            if name := names.get(UUID(topic)):
                return has_older_epoch(name, int(index))
    return None


def _is_undone(old: StoreEntry, new: StoreEntry) -> bool:
    """Say whether a change deletes or replaces a topic, lowers an epoch, or deletes the cluster."""
    if new.key.startswith(records.PARTITIONS):
        was = _PARTITION_STATE.decode(old.value or b"")
        return (
            new.value is None or _PARTITION_STATE.decode(new.value).leader_epoch < was.leader_epoch
        )
    if new.key.startswith(records.TOPICS):
        return new.value is None or _topic_id(new) != _topic_id(old)
    return new.key == records.CLUSTER_IDENTITY and new.value is None


def _topic_id(entry: StoreEntry) -> UUID:
    return msgspec.json.decode(entry.value or b"", type=TopicSpec).id


def lacks_topic(name: str) -> str:
    return f"it lacks topic {name!r}, and has no record of its deletion"


def has_older_epoch(topic: str, index: int) -> str:
    return f"it has an older leader epoch for partition {index} of {topic!r}"
