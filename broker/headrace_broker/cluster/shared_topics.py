"""The topics of a cluster.

The cluster's store decides, and each broker then makes the same change to its own records. Every
broker has every topic, and an empty stand-in for each partition that it does not hold.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace_broker.cluster.assignment import Replicas, spread
from headrace_broker.cluster.metadata import MetadataStore, TopicRecord
from headrace_broker.cluster.placement import NOBODY, Loss, Placement
from headrace_broker.cluster.policies import default_factor, internal_factor
from headrace_broker.cluster.records import TopicSpec, unwatched
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import INTERNAL, START, Edit, Topic, Topics, require_external
from headrace_broker.errors import Code, Refused
from headrace_broker.log.logs import Logs
from headrace_broker.log.partition import Partition
from headrace_broker.settings import Settings
from headrace_broker.stores.store import ABSENT, MAX_CHANGE_BYTES, Delete

log = logging.getLogger(__name__)

_GONE = Placement((), NOBODY, 0, (), Loss(0))
_KEPT_TOMBSTONES = 1000


class _Overtaken(Exception):
    """Another broker changed the topic first."""


class SharedTopics(Topics):
    are_shared = True

    def __init__(
        self, metadata: MetadataStore, logs: Logs, settings: Settings, cluster: Cluster
    ) -> None:
        super().__init__(metadata, logs, settings)
        self._cluster = cluster
        self._view = cluster.view
        self._revisions: dict[str, int] = {}
        """Of the specs that the topics here were made from."""
        self._deleted: asyncio.Queue[Topic] = asyncio.Queue()
        self._unerased: set[UUID] = set()

    @property
    def revision(self) -> int:
        return self._view.revision

    def placement(self, topic: Topic, index: int) -> Placement:
        return self._view.placement((topic.id, index)) or _GONE

    async def catch_up(self) -> None:
        await self._cluster.catch_up()

    @property
    def default_factor(self) -> int:
        return default_factor(self._view, self._settings)

    def check_factor(self, factor: int | None) -> int:
        self._view.require_writable()  # During a recovery the members are not known yet.
        wanted = self.default_factor if factor is None else factor
        count = len(self._racks(wanted))
        if not 0 < wanted <= count:
            raise Refused(
                Code.INVALID_REPLICATION_FACTOR,
                f"{count} broker(s) cannot hold {wanted} replicas; ask for 1 to {count}",
            )
        return wanted

    def check_replicas(self, assigned: Sequence[Replicas]) -> None:
        for replicas in assigned:
            if not replicas or len(self._view.members.keys() & replicas) != len(replicas):
                known = ", ".join(map(str, sorted(self._view.members)))
                cause = f"{list(replicas)} is not a list of distinct brokers; there are {known}"
                raise Refused(Code.INVALID_REPLICA_ASSIGNMENT, cause)
        if len({len(replicas) for replicas in assigned}) > 1:
            cause = "each partition needs the same number of replicas"
            raise Refused(Code.INVALID_REPLICA_ASSIGNMENT, cause)

    def _racks(self, factor: int) -> dict[int, str]:
        """Return the brokers that are up or, if they are too few, also those that are down."""
        if len(usable := self._view.usable_racks()) >= factor:
            return usable
        return {id: each.rack for id, each in self._view.members.items() if not each.is_draining}

    def _spread(self, count: int, factor: int | None) -> tuple[Replicas, ...]:
        factor = self.check_factor(factor)
        return tuple(spread(count, factor, self._racks(factor), start=self._partition_count))

    async def _add(
        self, record: TopicRecord, factor: int | None, assigned: Sequence[Replicas] | None
    ) -> None:
        assert record.name is not None
        is_default = factor is None and not assigned
        if record.name in INTERNAL:
            factor = min(internal_factor(self._settings), len(self._view.usable_racks())) or None
        replicas = tuple(assigned or self._spread(record.partitions, factor))
        spec = TopicSpec(record.id, dict(record.config), replicas, has_default_factor=is_default)
        try:
            await self._put(record.name, spec, ABSENT)
        except _Overtaken:
            raise Refused(
                Code.TOPIC_ALREADY_EXISTS, f"topic {record.name!r} already exists"
            ) from None

    async def grow(
        self, name: str, partitions: int, assigned: Sequence[Replicas] | None = None
    ) -> None:
        await self._until_first(partial(super().grow, name, partitions, assigned))

    async def alter(self, name: str, edit: Edit, *, validate_only: bool) -> None:
        await self._until_first(partial(super().alter, name, edit, validate_only=validate_only))

    async def delete(self, topic: Topic) -> None:
        require_external(topic.name)
        await self._until_first(partial(self._delete, topic))

    async def _until_first(self, change: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._cluster.catch_up()
            with suppress(_Overtaken):
                return await change()

    async def _change(
        self,
        topic: Topic,
        partitions: int,
        overrides: Mapping[str, str],
        assigned: Sequence[Replicas] | None = None,
    ) -> None:
        spec, added = self._spec_of(topic), tuple(assigned or ())
        if added and len(added[0]) < self.default_factor:
            spec = replace(spec, has_default_factor=False)
        if (count := partitions - len(topic.partitions)) and not added:
            first = self.placement(topic, 0)
            added = self._spread(count, len(first.target or first.replicas))
        new = replace(spec, config=dict(overrides), first_replicas=spec.first_replicas + added)
        await self._put(topic.name, new, self._revisions[topic.name])

    def _spec_of(self, topic: Topic) -> TopicSpec:
        if self._view.topics.revision(topic.name) != self._revisions.get(topic.name):
            raise _Overtaken
        return self._view.topics[topic.name]

    async def _put(self, name: str, spec: TopicSpec, revision: int) -> None:
        if len(msgspec.json.encode(spec)) + len(self._view.topics.path(name)) > MAX_CHANGE_BYTES:
            raise Refused(Code.INVALID_PARTITIONS, "that is too many replicas for one topic")
        topics = self._view.topics
        is_made = await self._view.commit(
            {topics.path(name): revision}, [topics.change(name, spec)]
        )
        await self._cluster.publish()
        if not is_made:
            raise _Overtaken

    async def _delete(self, topic: Topic) -> None:
        view = self._view
        self._spec_of(self.with_id(topic.id))
        of_topic = (view.placements.prefix(topic.id), view.notes.prefix(topic.id))
        changes = [Delete(prefix, is_prefix=True) for prefix in (*of_topic, unwatched(topic.id))]
        deletion = view.topics.change(topic.name, None)
        tombstone = view.deleted.change(topic.id, topic.name.encode())
        if not await view.commit(view.topics.as_seen(topic.name), [deletion, tombstone, *changes]):
            raise _Overtaken
        old = sorted(view.deleted, key=view.deleted.revision)[:-_KEPT_TOMBSTONES]
        # Only once every member has deleted those topics, or one would find the store behind it.
        if await self._cluster.publish() >= view.members.keys():
            await view.commit_all([view.deleted.change(topic_id, None) for topic_id in old])

    async def _record_start(self, partition: Partition, offset: int) -> None:
        note = (partition.topic_id, START, str(partition.index))
        await self._view.commit_all([self._view.notes.change(note, b"%d" % offset)])

    def recorded_start(self, partition: Partition) -> int:
        return int(self._view.notes.get((partition.topic_id, START, str(partition.index)), 0))

    def _open(self, record: TopicRecord, kept: Sequence[Partition] = ()) -> Topic:
        topic = super()._open(record, kept)
        for partition in topic.partitions[len(kept) :]:
            partition.is_led, partition.high_watermark = False, partition.start_offset
        return topic

    def outdated(self, name: str) -> Topic | None:
        """Return a topic that is still here, if the store has a tombstone for it."""
        topic = self.by_name.get(name)
        return topic if topic and topic.id in self._view.deleted else None

    async def take_recovered_names(self) -> None:
        """Rename the topics that lost their names to others in a recovery. Raises `Refused`."""
        for topic in list(self.by_name.values()):
            if (name := self._view.names.get(topic.id, topic.name)) != topic.name:
                record = TopicRecord(topic.id, name, len(topic.partitions), topic.overrides, 0)
                await self._record(partial(self._metadata.change_topic, record))
                del self.by_name[topic.name]
                self._open(record, topic.partitions)
                log.warning("another topic is named %s, so this one is now %s", topic.name, name)

    async def erase_deleted(self) -> None:
        """Remove deleted topics' files, until cancelled. Changes of leader do not wait for this."""
        while True:
            topic = await self._deleted.get()
            await self._erase(topic.id, len(topic.partitions))
            self._unerased.remove(topic.id)

    async def follow(self, name: str) -> None:
        """Make a topic here as the view has it. One caller at a time. Raises `Refused`."""
        if topic := self.outdated(name):
            await self._remove(topic)
            self._revisions.pop(name, None)
            self._unerased.add(topic.id)
            self._deleted.put_nowait(topic)
        spec, revision = self._view.topics.get(name), self._view.topics.revision(name)
        topic = self.by_name.get(name)
        if spec is None or (topic and topic.id != spec.id):
            return
        if spec.id in self._unerased:
            raise Refused(Code.KAFKA_STORAGE_ERROR, "its earlier files are still being removed")
        size = len(spec.first_replicas)
        if topic is None:
            await super()._add(TopicRecord(spec.id, name, size, spec.config, 0), None, None)
        elif (size, spec.config) != (len(topic.partitions), topic.overrides):
            await super()._change(topic, max(size, len(topic.partitions)), spec.config)
        self._revisions[name] = revision
