"""The metadata that a data folder carries while it belongs to no cluster.

Such a folder has every partition of its topics, and keeps their metadata in `metadata.db`. Examples
are a new folder, a restored backup, a single broker's folder from the first release, and a single
broker's folder that is moving to another cluster.

`export` takes that metadata out of a cluster, and the `import_` functions import it into one.
Partition states are not kept: each topic begins again on one broker, at a leader epoch that none of
its batches exceeds.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from headrace_broker.errors import StartupError
from headrace_broker.metadata import schema_merge, schema_records
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.folder_metadata import FolderMetadata, KeyedRecord, LocalTopic
from headrace_broker.metadata.records import (
    LINK_PAGES,
    SETTING_KINDS,
    UNWATCHED,
    TopicSpec,
    unwatched,
)
from headrace_broker.metadata.schema_records import NEXT_ID, Records, next_id_in
from headrace_broker.metadata.stores.store import ABSENT, Delete, MetadataStore, Put, in_commits
from headrace_broker.tiers.threads import Offload

RULE_KINDS = ("user", "acl")
"""The kinds of cluster record that hold access control: users and ACLs."""
LINKS_KIND, LINK_PAGES_KIND = "unwatched", "link-pages"

_CLUSTER_KINDS = (*RULE_KINDS, *SETTING_KINDS, *schema_records.KINDS)
_WATCHED_KINDS = ("start", "snapshot", "hold")
_UNWATCHED_KINDS = {LINKS_KIND: "", LINK_PAGES_KIND: LINK_PAGES}
"""For each kind of uncached record, the prefix that precedes `unwatched/TOPIC/` in its store keys.
The rest of a store key is the record's key in `metadata.db`."""

Notes = dict[str, list[KeyedRecord]]
"""Topic records, by kind."""


@dataclass(frozen=True)
class PortableMetadata:
    """A cluster's metadata, exported for a data folder. `records` holds its users, ACLs,
    quotas, configs and schemas, by kind."""

    cluster_id: str
    topics: list[LocalTopic]
    records: dict[str, dict[str, bytes]]
    notes: Notes
    next_producer_id: int

    def write_to(self, metadata: FolderMetadata) -> None:
        """Replace a folder's own metadata with this, in one transaction."""
        with metadata.transaction():
            clear(metadata)
            metadata.replace_contents(self.cluster_id, self.topics)
            metadata.reserve_producer_ids(
                max(self.next_producer_id - metadata.reserve_producer_ids(0).start, 0)
            )
            for kind, records in self.records.items():
                metadata.change_cluster_records(kind, records)
            for kind, notes in self.notes.items():
                metadata.add_topic_records(kind, notes)


async def read_unwatched(store: MetadataStore) -> Notes:
    """Return the topic records that brokers do not cache. Raises `StoreUnavailable`."""
    found: Notes = {}
    for kind, prefix in _UNWATCHED_KINDS.items():
        found[kind] = []
        for entry in (await store.list(prefix + UNWATCHED)).entries:
            topic_id, _, key = entry.key.removeprefix(prefix + UNWATCHED).partition("/")
            found[kind].append(KeyedRecord(UUID(topic_id), key, entry.value or b""))
    return found


def export(cache: MetadataCache, unwatched_records: Notes) -> PortableMetadata:
    epochs = {spec.id: spec.first_epoch for spec in cache.topics.values()}
    for (topic_id, _), partition_state in cache.partition_states.items():
        epochs[topic_id] = max(epochs.get(topic_id, 0), partition_state.leader_epoch)
    topics = [
        LocalTopic(spec.id, name, len(spec.first_replicas), spec.config, epochs[spec.id])
        for name, spec in cache.topics.items()
    ]
    notes = defaultdict(list, unwatched_records)
    for (topic_id, kind, key), value in cache.topic_records.items():
        notes[kind].append(KeyedRecord(topic_id, key, value))
    records = {kind: cache.cluster_records_of(kind) for kind in _CLUSTER_KINDS}
    return PortableMetadata(
        cache.identity[None].id, topics, records, notes, cache.producer_ids.get(None, 0)
    )


def clear(metadata: FolderMetadata) -> None:
    """Delete a folder's own topic and cluster records, once the cluster's store has them.

    Otherwise the credentials of a user who is later deleted would stay in the folder.
    """
    with metadata.transaction():
        metadata.drop_topic_records()
        for kind in _CLUSTER_KINDS:
            metadata.drop_cluster_records(kind)


async def import_topics(cache: MetadataCache, topics: list[LocalTopic], node_id: int) -> None:
    """Import each topic with this broker as its only replica, unless its name is taken."""
    specs = {
        topic.name: TopicSpec(
            topic.id,
            dict(topic.config),
            ((node_id,),) * topic.partitions,
            topic.leader_epoch,
            has_default_factor=True,
        )
        for topic in topics
        if topic.name
    }
    while missing := [name for name in specs if name not in cache.topics]:
        for puts in in_commits(cache.topics.change(name, specs[name]) for name in missing):
            await cache.commit({put.key: ABSENT for put in puts}, puts)


def read_schemas(metadata: FolderMetadata) -> Records:
    """Return a folder's own copy of the schema registry."""
    kinds = schema_records.KINDS
    return {(kind, k): v for kind in kinds for k, v in metadata.cluster_records(kind).items()}


def skip_schema_ids(metadata: FolderMetadata, *, now_ms: int) -> None:
    """Move a restored folder's next schema id past those handed out since its backup."""
    next_id = schema_records.next_id_after_loss(next_id_in(read_schemas(metadata)), now_ms=now_ms)
    metadata.change_cluster_records(NEXT_ID[0], {NEXT_ID[1]: b"%d" % next_id})


def require_schemas_agree(cache: MetadataCache, own: Records) -> None:
    """Raise `StartupError` if an id or a version has another schema in the cluster."""
    if what := schema_merge.clash(own, cache.cluster_records):
        raise StartupError(
            f"this data folder and the cluster each have {what}, and they differ; let this folder "
            "begin a new cluster, or join with an empty one and copy the records"
        )


async def import_schemas(cache: MetadataCache, own: Records) -> None:
    """Add a folder's schema registry to the cluster's. Raises `StartupError`."""
    table, is_current = cache.cluster_records, not own
    while not is_current:
        require_schemas_agree(cache, own)
        next_id = max(next_id_in(own), next_id_in(table))
        missing = schema_merge.to_import(own, table)
        puts = [table.change(key, value) for key, value in missing.items()]
        # Like every change to the registry, each commit writes the counter and is guarded by it.
        some = next(in_commits([table.change(NEXT_ID, b"%d" % next_id), *puts]))
        is_current = await cache.commit(table.if_unchanged(NEXT_ID), some) and len(some) > len(puts)


async def import_settings(cache: MetadataCache, metadata: FolderMetadata, offload: Offload) -> None:
    """Import a folder's quotas and broker configs, unless they would bind others' topics."""
    own = {topic.id for topic in await offload(metadata.topics)}
    if not cache.names.keys() <= own:
        return
    for kind in SETTING_KINDS:
        records, table = (
            await offload(partial(metadata.cluster_records, kind)),
            cache.cluster_records,
        )
        await cache.commit_all(
            [table.change((kind, k), v) for k, v in records.items() if (kind, k) not in table]
        )


async def import_topic_records(
    cache: MetadataCache, metadata: FolderMetadata, offload: Offload
) -> None:
    """Import snapshots, holds, follow log increments and log start offsets.

    Also reserves in the cluster every producer id that the folder has used.
    """

    def read() -> Iterator[Put | Delete]:
        for kind in _WATCHED_KINDS:
            for topic_id, key, value in metadata.topic_records(kind):
                yield cache.topic_records.change((topic_id, kind, key), value)
        for kind, prefix in _UNWATCHED_KINDS.items():
            for topic_id, key, value in metadata.topic_records(kind):
                yield Put(prefix + unwatched(topic_id) + key, value)

    await cache.commit_all(await offload(partial(list, read())))
    used, next_free = await offload(partial(metadata.reserve_producer_ids, 0)), cache.producer_ids
    while next_free.get(None, 0) < used.start:
        await cache.commit(next_free.if_unchanged(None), [next_free.change(None, used.start)])
