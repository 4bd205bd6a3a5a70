"""A data folder's way into its cluster, at every start. Any step may be cut short and repeated.

A folder that a single broker has used brings its topics, snapshots, users and ACLs with it.
"""

import logging
from collections.abc import Callable
from functools import partial
from secrets import token_bytes
from uuid import UUID, uuid4

import msgspec
from msgspec.structs import replace

from headrace_broker.cluster.metadata import LOSS, MEMBER, MetadataStore
from headrace_broker.cluster.placement import Claim, after_restart
from headrace_broker.cluster.records import VERSION, Charter, Member, Registration, TopicSpec
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import Topics
from headrace_broker.cluster.view import View
from headrace_broker.errors import StartupError
from headrace_broker.settings import Settings
from headrace_broker.tiers.threads import Offload

log = logging.getLogger(__name__)

_BROUGHT_FACTS = ("user", "acl")
_BROUGHT_NOTES = ("start", "snapshot", "hold")


class Badge(msgspec.Struct, frozen=True):
    """What a data folder remembers of its cluster."""

    cluster_id: str
    node_id: int
    on_etcd: bool
    folder_id: UUID
    has_arrived: bool = False
    """Until then its topics are its own. From then on, one that the cluster lacks is deleted."""


def read_badge(metadata: MetadataStore) -> Badge | None:
    stored = metadata.facts(MEMBER[0]).get(MEMBER[1])
    return msgspec.json.decode(stored, type=Badge) if stored else None


def check_badge(badge: Badge | None, settings: Settings, *, is_clustered: bool) -> None:
    if badge is None:
        return
    whose = f"{settings.data_dir} holds broker {badge.node_id}'s part of a cluster"
    if not is_clustered or badge.on_etcd != bool(settings.etcd):
        flags = "its --etcd" if badge.on_etcd else "its --shards, and no --etcd"
        raise StartupError(f"{whose}; start it with {flags}")
    if badge.node_id != settings.node_id:
        raise StartupError(f"{whose}, not broker {settings.node_id}'s; correct --node-id")


async def open_charter(view: View, badge: Badge | None, cluster_id: str) -> None:
    """The first broker founds the cluster, under its own id."""
    if badge is None and not view.charter:
        founding = view.charter.change(None, Charter(VERSION, cluster_id, token_bytes()))
        await view.commit(view.charter.as_seen(None), [founding])
    found = view.charter.get(None)
    if badge and (found is None or found.id != badge.cluster_id):
        has = f"cluster {found.id}" if found else "none"
        raise StartupError(
            f"this data folder belongs to cluster {badge.cluster_id}, and the store has {has}; "
            "correct --etcd and etcd_prefix, or restore the store"
        )


class Joining:
    def __init__(
        self, cluster: Cluster, topics: Topics, metadata: MetadataStore, record: Offload
    ) -> None:
        self._cluster = cluster
        self._view = cluster.view
        self._topics = topics
        self._metadata = metadata
        self._record = record

    async def join(
        self, register: Callable[[UUID], Registration], *, rack: str, on_etcd: bool
    ) -> None:
        """Raises `StartupError` or `Unreachable`."""
        cluster, view, node_id = self._cluster, self._view, self._cluster.node_id
        found = await self._record(partial(read_badge, self._metadata))
        badge = found or Badge(cluster.id, node_id, on_etcd, uuid4())
        registration = register(badge.folder_id)
        await view.catch_up()
        # First: while that registration stands, a leader could count this broker as in sync.
        await cluster.membership.evict_last_run(registration)
        if not badge.has_arrived:
            self._require_no_clash()
            await self._save(badge)
            await self._bring()
        has_lost = LOSS[1] in await self._record(partial(self._metadata.facts, LOSS[0]))
        await self._step_down(has_lost=has_lost, is_new=not badge.has_arrived)
        if has_lost or not badge.has_arrived:
            await self._save(replace(badge, has_arrived=True))
            await self._record(partial(self._metadata.change_facts, LOSS[0], {LOSS[1]: None}))
        while (member := view.members.get(node_id)) is None or member.rack != rack:
            change = view.members.change(node_id, replace(member or Member(rack), rack=rack))
            await view.commit(view.members.as_seen(node_id), [change])
        await cluster.membership.register(registration)

    async def _save(self, badge: Badge) -> None:
        change = {MEMBER[1]: msgspec.json.encode(badge)}
        await self._record(partial(self._metadata.change_facts, MEMBER[0], change))

    def _require_no_clash(self) -> None:
        specs = self._view.topics
        own = self._topics.by_name
        if both := sorted(n for n in own.keys() & specs.keys() if specs[n].id != own[n].id):
            raise StartupError(
                f"this data folder and the cluster each have a topic {both[0]!r}; let this folder "
                "begin a new cluster, or join with an empty one and copy the records"
            )

    async def _bring(self) -> None:
        view, metadata, own = self._view, self._metadata, self._topics.by_name
        for name, topic in own.items():
            replicas = ((self._cluster.node_id,),) * len(topic.partitions)
            epoch = topic.partitions[0].leader_epoch
            spec = TopicSpec(topic.id, dict(topic.overrides), replicas, epoch)
            while name not in view.topics:
                await view.commit(view.topics.as_seen(name), [view.topics.change(name, spec)])
        self._require_no_clash()
        changes = []
        for kind in _BROUGHT_FACTS:
            facts = await self._record(partial(metadata.facts, kind))
            new = {(kind, key): value for key, value in facts.items()}
            changes += [view.facts.change(k, v) for k, v in new.items() if k not in view.facts]
        for kind in _BROUGHT_NOTES:
            notes = await self._record(partial(metadata.notes, kind))
            changes += [view.notes.change((id, kind, key), value) for id, key, value in notes]
        await view.commit_all(changes)
        if own:
            log.info("brought %d topic(s) into the cluster", len(own))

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
