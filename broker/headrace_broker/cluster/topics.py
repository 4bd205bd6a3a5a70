"""The topics that exist.

The metadata store decides: a topic has files only after it is recorded, and is recorded as deleted
before any of them go.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID, uuid4

from headrace.errors import InvalidArgument, topic_not_found
from headrace.names import check_topic_name
from headrace.units import MIB
from headrace_broker.cluster import topic_config
from headrace_broker.cluster.assignment import Replicas
from headrace_broker.cluster.metadata import MetadataStore, TopicRecord
from headrace_broker.cluster.placement import Part, Placement, first_placement
from headrace_broker.errors import Code, Refused
from headrace_broker.log.logs import Logs
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.settings import MAX_PARTITIONS, Settings

log = logging.getLogger(__name__)

OFFSETS_TOPIC, TRANSACTIONS_TOPIC = INTERNAL = ("__consumer_offsets", "__transaction_state")
INTERNAL_PARTITIONS = 8
"""Keys are placed by it, so it can never change."""
_INTERNAL_CONFIG = {"cleanup.policy": "compact", "segment.bytes": str(2 * MIB)}
START = "start"

Edit = Callable[[Mapping[str, str]], Mapping[str, str | None]]


@dataclass(frozen=True, eq=False)
class Topic:
    """A change to its settings or its size gives a new one, with the same partitions."""

    id: UUID
    name: str
    partitions: list[Partition]
    config: Mapping[str, str]
    """Every setting. `Topics.config_of` has the `min.insync.replicas` that is in effect."""
    overrides: Mapping[str, str]

    def partition(self, index: int) -> Partition:
        """Return a partition that is led here. Raises `Refused`."""
        if 0 <= index < len(self.partitions) and self.partitions[index].is_led:
            return self.partitions[index]
        raise self.partitions[self.part(index)[1]].not_led()

    def part(self, index: int) -> Part:
        if not 0 <= index < len(self.partitions):
            raise Refused(
                Code.UNKNOWN_TOPIC_OR_PARTITION, f"topic {self.name!r} has no partition {index}"
            )
        return self.id, index


class Topics:
    are_shared = False
    """With other brokers."""

    def __init__(self, metadata: MetadataStore, logs: Logs, settings: Settings) -> None:
        self.by_name: dict[str, Topic] = {}
        self.defaults = topic_config.defaults(settings)
        self.frozen = False
        """Set at a stop, so that it need not wait for a request that changes many topics."""
        self._settings = settings
        self._catalog: dict[str, tuple[UUID, int]] | None = None
        self._partition_count = 0
        self._by_id: dict[UUID, Topic] = {}
        self._metadata = metadata
        self._logs = logs
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        work = self._logs.storage.threads.work
        for record in await work(self._metadata.topics):
            if record.name is None:
                await self._erase(record.id, record.partitions)
            else:
                self._open(record)
        for id, key, offset in await work(partial(self._metadata.notes, START)):
            if topic := self._by_id.get(id):
                partition = topic.partitions[int(key)]
                partition.start_offset = max(partition.start_offset, int(offset))

    @property
    def catalog(self) -> Mapping[str, tuple[UUID, int]]:
        """Each topic's id and number of partitions. It is a new object after any change."""
        if self._catalog is None:
            self._catalog = {name: (t.id, len(t.partitions)) for name, t in self.by_name.items()}
        return self._catalog

    @property
    def unchanging(self) -> asyncio.Lock:
        """While this is held, no topic is made, changed or deleted."""
        return self._changing

    def named(self, name: str) -> Topic:
        if topic := self.by_name.get(name):
            return topic
        raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, str(topic_not_found(name, ())))

    def with_id(self, id: UUID | None) -> Topic:
        if id and (topic := self._by_id.get(id)):
            return topic
        raise Refused(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted, or never existed")

    def find(self, part: Part) -> Partition | None:
        topic = self._by_id.get(part[0])
        return topic.partitions[part[1]] if topic and part[1] < len(topic.partitions) else None

    @property
    def revision(self) -> int:
        """It changes whenever a placement, or the set of brokers, may have."""
        return 0

    def placement(self, topic: Topic, index: int) -> Placement:
        return first_placement((self._settings.node_id,), topic.partitions[index].leader_epoch)

    def defaults_for(self, name: str, factor: int) -> dict[str, str]:
        """Return the default settings of a topic that has `factor` replicas."""
        least = fixed_min_in_sync(name, self._settings) or topic_config.auto_min_in_sync(factor)
        return self.defaults | {"min.insync.replicas": str(least)}

    def defaults_of(self, topic: Topic) -> dict[str, str]:
        return self.defaults_for(topic.name, len(self.placement(topic, 0).replicas))

    def config_of(self, topic: Topic) -> dict[str, str]:
        """Return every setting, with its value in effect."""
        return self.defaults_of(topic) | dict(topic.overrides)

    async def catch_up(self) -> None:
        """Wait to hear of whatever other brokers have done. Raises `Refused`."""

    @property
    def default_factor(self) -> int:
        return 1

    def check_factor(self, factor: int | None) -> int:
        """Return how many replicas a new topic would have. Raises `Refused`."""
        if factor not in (None, 1):
            cause = f"one broker cannot hold {factor} replicas; ask for 1"
            raise Refused(Code.INVALID_REPLICATION_FACTOR, cause)
        return 1

    def check_replicas(self, assigned: Sequence[Replicas]) -> None:
        if any(replicas != (self._settings.node_id,) for replicas in assigned):
            cause = f"each partition must be on broker {self._settings.node_id} alone"
            raise Refused(Code.INVALID_REPLICA_ASSIGNMENT, cause)

    async def sync(self, ids: Iterable[UUID]) -> None:
        """Wait until all that some topics have by now is on disk. Raises `Stalled`."""
        partitions = (p for id in ids if id in self._by_id for p in self._by_id[id].partitions)
        if not all(each.is_durable(each.end_offset) for each in partitions):
            await self._logs.storage.flush()

    def check_new(
        self, name: str, partitions: int, config: Mapping[str, str | None]
    ) -> dict[str, str]:
        """Return the topic's settings as they would be stored. Raises `Refused`."""
        check_name(name)
        if name in self.by_name:
            raise Refused(Code.TOPIC_ALREADY_EXISTS, f"topic {name!r} already exists")
        overrides = self._checked(config)
        self._require_room(partitions, 0)
        if name in INTERNAL and (partitions, config) != (INTERNAL_PARTITIONS, _INTERNAL_CONFIG):
            raise Refused(Code.INVALID_REQUEST, f"{name!r} is the broker's own to make")
        return overrides

    def _checked(self, config: Mapping[str, str | None]) -> dict[str, str]:
        return topic_config.checked(config, has_objects=self._logs.storage.objects is not None)

    def _require_room(self, partitions: int, had: int) -> None:
        most = had + MAX_PARTITIONS - self._partition_count
        if not had < partitions <= most:
            raise Refused(
                Code.INVALID_PARTITIONS,
                f"this topic cannot be given {partitions} partitions; use from {had + 1} to {most}",
            )

    async def create(
        self,
        name: str,
        partitions: int,
        config: Mapping[str, str | None],
        *,
        factor: int | None = None,
        assigned: Sequence[Replicas] | None = None,
    ) -> Topic:
        """Raises `Refused`. No change may be cancelled, or the store and this could disagree."""
        async with self._changing:
            overrides = self.check_new(name, partitions, config)
            await self._add(TopicRecord(uuid4(), name, partitions, overrides, 0), factor, assigned)
            return self.named(name)

    async def _add(
        self, record: TopicRecord, factor: int | None, assigned: Sequence[Replicas] | None
    ) -> None:
        await self._record(partial(self._metadata.add_topic, record))
        log.info("created topic %s with %d partition(s)", record.name, record.partitions)
        await self._prepare(record, 0)
        self._open(record)

    async def on_first_use(self, name: str, *, for_tables: bool = False) -> Topic:
        """Return a topic, and create it with the defaults if need be."""
        if name not in self.by_name:
            config = topic_config.for_tables(self._settings) if for_tables else {}
            own = (INTERNAL_PARTITIONS, _INTERNAL_CONFIG)
            try:
                await self.create(
                    name, *(own if name in INTERNAL else (self._settings.num_partitions, config))
                )
            except Refused:
                if name not in self.by_name:  # Or someone else has just created it.
                    raise
        return self.named(name)

    def check_growth(self, name: str, partitions: int) -> int:
        """Return how many partitions would be added."""
        require_external(name)
        self._require_room(partitions, had := len(self.named(name).partitions))
        return partitions - had

    async def grow(
        self, name: str, partitions: int, assigned: Sequence[Replicas] | None = None
    ) -> None:
        async with self._changing:
            self.check_growth(name, partitions)
            await self._change(self.named(name), partitions, self.named(name).overrides, assigned)

    async def alter(self, name: str, edit: Edit, *, validate_only: bool) -> None:
        """Give a topic the settings that `edit` makes of its own, and no others."""
        async with self._changing:
            had = self.by_name[name].overrides if name in self.by_name else {}
            overrides, topic = self._checked(edit(had)), self.named(name)
            if name in INTERNAL:
                overrides = _INTERNAL_CONFIG | overrides
                if overrides["cleanup.policy"] != "compact":
                    raise Refused(Code.INVALID_CONFIG, f"{name!r} has to be compacted")
            if not validate_only:
                await self._change(topic, len(topic.partitions), overrides)

    async def _change(
        self,
        topic: Topic,
        partitions: int,
        overrides: Mapping[str, str],
        assigned: Sequence[Replicas] | None = None,
    ) -> None:
        epoch = topic.partitions[0].leader_epoch
        record = TopicRecord(topic.id, topic.name, partitions, overrides, epoch)
        await self._record(partial(self._metadata.change_topic, record))
        log.info("topic %s has %d partition(s), and %s", topic.name, partitions, dict(overrides))
        await self._prepare(record, len(topic.partitions))
        self._open(record, topic.partitions)

    async def delete_records(self, topic: Topic, partition: Partition, end_offset: int) -> None:
        """Move a partition's start. Its segments go once all of each is before that."""
        require_external(topic.name)
        if topic.config["cleanup.policy"] == "compact":
            raise Refused(Code.POLICY_VIOLATION, "the topic's cleanup.policy does not delete")
        if not 0 <= end_offset <= partition.high_watermark:
            raise Refused(Code.OFFSET_OUT_OF_RANGE, f"the end is at {partition.high_watermark}")
        if not partition.is_durable(end_offset):
            await self._logs.storage.make_safe()  # A log must not start beyond what a cut leaves.
        async with self._changing:
            if end_offset > partition.start_offset:
                await self._record_start(partition, end_offset)
                partition.start_offset = max(partition.start_offset, end_offset)

    async def _record_start(self, partition: Partition, offset: int) -> None:
        note = {(partition.topic_id, str(partition.index)): b"%d" % offset}
        await self._record(partial(self._metadata.change_notes, START, note, now_ms()))

    async def delete(self, topic: Topic) -> None:
        require_external(topic.name)
        async with self._changing:
            await self._remove(topic := self.with_id(topic.id))
        await self._erase(topic.id, len(topic.partitions))

    async def _remove(self, topic: Topic) -> None:
        await self._record(partial(self._metadata.mark_deleted, topic.id))
        del self.by_name[topic.name], self._by_id[topic.id]
        self._catalog = None
        self._partition_count -= len(topic.partitions)
        self._logs.drop(topic.partitions)
        log.info("deleted topic %s", topic.name)

    async def _prepare(self, record: TopicRecord, had: int) -> None:
        config = topic_config.log_config(self.defaults | dict(record.config))
        indexes = range(had, record.partitions)
        await self._logs.prepare(record.id, indexes, config, record.leader_epoch)

    def _open(self, record: TopicRecord, kept: Sequence[Partition] = ()) -> Topic:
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
        topic = Topic(record.id, record.name, [*kept, *added], config, record.config)
        self.by_name[topic.name] = self._by_id[topic.id] = topic
        self._catalog = None
        self._partition_count += len(added)
        return topic

    async def _erase(self, topic_id: UUID, partitions: int) -> None:
        try:
            await self._logs.erase(topic_id, partitions)
            await self._logs.storage.record(partial(self._metadata.forget, topic_id))
        except OSError as error:
            log.error("cannot remove a deleted topic's files (%s); the next start will", error)

    async def _record(self, change: Callable[[], None]) -> None:
        if self.frozen:
            raise Refused(Code.KAFKA_STORAGE_ERROR, "the broker is stopping")
        try:
            await self._logs.storage.record(change)
        except OSError as error:
            raise Refused(Code.KAFKA_STORAGE_ERROR, f"cannot record it: {error}") from error


def fixed_min_in_sync(name: str, settings: Settings) -> int | None:
    """Return a topic's default `min.insync.replicas`, or None if its replicas decide that."""
    if name == TRANSACTIONS_TOPIC and settings.min_insync_replicas == 1:
        return None  # As in Kafka: a decision that is lost could tear a transaction.
    return settings.min_insync_replicas


def check_name(name: str) -> None:
    try:
        check_topic_name(name)
    except InvalidArgument as error:
        raise Refused(Code.INVALID_TOPIC, str(error)) from None


def require_external(name: str) -> None:
    if name in INTERNAL:
        raise Refused(Code.INVALID_TOPIC, f"{name!r} is the broker's own, and only it changes it")
