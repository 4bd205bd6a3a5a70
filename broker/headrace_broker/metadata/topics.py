"""This broker's local topics: the settings and open partitions of each.

`topic_admin.py` changes a topic in the metadata store, and every broker then applies the change
here (`TopicCatalog.follow`). Every broker has every topic, with an empty log for each partition of
which it holds no replica.

Invariant: a topic has files only after `metadata.db` lists it, and is marked there as deleted
before any of its files is removed.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from headrace.errors import topic_not_found
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.logs import LogManager
from headrace_broker.log.partition import Partition
from headrace_broker.metadata import topic_config
from headrace_broker.metadata.broker_config import DynamicConfig
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.folder_metadata import FolderMetadata, LocalTopic
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    PartitionState,
    TopicIdPartition,
    UncleanElection,
)

log = logging.getLogger(__name__)

OFFSETS_TOPIC, TRANSACTIONS_TOPIC = INTERNAL = ("__consumer_offsets", "__transaction_state")
START = "start"
"""The kind of topic record that holds the log start offset that DeleteRecords has set."""
_DELETED = PartitionState((), NO_LEADER, 0, (), UncleanElection(0))


@dataclass(frozen=True, eq=False)
class Topic:
    """A topic as this broker has it open.

    A change of settings or partition count makes a new `Topic`, which shares the old partitions.
    """

    id: UUID
    name: str
    partitions: list[Partition]
    config: Mapping[str, str]
    """Every setting, defaults included. For `min.insync.replicas`, use `TopicCatalog.config_of`."""
    overrides: Mapping[str, str]

    def partition(self, index: int) -> Partition:
        """Return a partition that this broker leads. Raises `ApiError` for any other."""
        if 0 <= index < len(self.partitions) and self.partitions[index].is_leader:
            return self.partitions[index]
        raise self.partitions[self.part(index)[1]].not_leader_error()

    def replica(self, index: int) -> Partition:
        """As `partition`, but also return a follower replica that may be read."""
        if 0 <= index < len(self.partitions) and self.partitions[index].is_readable_follower:
            return self.partitions[index]
        return self.partition(index)

    def part(self, index: int) -> TopicIdPartition:
        if not 0 <= index < len(self.partitions):
            raise ApiError(
                Code.UNKNOWN_TOPIC_OR_PARTITION, f"topic {self.name!r} has no partition {index}"
            )
        return self.id, index


class TopicCatalog:
    """The topics that this broker has open, by name and by id."""

    def __init__(
        self,
        cache: MetadataCache,
        metadata: FolderMetadata,
        logs: LogManager,
        config: DynamicConfig,
    ) -> None:
        self.by_name: dict[str, Topic] = {}
        self.broker_config = config
        self.partition_count = 0
        self.revisions: dict[str, int] = {}
        """By topic name, the revision of the `TopicSpec` that this broker last applied."""
        self._cache = cache
        self._metadata = metadata
        self._logs = logs
        self._by_id: dict[UUID, Topic] = {}
        self._catalog: dict[str, tuple[UUID, int]] | None = None
        self._deleted: asyncio.Queue[Topic] = asyncio.Queue()
        self._unerased: set[UUID] = set()

    async def load(self) -> None:
        """Open the topics that `metadata.db` lists, and finish erasing the deleted ones."""
        for record in await self._logs.storage.threads.work(self._metadata.topics):
            if record.name is None:
                await self._erase(record.id, record.partitions)
            else:
                self._open(record)

    @property
    def defaults(self) -> dict[str, str]:
        return self.broker_config.topic_defaults

    @property
    def catalog(self) -> Mapping[str, tuple[UUID, int]]:
        """Each topic's id and number of partitions. The mapping is a new object after a change."""
        if self._catalog is None:
            self._catalog = {name: (t.id, len(t.partitions)) for name, t in self.by_name.items()}
        return self._catalog

    def named(self, name: str) -> Topic:
        if topic := self.by_name.get(name):
            return topic
        raise ApiError(Code.UNKNOWN_TOPIC_OR_PARTITION, str(topic_not_found(name, ())))

    def with_id(self, id: UUID | None) -> Topic:
        if id and (topic := self._by_id.get(id)):
            return topic
        raise ApiError(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted, or never existed")

    def find(self, part: TopicIdPartition) -> Partition | None:
        topic = self._by_id.get(part[0])
        return topic.partitions[part[1]] if topic and part[1] < len(topic.partitions) else None

    def partition_state(self, topic: Topic, index: int) -> PartitionState:
        return self._cache.partition_state((topic.id, index)) or _DELETED

    def recorded_start(self, partition: Partition) -> int:
        """Return the log start offset that DeleteRecords has set for a partition, or 0."""
        return int(
            self._cache.topic_records.get((partition.topic_id, START, str(partition.index)), 0)
        )

    def defaults_for(self, name: str, factor: int) -> dict[str, str]:
        """Return the default settings of a topic that has `factor` replicas."""
        usual = self.broker_config.settings.min_insync_replicas
        least = fixed_min_in_sync(name, usual) or topic_config.auto_min_in_sync(factor)
        return self.defaults | {"min.insync.replicas": str(least)}

    def defaults_of(self, topic: Topic) -> dict[str, str]:
        return self.defaults_for(topic.name, len(self.partition_state(topic, 0).replicas))

    def config_of(self, topic: Topic) -> dict[str, str]:
        """Return every setting, with its value in effect."""
        return self.defaults_of(topic) | dict(topic.overrides)

    def outdated(self, name: str) -> Topic | None:
        """Return the local topic of this name if the store has a tombstone for it."""
        topic = self.by_name.get(name)
        return topic if topic and topic.id in self._cache.deleted else None

    async def follow(self, name: str) -> None:
        """Create or update a local topic to match the metadata cache.

        Calls must not overlap. Raises `ApiError`.
        """
        spec, revision = self._cache.topics.get(name), self._cache.topics.revision(name)
        topic = self.by_name.get(name)
        if spec is None or (topic and topic.id != spec.id):
            return
        if spec.id in self._unerased:
            raise ApiError(Code.KAFKA_STORAGE_ERROR, "its earlier files are still being removed")
        kept = topic.partitions if topic else []
        size = max(len(spec.first_replicas), len(kept))
        record = LocalTopic(spec.id, name, size, spec.config, 0)
        if topic is None:
            await self._record(partial(self._metadata.add_topic, record))
            log.info("created topic %s with %d partition(s)", name, size)
            await self._open_in_steps(record, kept)
        elif (size, spec.config) != (len(kept), topic.overrides):
            await self._record(partial(self._metadata.change_topic, record))
            log.info("topic %s has %d partition(s), and %s", name, size, spec.config)
            await self._open_in_steps(record, kept)
        elif topic.config != self.defaults | spec.config:
            self._open(record, kept)
        self.revisions[name] = revision

    async def take_recovered_names(self) -> None:
        """Rename the local topics that a recovery renamed to resolve a clash. Raises `ApiError`."""
        for topic in list(self.by_name.values()):
            if (name := self._cache.names.get(topic.id, topic.name)) != topic.name:
                record = LocalTopic(topic.id, name, len(topic.partitions), topic.overrides, 0)
                await self._record(partial(self._metadata.change_topic, record))
                del self.by_name[topic.name]
                self._open(record, topic.partitions)
                log.warning("another topic is named %s, so this one is now %s", topic.name, name)

    async def erase_deleted(self) -> None:
        """Remove deleted topics' files until cancelled, so that changes of leader need not wait."""
        while True:
            topic = await self._deleted.get()
            await self._erase(topic.id, len(topic.partitions))
            self._unerased.remove(topic.id)

    async def remove(self, topic: Topic) -> None:
        """Close a deleted topic, and queue its files for `erase_deleted`. Raises `ApiError`."""
        await self._record(partial(self._metadata.mark_deleted, topic.id))
        del self.by_name[topic.name], self._by_id[topic.id]
        self.revisions.pop(topic.name, None)
        self._catalog = None
        self.partition_count -= len(topic.partitions)
        self._logs.drop(topic.partitions)
        self._unerased.add(topic.id)
        self._deleted.put_nowait(topic)
        log.info("deleted topic %s", topic.name)

    async def _open_in_steps(self, record: LocalTopic, kept: Sequence[Partition]) -> None:
        config = topic_config.log_config(self.defaults | dict(record.config))
        indexes = range(len(kept), record.partitions)
        await self._logs.prepare(record.id, indexes, config, record.leader_epoch)
        self._open(record, kept)

    def _open(self, record: LocalTopic, kept: Sequence[Partition] = ()) -> None:
        """Open a topic's partitions beyond `kept`, and apply its settings to all of them.

        New partitions serve no client until the replica manager makes this broker their leader.
        """
        assert record.name is not None
        config = self.defaults | dict(record.config)
        log_config = topic_config.log_config(config)
        if record.name in INTERNAL:
            self._logs.storage.pool.reserved_topics.add(record.id)
        for partition in kept:
            partition.configure(log_config)
        added = [
            self._logs.open(record.id, index, log_config, record.leader_epoch)
            for index in range(len(kept), record.partitions)
        ]
        for partition in added:
            partition.is_leader, partition.high_watermark = False, partition.log_start_offset
        topic = Topic(record.id, record.name, [*kept, *added], config, record.config)
        self.by_name[topic.name] = self._by_id[topic.id] = topic
        self._catalog = None
        self.partition_count += len(added)

    async def _erase(self, topic_id: UUID, partitions: int) -> None:
        try:
            await self._logs.erase(topic_id, partitions)
            await self._logs.storage.record(partial(self._metadata.forget, topic_id))
        except OSError as error:
            log.error("cannot remove a deleted topic's files (%s); the next start will", error)

    async def _record(self, change: Callable[[], None]) -> None:
        try:
            await self._logs.storage.record(change)
        except OSError as error:
            raise ApiError(Code.KAFKA_STORAGE_ERROR, f"cannot record it: {error}") from error


def fixed_min_in_sync(name: str, usual: int | None) -> int | None:
    """Return a topic's default `min.insync.replicas`, or None if its replica count decides."""
    if name == TRANSACTIONS_TOPIC and usual == 1:
        # Kafka also gives this topic its own minimum: losing a commit or abort decision could
        # leave a transaction partly committed.
        return None
    return usual
