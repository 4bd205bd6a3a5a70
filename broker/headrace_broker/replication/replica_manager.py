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
from headrace_broker.errors import Refused, warn_seldom
from headrace_broker.log.logs import Logs
from headrace_broker.log.partition import Partition
from headrace_broker.log.truncation import link_into_removed
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import NOBODY, Part, Placement, Policy
from headrace_broker.metadata.policies import policy_of
from headrace_broker.metadata.topics import Topic, Topics
from headrace_broker.replication.fetcher import Copy, Fetcher
from headrace_broker.replication.isr_tracker import Followers
from headrace_broker.replication.leader_replicas import Leading
from headrace_broker.settings import Settings
from headrace_broker.tasks import uninterrupted

log = logging.getLogger(__name__)

_RETRY_S = 0.1
_PARTS_PER_STEP = 256
"""How many roles change between two turns of the event loop."""


class Coordinator(Protocol):
    """The owner of an internal topic."""

    async def take(self, partition: Partition) -> None:
        """Load a partition that is now led here, and serve its keys. Raises `Refused`."""

    def drop(self, partition: Partition) -> None: ...


class Roles:
    def __init__(
        self,
        cluster: Cluster,
        topics: Topics,
        logs: Logs,
        settings: Settings,
        coordinators: Mapping[str, Coordinator],
    ) -> None:
        self._cluster = cluster
        self._view = view = cluster.view
        self._topics = topics
        self._logs = logs
        self._settings = settings
        self._coordinators = coordinators
        self._leading = Leading(cluster, settings, self._serve)
        self._led: dict[Part, Partition] = {}
        self._copies: dict[Part, Copy] = {}
        self._fetchers: dict[tuple[int, bool], Fetcher] = {}
        self._cutting: set[Part] = set()
        self._loading: dict[Part, tuple[asyncio.Task[None], asyncio.Event]] = {}
        """The loads of coordinators' partitions, each with whether its first try has ended."""
        self._stale_topics: dict[str, None] = {}
        self._stale_parts: set[Part] = set()
        self._has_work = asyncio.Event()
        view.topics.observers.append(lambda names: self._note(names=names))
        view.placements.observers.append(lambda parts: self._note(parts=parts))
        view.members.observers.append(
            lambda _: self._note(names=filter(view.topics.get, coordinators))
        )

    def _note(self, *, names: Iterable[str] = (), parts: Iterable[Part] = ()) -> None:
        self._stale_topics |= dict.fromkeys(names)
        self._stale_parts.update(parts)
        self._cluster.is_settled.clear()
        self._has_work.set()

    async def run(self) -> None:
        self._note(names=[*self._topics.by_name, *self._view.topics])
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
            except Refused as refusal:
                warn_seldom(f"cannot do as the cluster has with topic {name!r}: {refusal}")
                await asyncio.sleep(_RETRY_S)
                self._note(names=[name])
                return
            self._stale_parts.update(self._view.parts([name]))

    async def _remove(self, topic: Topic) -> None:
        try:
            await self._topics.remove(topic)
        finally:  # Afterwards, so that waiting clients are told of the deletion, not of a move.
            for partition in topic.partitions:
                self._give_up((topic.id, partition.index))

    def _act(self, part: Part) -> None:
        placement, node_id = self._view.placement(part), self._cluster.node_id
        partition = self._topics.find(part)
        if placement is None or partition is None:
            self._give_up(part)
            return
        if part in self._cutting:
            return
        if part in self._led and partition.leader_epoch == placement.leader_epoch:
            if followers := self._leading.led.get(part):
                followers.place(placement, *self._terms(part), now=monotonic())
            elif len(placement.holders) > 1:
                self._track_followers(partition, placement)
            return
        copy, is_holder = self._copies.get(part), node_id in placement.holders
        if copy and copy.leader_epoch == placement.leader_epoch and is_holder:
            self._fetcher(copy).keep(copy)
            return
        self._give_up(part)
        partition.leader_epoch = placement.leader_epoch
        partition.loss_epoch = placement.loss.leader_epoch
        if placement.leader == node_id:
            self._lead(partition, placement)
        elif node_id in placement.diverged and partition.end_offset:
            self._cut(partition, 0, True, set_aside=True)
        elif not is_holder:
            if partition.end_offset:
                self._cut(partition, 0, True)
        elif placement.leader != NOBODY:
            copy = self._copies[part] = Copy(partition, placement.leader, placement.leader_epoch)
            self._fetcher(copy).keep(copy)

    def _terms(self, part: Part) -> tuple[int, Policy]:
        return self._view.placements.revision(part), policy_of(self._view, part[0], self._settings)

    def _fetcher(self, copy: Copy) -> Fetcher:
        """The internal topics have their own, since the other stops while it waits for a block."""
        storage = self._logs.storage
        key = (copy.leader, copy.partition.topic_id in storage.pool.reserved_topics)
        if key not in self._fetchers:
            self._fetchers[key] = Fetcher(copy.leader, self._cluster, storage, self._cut)
            self._tasks.create_task(self._fetchers[key].run())
        return self._fetchers[key]

    def _lead(self, partition: Partition, placement: Placement) -> None:
        start_offset = min(self._topics.recorded_start(partition), partition.end_offset)
        partition.start_offset = max(partition.start_offset, start_offset)
        self._led[partition.topic_id, partition.index] = partition
        if len(placement.holders) == 1 and partition.is_durable(partition.end_offset):
            partition.expose(partition.end_offset)
        else:
            partition.expose(partition.start_offset)
            self._track_followers(partition, placement)
        self._serve(partition, True)

    def _track_followers(self, partition: Partition, placement: Placement) -> None:
        terms = self._terms((partition.topic_id, partition.index))
        followers = partition.replicas = Followers(partition, placement, *terms, now=monotonic())
        self._leading.add(followers)
        partition.expose_when_due(partition.end_offset)

    def _give_up(self, part: Part) -> None:
        if copy := self._copies.pop(part, None):
            self._fetcher(copy).drop(copy)
        if partition := self._led.pop(part, None):
            self._leading.remove(part)
            partition.replicas = None
            self._serve(partition, False)

    def _serve(self, partition: Partition, is_led: bool) -> None:
        """Let clients at a partition, or turn them away."""
        part = (partition.topic_id, partition.index)
        partition.is_led = is_led
        partition.producers.admitted.clear()
        if coordinator := self._coordinators.get(self._view.names.get(partition.topic_id, "")):
            if loading := self._loading.pop(part, None):
                loading[0].cancel()
                loading[1].set()
            coordinator.drop(partition)
            if is_led:
                load = _load(coordinator, partition, has_tried := asyncio.Event())
                self._loading[part] = self._tasks.create_task(load), has_tried
        partition.expose(0)

    def _cut(
        self, partition: Partition, offset: int, restart: bool, *, set_aside: bool = False
    ) -> None:
        part = (partition.topic_id, partition.index)
        if copy := self._copies.get(part):
            self._fetcher(copy).drop(copy)
        self._cutting.add(part)
        self._tasks.create_task(self._shorten(partition, offset, restart, set_aside))

    async def _shorten(
        self, partition: Partition, offset: int, restart: bool, set_aside: bool
    ) -> None:
        part, end_offset = (partition.topic_id, partition.index), partition.end_offset
        where = f"{self._view.names.get(partition.topic_id)}-{partition.index}"
        try:
            if set_aside:
                folder = await link_into_removed(self._logs.storage, partition)
                log.error(
                    "this copy of %s has diverged from the leader's; it is kept in %s",
                    where,
                    folder,
                )
            if not partition.segments[0].base_offset == offset == end_offset:
                await uninterrupted(self._logs.cut(partition, offset, restart=restart))
                verb = "emptied" if restart else "shortened"
                log.info("%s this copy of %s, from end %d to %d", verb, where, end_offset, offset)
        except Refused as refusal:
            warn_seldom(f"cannot shorten this copy of {where}: {refusal}")
            await asyncio.sleep(_RETRY_S)
        self._cutting.remove(part)
        self._note(parts=[part])


async def _load(coordinator: Coordinator, partition: Partition, has_tried: asyncio.Event) -> None:
    while True:
        try:
            await partition.replicated()
            await coordinator.take(partition)
            has_tried.set()
            return
        except Refused as refusal:
            warn_seldom(f"cannot load a coordinator's partition yet: {refusal}")
        has_tried.set()
        coordinator.drop(partition)
        await asyncio.sleep(_RETRY_S)
