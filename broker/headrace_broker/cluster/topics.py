"""The topics that exist.

The metadata store decides: a topic has files only after it is recorded, and is recorded as deleted
before any of them go.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from uuid import UUID, uuid4

from headrace.errors import InvalidArgument, topic_not_found
from headrace.names import check_topic_name
from headrace_broker.cluster import topic_config
from headrace_broker.cluster.metadata import MetadataStore, TopicRecord
from headrace_broker.errors import Code, Refused
from headrace_broker.log.logs import Logs
from headrace_broker.log.partition import Partition
from headrace_broker.settings import MAX_PARTITIONS, Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Topic:
    id: UUID
    name: str
    partitions: list[Partition]
    config: Mapping[str, str]
    """Every setting, with its value in effect."""
    overrides: Mapping[str, str]

    def partition(self, index: int) -> Partition:
        if not 0 <= index < len(self.partitions):
            raise Refused(
                Code.UNKNOWN_TOPIC_OR_PARTITION, f"topic {self.name!r} has no partition {index}"
            )
        return self.partitions[index]


class Topics:
    def __init__(self, metadata: MetadataStore, logs: Logs, settings: Settings) -> None:
        self.by_name: dict[str, Topic] = {}
        self.defaults = topic_config.defaults(settings)
        self.frozen = False
        """Set at a stop, so that it need not wait for a request that changes many topics."""
        self._partition_count = 0
        self._by_id: dict[UUID, Topic] = {}
        self._metadata = metadata
        self._logs = logs
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        for record in await self._logs.storage.threads.work(self._metadata.topics):
            if record.name is None:
                await self._erase(record.id, record.partitions)
            else:
                self._open(record)

    def named(self, name: str) -> Topic:
        if topic := self.by_name.get(name):
            return topic
        raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, str(topic_not_found(name, ())))

    def with_id(self, id: UUID | None) -> Topic:
        if id and (topic := self._by_id.get(id)):
            return topic
        raise Refused(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted, or never existed")

    def check_new(
        self, name: str, partitions: int, config: Mapping[str, str | None]
    ) -> dict[str, str]:
        """Return the topic's settings as they would be stored. Raises `Refused`."""
        check_name(name)
        if name in self.by_name:
            raise Refused(Code.TOPIC_ALREADY_EXISTS, f"topic {name!r} already exists")
        room = MAX_PARTITIONS - self._partition_count
        if not 1 <= partitions <= room:
            raise Refused(
                Code.INVALID_PARTITIONS,
                f"a topic cannot have {partitions} partitions; use from 1 to {room}",
            )
        return topic_config.checked(config)

    async def create(self, name: str, partitions: int, config: Mapping[str, str | None]) -> Topic:
        """Raises `Refused`. It must not be cancelled, or the store and this could disagree."""
        async with self._changing:
            overrides = self.check_new(name, partitions, config)
            record = TopicRecord(uuid4(), name, partitions, overrides, leader_epoch=0)
            await self._record(partial(self._metadata.add_topic, record))
            log.info("created topic %s with %d partition(s)", name, partitions)
            return self._open(record)

    async def delete(self, topic: Topic) -> None:
        """Raises `Refused`. It must not be cancelled."""
        async with self._changing:
            self.with_id(topic.id)
            await self._record(partial(self._metadata.mark_deleted, topic.id))
            del self.by_name[topic.name], self._by_id[topic.id]
            self._partition_count -= len(topic.partitions)
            self._logs.drop(topic.partitions)
            log.info("deleted topic %s", topic.name)
        await self._erase(topic.id, len(topic.partitions))

    def _open(self, record: TopicRecord) -> Topic:
        assert record.name is not None
        config = self.defaults | dict(record.config)
        log_config = topic_config.log_config(config)
        partitions = [
            self._logs.open(record.id, index, log_config, record.leader_epoch)
            for index in range(record.partitions)
        ]
        topic = Topic(record.id, record.name, partitions, config, record.config)
        self.by_name[topic.name] = self._by_id[topic.id] = topic
        self._partition_count += len(partitions)
        return topic

    async def _erase(self, topic_id: UUID, partitions: int) -> None:
        try:
            await self._logs.erase(topic_id, partitions)
            await self._logs.storage.threads.work(partial(self._metadata.forget, topic_id))
        except OSError as error:
            log.error("cannot remove a deleted topic's files (%s); the next start will", error)

    async def _record(self, change: Callable[[], None]) -> None:
        if self.frozen:
            raise Refused(Code.KAFKA_STORAGE_ERROR, "the broker is stopping")
        try:
            await self._logs.storage.threads.work(change)
        except OSError as error:
            raise Refused(Code.KAFKA_STORAGE_ERROR, f"cannot record it: {error}") from error


def check_name(name: str) -> None:
    try:
        check_topic_name(name)
    except InvalidArgument as error:
        raise Refused(Code.INVALID_TOPIC, str(error)) from None
