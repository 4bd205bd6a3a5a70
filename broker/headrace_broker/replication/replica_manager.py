"""What this broker is to each partition: its leader, a follower, or nothing.

Invariants:
- A partition has one writer: clients, one fetcher, or a cut. A new role waits for a cut to end.
- A role is taken only under a placement that the data folder has saved (`saved_image.py`).
- A coordinator's state is dropped in the same step as the leadership that it came from.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import Protocol

from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, warn_seldom
from headrace_broker.log.logs import LogManager
from headrace_broker.log.partition import Partition
from headrace_broker.log.truncation import link_into_removed
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    IsrPolicy,
    PartitionState,
    TopicIdPartition,
)
from headrace_broker.metadata.policies import policy_of
from headrace_broker.metadata.topics import Topic, TopicCatalog
from headrace_broker.replication.fetcher import FollowerReplica, ReplicaFetcher
from headrace_broker.replication.isr_tracker import IsrTracker
from headrace_broker.replication.leader_replicas import LeaderReplicas
from headrace_broker.settings import Settings
from headrace_broker.tasks import uninterrupted

log = logging.getLogger(__name__)

_RETRY_S = 0.1
_PARTS_PER_STEP = 256
"""How many roles change between two turns of the event loop."""


class PartitionListener(Protocol):
    """The owner of an internal topic."""

    async def on_election(self, partition: Partition) -> None:
        """Load a partition that is now led here, and serve its keys. Raises `ApiError`."""

    def on_resignation(self, partition: Partition) -> None: ...


class ReplicaManager:
    def __init__(
        self,
        cluster: Cluster,
        topics: TopicCatalog,
        logs: LogManager,
        settings: Settings,
        coordinators: Mapping[str, PartitionListener],
    ) -> None:
        self._cluster = cluster
        self._cache = cache = cluster.cache
        self._topics = topics
        self._logs = logs
        self._settings = settings
        self._coordinators = coordinators
        self._leading = LeaderReplicas(cluster, settings, self._serve)
        self._led: dict[TopicIdPartition, Partition] = {}
        self._copies: dict[TopicIdPartition, FollowerReplica] = {}
        self._fetchers: dict[tuple[int, bool], ReplicaFetcher] = {}
        self._truncating: set[TopicIdPartition] = set()
        self._loading: dict[TopicIdPartition, tuple[asyncio.Task[None], asyncio.Event]] = {}
        """The loads of coordinators' partitions, each with whether its first try has ended."""
        self._stale_topics: dict[str, None] = {}
        self._stale_parts: set[TopicIdPartition] = set()
        self._has_work = asyncio.Event()
        cache.topics.observers.append(lambda names: self._note(names=names))
        cache.partition_states.observers.append(lambda parts: self._note(parts=parts))
        cache.members.observers.append(
            lambda _: self._note(names=filter(cache.topics.get, coordinators))
        )

    def _note(self, *, names: Iterable[str] = (), parts: Iterable[TopicIdPartition] = ()) -> None:
        self._stale_topics |= dict.fromkeys(names)
        self._stale_parts.update(parts)
        self._cluster.is_settled.clear()
        self._has_work.set()

    async def run(self) -> None:
        self._note(names=[*self._topics.by_name, *self._cache.topics])
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._leading.run())
            self._tasks.create_task(self._topics.erase_deleted())
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                await self._follow_topics()
                parts, self._stale_parts = self._stale_parts, set()
                await self._cluster.saver.flush()
                for count, part in enumerate(parts, 1):
                    # A placement that has changed again may be unsaved, and waits its turn.
                    if part not in self._stale_parts:
                        self._act(part)
                    if count % _PARTS_PER_STEP == 0:
                        await asyncio.sleep(0)
                # So that a request that made an internal topic finds its coordinator ready.
                for part in parts & self._loading.keys():
                    if part in self._loading and self._led[part].end_offset == 0:
                        await self._loading[part][1].wait()
                if not (self._stale_topics or self._stale_parts):
                    self._cluster.is_settled.set()

    async def coordinators_loaded(self) -> None:
        """Wait until each internal partition that is led here has loaded, or has failed to once."""
        for _, has_tried in list(self._loading.values()):
            await has_tried.wait()

    async def _follow_topics(self) -> None:
        for name in list(self._stale_topics):
            del self._stale_topics[name]
            try:
                if gone := self._topics.outdated(name):
                    await self._remove(gone)
                await self._topics.follow(name)
            except ApiError as refusal:
                warn_seldom(f"cannot do as the cluster has with topic {name!r}: {refusal}")
                await asyncio.sleep(_RETRY_S)
                self._note(names=[name])
                return
            self._stale_parts.update(self._cache.parts([name]))

    async def _remove(self, topic: Topic) -> None:
        try:
            await self._topics.remove(topic)
        finally:  # Afterwards, so that waiting clients are told of the deletion, not of a move.
            for partition in topic.partitions:
                self._give_up((topic.id, partition.index))

    def _act(self, part: TopicIdPartition) -> None:
        partition_state, node_id = self._cache.partition_state(part), self._cluster.node_id
        partition = self._topics.find(part)
        if partition_state is None or partition is None:
            self._give_up(part)
            return
        if part in self._truncating:
            return
        if part in self._led and partition.leader_epoch == partition_state.leader_epoch:
            if followers := self._leading.led.get(part):
                followers.place(partition_state, *self._terms(part), now=monotonic())
            elif len(partition_state.all_replicas) > 1:
                self._track_followers(partition, partition_state)
            return
        copy, is_holder = self._copies.get(part), node_id in partition_state.all_replicas
        if copy and copy.leader_epoch == partition_state.leader_epoch and is_holder:
            self._fetcher(copy).keep(copy)
            return
        self._give_up(part)
        partition.leader_epoch = partition_state.leader_epoch
        partition.loss_epoch = partition_state.loss.leader_epoch
        if partition_state.leader == node_id:
            self._lead(partition, partition_state)
        elif node_id in partition_state.diverged and partition.end_offset:
            self._truncate(partition, 0, True, set_aside=True)
        elif not is_holder:
            if partition.end_offset:
                self._truncate(partition, 0, True)
        elif partition_state.leader != NO_LEADER:
            copy = self._copies[part] = FollowerReplica(
                partition, partition_state.leader, partition_state.leader_epoch
            )
            self._fetcher(copy).keep(copy)

    def _terms(self, part: TopicIdPartition) -> tuple[int, IsrPolicy]:
        return self._cache.partition_states.revision(part), policy_of(
            self._cache, part[0], self._settings
        )

    def _fetcher(self, copy: FollowerReplica) -> ReplicaFetcher:
        """The internal topics have their own, since the other stops while it waits for a block."""
        storage = self._logs.storage
        key = (copy.leader, copy.partition.topic_id in storage.pool.reserved_topics)
        if key not in self._fetchers:
            self._fetchers[key] = ReplicaFetcher(
                copy.leader, self._cluster, storage, self._truncate
            )
            self._tasks.create_task(self._fetchers[key].run())
        return self._fetchers[key]

    def _lead(self, partition: Partition, partition_state: PartitionState) -> None:
        start_offset = min(self._topics.recorded_start(partition), partition.end_offset)
        partition.log_start_offset = max(partition.log_start_offset, start_offset)
        self._led[partition.topic_id, partition.index] = partition
        if len(partition_state.all_replicas) == 1 and partition.is_durable(partition.end_offset):
            partition.advance_high_watermark(partition.end_offset)
        else:
            partition.advance_high_watermark(partition.log_start_offset)
            self._track_followers(partition, partition_state)
        self._serve(partition, True)

    def _track_followers(self, partition: Partition, partition_state: PartitionState) -> None:
        terms = self._terms((partition.topic_id, partition.index))
        followers = partition.followers = IsrTracker(
            partition, partition_state, *terms, now=monotonic()
        )
        self._leading.add(followers)
        partition.advance_when_stored(partition.end_offset)

    def _give_up(self, part: TopicIdPartition) -> None:
        if copy := self._copies.pop(part, None):
            self._fetcher(copy).drop(copy)
        if partition := self._led.pop(part, None):
            self._leading.remove(part)
            partition.followers = None
            self._serve(partition, False)

    def _serve(self, partition: Partition, is_leader: bool) -> None:
        """Let clients at a partition, or turn them away."""
        part = (partition.topic_id, partition.index)
        partition.is_leader = is_leader
        partition.producers.admitted.clear()
        if coordinator := self._coordinators.get(self._cache.names.get(partition.topic_id, "")):
            if loading := self._loading.pop(part, None):
                loading[0].cancel()
                loading[1].set()
            coordinator.on_resignation(partition)
            if is_leader:
                load = _load(coordinator, partition, has_tried := asyncio.Event())
                self._loading[part] = self._tasks.create_task(load), has_tried
        partition.advance_high_watermark(0)

    def _truncate(
        self, partition: Partition, offset: int, restart: bool, *, set_aside: bool = False
    ) -> None:
        part = (partition.topic_id, partition.index)
        if copy := self._copies.get(part):
            self._fetcher(copy).drop(copy)
        self._truncating.add(part)
        self._tasks.create_task(self._run_truncation(partition, offset, restart, set_aside))

    async def _run_truncation(
        self, partition: Partition, offset: int, restart: bool, set_aside: bool
    ) -> None:
        part, end_offset = (partition.topic_id, partition.index), partition.end_offset
        where = f"{self._cache.names.get(partition.topic_id)}-{partition.index}"
        try:
            if set_aside:
                folder = await link_into_removed(self._logs.storage, partition)
                log.error(
                    "this copy of %s has diverged from the leader's; it is kept in %s",
                    where,
                    folder,
                )
            if not partition.segments[0].base_offset == offset == end_offset:
                await uninterrupted(self._logs.truncate_to(partition, offset, restart=restart))
                verb = "emptied" if restart else "shortened"
                log.info("%s this copy of %s, from end %d to %d", verb, where, end_offset, offset)
        except ApiError as refusal:
            warn_seldom(f"cannot shorten this copy of {where}: {refusal}")
            await asyncio.sleep(_RETRY_S)
        self._truncating.remove(part)
        self._note(parts=[part])


async def _load(
    coordinator: PartitionListener, partition: Partition, has_tried: asyncio.Event
) -> None:
    while True:
        try:
            await partition.replicated()
            await coordinator.on_election(partition)
            has_tried.set()
            return
        except ApiError as refusal:
            warn_seldom(f"cannot load a coordinator's partition yet: {refusal}")
        has_tried.set()
        coordinator.on_resignation(partition)
        await asyncio.sleep(_RETRY_S)
