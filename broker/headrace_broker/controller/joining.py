"""The steps by which an admitted broker joins its cluster, at every start.

The broker revokes its previous run's lease, gives up the partitions that run led, reports any loss
of records, and only then registers. Any step may be interrupted and repeated.

A data folder that belongs to no cluster first imports its topics, snapshots and schemas into the
store (`metadata/portable.py`). It imports its users and ACLs only into a cluster that has never had
any, since otherwise a deleted user could come back.
"""

import logging
import socket
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from headrace_broker.controller.admission import (
    NodeIdentity,
    check_auth,
    has_rules,
    read_node_identity,
    write_node_identity,
)
from headrace_broker.errors import StartupError
from headrace_broker.metadata import portable
from headrace_broker.metadata.cache import StoreBehind
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.folder_metadata import LOSS, FolderMetadata
from headrace_broker.metadata.partition_state import ReplicaLogEnd, after_restart
from headrace_broker.metadata.records import BrokerRecord, BrokerRegistration
from headrace_broker.metadata.store_image import has_older_epoch
from headrace_broker.metadata.topics import TopicCatalog
from headrace_broker.settings import Settings
from headrace_broker.tiers.threads import Offload

log = logging.getLogger(__name__)


class Joining:
    """One broker's procedure for joining its cluster."""

    def __init__(
        self,
        cluster: Cluster,
        topics: TopicCatalog,
        metadata: FolderMetadata,
        record: Offload,
        settings: Settings,
    ) -> None:
        self._cluster = cluster
        self._cache = cluster.cache
        self._topics = topics
        self._metadata = metadata
        self._record = record
        self._settings = settings

    async def register(self, registration: BrokerRegistration) -> None:
        """Register without joining, so that other brokers can reach this one during a recovery."""
        await self._cluster.lease.evict_last_run(registration)
        await self._cluster.lease.register(registration)

    async def join(self, registration: BrokerRegistration) -> None:
        """Bring the store up to date with this data folder, and register the broker.

        Raises `StartupError`, `StoreBehind` or `StoreUnavailable`.
        """
        cluster, cache, node_id = self._cluster, self._cache, self._cluster.node_id
        found = await self._record(partial(read_node_identity, self._metadata))
        node_identity = found or NodeIdentity(
            cluster.id, node_id, bool(self._settings.etcd), cache.folder_id
        )
        await cache.catch_up()
        # Revoke the previous run's registration first: while it exists, a leader could add this
        # broker to an ISR on the strength of what that run had.
        await cluster.lease.evict_last_run(registration)
        if node_identity.is_migrated:
            self._require_known_epochs()
            await self._update_cluster_identity(brings_rules=False)
        else:
            self._require_no_clash()
            schemas = await self._record(partial(portable.read_schemas, self._metadata))
            portable.require_schemas_agree(cache, schemas)
            await self._record(partial(write_node_identity, self._metadata, node_identity))
            await portable.import_schemas(cache, schemas)
            await self._import_metadata()
        has_lost = LOSS[1] in await self._record(partial(self._metadata.cluster_records, LOSS[0]))
        last_run = cache.members[node_id].run_id if node_id in cache.members else None
        if is_replaced := node_identity.is_migrated and last_run not in (
            None,
            *node_identity.run_ids,
        ):
            log.warning("broker %d has run on another data folder since it had this one", node_id)
        # A sole broker that has lost nothing keeps its leader epochs, since no follower can have
        # copied records from its previous run.
        if has_lost or is_replaced or cache.members.keys() - {node_id}:
            await self._step_down(
                has_lost=has_lost or is_replaced, is_new=not node_identity.is_migrated
            )
        node_identity = replace(
            node_identity, is_migrated=True, run_ids=(last_run, registration.run_id)
        )
        await self._record(partial(self._record_joined, node_identity))
        await self._enrol(registration.run_id)
        await cluster.lease.register(registration)

    async def _enrol(self, run_id: UUID) -> None:
        """Create or update this broker's `BrokerRecord`, with its rack and this run's id."""
        members, node_id = self._cache.members, self._cluster.node_id
        rack = self._settings.rack or ("" if self._cluster.is_standalone else socket.gethostname())
        while True:
            member = replace(members.get(node_id, BrokerRecord(rack)), rack=rack, run_id=run_id)
            change = members.change(node_id, member)
            if await self._cache.commit(members.if_unchanged(node_id), [change]):
                return

    async def _update_cluster_identity(self, *, brings_rules: bool) -> bool:
        """Record whether auth is on, and say whether this folder may import its users and ACLs."""
        cache = self._cache
        while True:
            check_auth(cache, old := cache.identity[None], self._settings)
            new = replace(old, has_auth=bool(self._settings.auth))
            if brings_rules and old.rules_from is None and not has_rules(cache):
                new = replace(new, rules_from=cache.folder_id)
            change = cache.identity.change(None, new)
            if new == old or await cache.commit(cache.identity.if_unchanged(None), [change]):
                return new.rules_from == cache.folder_id

    def _require_known_epochs(self) -> None:
        """Raise `StoreBehind` if a local log has a higher leader epoch than the store.

        This detects a restored store even when the folder has no saved image to compare.
        """
        for topic in self._topics.by_name.values():
            for partition in topic.partitions:
                partition_state = self._cache.partition_state((topic.id, partition.index))
                if partition_state and partition_state.leader_epoch < partition.last_epoch:
                    raise StoreBehind(has_older_epoch(topic.name, partition.index))

    def _record_joined(self, node_identity: NodeIdentity) -> None:
        """Save the node identity, and drop the local metadata that the store has taken over."""
        with self._metadata.transaction():
            write_node_identity(self._metadata, node_identity)
            portable.clear(self._metadata)
            self._metadata.change_cluster_records(LOSS[0], {LOSS[1]: None})

    def _require_no_clash(self) -> None:
        specs = self._cache.topics
        own = self._topics.by_name
        if both := sorted(n for n in own.keys() & specs.keys() if specs[n].id != own[n].id):
            raise StartupError(
                f"this data folder and the cluster each have a topic {both[0]!r}; let this folder "
                "begin a new cluster, or join with an empty one and copy the records"
            )

    async def _import_metadata(self) -> None:
        await self._import_users_and_acls()
        await portable.import_settings(self._cache, self._metadata, self._record)
        topics = await self._record(self._metadata.topics)
        await portable.import_topics(self._cache, topics, self._cluster.node_id)
        self._require_no_clash()
        await portable.import_topic_records(self._cache, self._metadata, self._record)
        if count := len(self._topics.by_name):
            log.info("added this folder's %d topic(s) to the metadata store", count)

    async def _import_users_and_acls(self) -> None:
        cache, own = self._cache, dict[tuple[str, str], bytes]()
        for kind in portable.RULE_KINDS:
            records = await self._record(partial(self._metadata.cluster_records, kind))
            own |= {(kind, key): value for key, value in records.items()}
        if await self._update_cluster_identity(brings_rules=bool(own)):
            # Also delete what the folder lacks: an interrupted import may have added a user who has
            # since been removed from the folder.
            keys = own.keys() | {
                key for key in cache.cluster_records if key[0] in portable.RULE_KINDS
            }
            await cache.commit_all(
                [cache.cluster_records.change(key, own.get(key)) for key in sorted(keys)]
            )
        elif own:
            log.info("the cluster has its own users and ACLs, so this folder's are left out")

    async def _step_down(self, *, has_lost: bool, is_new: bool) -> None:
        """Resign what the previous run led, and leave any ISR or ELR whose records may be lost."""
        cache, node_id = self._cache, self._cluster.node_id
        held = {(t.id, p.index): p for t in self._topics.by_name.values() for p in t.partitions}
        while True:
            changes = {}
            for part, old in cache.all_partition_states().items():
                log_end = None
                if part not in held:
                    log_end = ReplicaLogEnd(-1, 0, node_id) if is_new or has_lost else None
                elif has_lost:
                    log_end = ReplicaLogEnd(held[part].last_epoch, held[part].end_offset, node_id)
                if (new := after_restart(old, node_id, log_end)) != old:
                    changes[part] = new
            if not await cache.commit_partition_states(changes, {}):
                return
