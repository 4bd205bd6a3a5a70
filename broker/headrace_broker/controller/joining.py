"""A data folder's way into its cluster, at every start. Any step may be cut short and repeated.

A folder that belongs to no cluster brings its topics and snapshots (`portable.py`). It brings its
users and ACLs only to a cluster that has never had any, or one that was removed could come back.
"""

import logging
import socket
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from headrace_broker.controller.admission import (
    Badge,
    check_auth,
    has_rules,
    read_badge,
    write_badge,
)
from headrace_broker.errors import StartupError
from headrace_broker.metadata import portable
from headrace_broker.metadata.cache import StoreBehind
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.folder_metadata import LOSS, MetadataStore
from headrace_broker.metadata.partition_state import Claim, after_restart
from headrace_broker.metadata.records import Member, Registration
from headrace_broker.metadata.store_image import has_older_epoch
from headrace_broker.metadata.topics import Topics
from headrace_broker.settings import Settings
from headrace_broker.tiers.threads import Offload

log = logging.getLogger(__name__)


class Joining:
    def __init__(
        self,
        cluster: Cluster,
        topics: Topics,
        metadata: MetadataStore,
        record: Offload,
        settings: Settings,
    ) -> None:
        self._cluster = cluster
        self._view = cluster.view
        self._topics = topics
        self._metadata = metadata
        self._record = record
        self._settings = settings

    async def register(self, registration: Registration) -> None:
        """Be reachable by the other brokers, and no more, as a recovery needs."""
        await self._cluster.membership.evict_last_run(registration)
        await self._cluster.membership.register(registration)

    async def join(self, registration: Registration) -> None:
        """Raises `StartupError`, `StoreBehind` or `Unreachable`."""
        cluster, view, node_id = self._cluster, self._view, self._cluster.node_id
        found = await self._record(partial(read_badge, self._metadata))
        badge = found or Badge(cluster.id, node_id, bool(self._settings.etcd), view.folder_id)
        await view.catch_up()
        # First: while that registration stands, a leader could count this broker as in sync.
        await cluster.membership.evict_last_run(registration)
        if badge.has_arrived:
            self._require_known_epochs()
            await self._sign_charter(brings_rules=False)
        else:
            self._require_no_clash()
            await self._record(partial(write_badge, self._metadata, badge))
            await self._bring()
        has_lost = LOSS[1] in await self._record(partial(self._metadata.facts, LOSS[0]))
        last_run = view.members[node_id].run_id if node_id in view.members else None
        if is_replaced := badge.has_arrived and last_run not in (None, *badge.run_ids):
            log.warning("broker %d has run on another data folder since it had this one", node_id)
        # Without a follower to have copied from the last run, that run's epochs can go on.
        if has_lost or is_replaced or view.members.keys() - {node_id}:
            await self._step_down(has_lost=has_lost or is_replaced, is_new=not badge.has_arrived)
        badge = replace(badge, has_arrived=True, run_ids=(last_run, registration.run_id))
        await self._record(partial(self._record_arrival, badge))
        await self._enrol(registration.run_id)
        await cluster.membership.register(registration)

    async def _enrol(self, run_id: UUID) -> None:
        members, node_id = self._view.members, self._cluster.node_id
        rack = self._settings.rack or ("" if self._cluster.is_standalone else socket.gethostname())
        while True:
            member = replace(members.get(node_id, Member(rack)), rack=rack, run_id=run_id)
            change = members.change(node_id, member)
            if await self._view.commit(members.as_seen(node_id), [change]):
                return

    async def _sign_charter(self, *, brings_rules: bool) -> bool:
        """Record whether auth is on, and say whether this folder may bring its users and ACLs."""
        view = self._view
        while True:
            check_auth(view, old := view.charter[None], self._settings)
            new = replace(old, has_auth=bool(self._settings.auth))
            if brings_rules and old.rules_from is None and not has_rules(view):
                new = replace(new, rules_from=view.folder_id)
            change = view.charter.change(None, new)
            if new == old or await view.commit(view.charter.as_seen(None), [change]):
                return new.rules_from == view.folder_id

    def _require_known_epochs(self) -> None:
        """Catch a store that is behind a folder that has no saved image to compare it with."""
        for topic in self._topics.by_name.values():
            for partition in topic.partitions:
                placement = self._view.placement((topic.id, partition.index))
                if placement and placement.leader_epoch < partition.last_epoch:
                    raise StoreBehind(has_older_epoch(topic.name, partition.index))

    def _record_arrival(self, badge: Badge) -> None:
        with self._metadata.transaction():
            write_badge(self._metadata, badge)
            portable.clear(self._metadata)
            self._metadata.change_facts(LOSS[0], {LOSS[1]: None})

    def _require_no_clash(self) -> None:
        specs = self._view.topics
        own = self._topics.by_name
        if both := sorted(n for n in own.keys() & specs.keys() if specs[n].id != own[n].id):
            raise StartupError(
                f"this data folder and the cluster each have a topic {both[0]!r}; let this folder "
                "begin a new cluster, or join with an empty one and copy the records"
            )

    async def _bring(self) -> None:
        await self._bring_rules()
        topics = await self._record(self._metadata.topics)
        await portable.bring_topics(self._view, topics, self._cluster.node_id)
        self._require_no_clash()
        await portable.bring_notes(self._view, self._metadata, self._record)
        if count := len(self._topics.by_name):
            log.info("added this folder's %d topic(s) to the metadata store", count)

    async def _bring_rules(self) -> None:
        view, own = self._view, dict[tuple[str, str], bytes]()
        for kind in portable.RULE_KINDS:
            facts = await self._record(partial(self._metadata.facts, kind))
            own |= {(kind, key): value for key, value in facts.items()}
        if await self._sign_charter(brings_rules=bool(own)):
            # An attempt that was cut short may have brought a user who has been removed since.
            keys = own.keys() | {key for key in view.facts if key[0] in portable.RULE_KINDS}
            await view.commit_all([view.facts.change(key, own.get(key)) for key in sorted(keys)])
        elif own:
            log.info("the cluster has its own users and ACLs, so this folder's are left out")

    async def _step_down(self, *, has_lost: bool, is_new: bool) -> None:
        """Give up whatever the last run led, and any place that rests on records now gone."""
        view, node_id = self._view, self._cluster.node_id
        held = {(t.id, p.index): p for t in self._topics.by_name.values() for p in t.partitions}
        while True:
            changes = {}
            for part, old in view.all_placements().items():
                claim = None
                if part not in held:
                    claim = Claim(-1, 0, node_id) if is_new or has_lost else None
                elif has_lost:
                    claim = Claim(held[part].last_epoch, held[part].end_offset, node_id)
                if (new := after_restart(old, node_id, claim)) != old:
                    changes[part] = new
            if not await view.place(changes, {}):
                return
