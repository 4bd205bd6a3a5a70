"""Creates, changes and deletes topics. Any broker can, by a commit to the metadata store.

A change returns once this broker has applied it (`topics.py`), after a short wait for the other
brokers to do the same. Every public method may raise `ApiError`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace.names import check_topic_name
from headrace_broker.clock import new_id
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.partition import Partition
from headrace_broker.metadata import topic_config
from headrace_broker.metadata.assignment import Replicas, spread
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.policies import default_factor, internal_factor
from headrace_broker.metadata.records import TopicSpec, unwatched
from headrace_broker.metadata.stores.store import ABSENT, MAX_CHANGE_BYTES, Delete
from headrace_broker.metadata.topics import INTERNAL, START, Topic, TopicCatalog
from headrace_broker.settings import MAX_PARTITIONS, Settings
from headrace_broker.tiers.storage import Storage

ConfigEdit = Callable[[Mapping[str, str]], Mapping[str, str | None]]

_KEPT_TOMBSTONES = 1000


class _RevisionConflict(Exception):
    """Another request changed the topic first."""


class TopicAdmin:
    """The validation and commit of topic changes, which one broker makes one at a time."""

    def __init__(
        self, cluster: Cluster, topics: TopicCatalog, storage: Storage, settings: Settings
    ) -> None:
        self.topics = topics
        self.is_stopping = False
        """Set at shutdown to refuse further changes, so that a request for many topics ends early.
        """
        self._cluster = cluster
        self._cache = cluster.cache
        self._storage = storage
        self._settings = settings
        self._changing = asyncio.Lock()
        self._internal_partitions = storage.tuning.internal_partitions
        self._internal_config = {
            "cleanup.policy": "compact",
            "segment.bytes": str(storage.tuning.internal_segment_bytes),
        }

    @property
    def default_factor(self) -> int:
        return default_factor(self._cache, self._settings)

    def check_new(
        self, name: str, partitions: int, config: Mapping[str, str | None]
    ) -> dict[str, str]:
        """Validate a new topic, and return its config overrides as they would be stored."""
        check_name(name)
        if name in self.topics.by_name:
            raise _already_exists(name)
        overrides = self._checked(config)
        self._require_room(partitions, 0)
        is_as_internal = (partitions, config) == (self._internal_partitions, self._internal_config)
        if name in INTERNAL and not is_as_internal:
            raise ApiError(Code.INVALID_REQUEST, f"{name!r} is the broker's own to make")
        return overrides

    def check_growth(self, name: str, partitions: int) -> int:
        """Validate a new partition count, and return how many partitions it would add."""
        require_external(name)
        self._require_room(partitions, had := len(self.topics.named(name).partitions))
        return partitions - had

    def check_factor(self, factor: int | None) -> int:
        """Validate a replication factor, or None for the default, and return the factor to use."""
        self._cache.require_writable()  # During a recovery the members are not known yet.
        wanted = self.default_factor if factor is None else factor
        count = len(self._racks(wanted))
        if not 0 < wanted <= count:
            choice = "1" if count == 1 else f"1 to {count}"
            cause = f"{count} broker(s) cannot hold {wanted} replicas; ask for {choice}"
            raise ApiError(Code.INVALID_REPLICATION_FACTOR, cause)
        return wanted

    def check_replicas(self, assigned: Sequence[Replicas]) -> None:
        """Validate a manual assignment: distinct, known brokers, and as many for each partition."""
        for replicas in assigned:
            if not replicas or len(self._cache.members.keys() & replicas) != len(replicas):
                known = ", ".join(map(str, sorted(self._cache.members)))
                cause = f"{list(replicas)} is not a list of distinct brokers; there are {known}"
                raise ApiError(Code.INVALID_REPLICA_ASSIGNMENT, cause)
        if len({len(replicas) for replicas in assigned}) > 1:
            cause = "each partition needs the same number of replicas"
            raise ApiError(Code.INVALID_REPLICA_ASSIGNMENT, cause)

    async def create(
        self,
        name: str,
        partitions: int,
        config: Mapping[str, str | None],
        *,
        factor: int | None = None,
        assigned: Sequence[Replicas] | None = None,
    ) -> Topic:
        async with self._changing:
            overrides = self.check_new(name, partitions, config)
            is_default = factor is None and not assigned
            if name in INTERNAL:
                usable = len(self._cache.usable_racks())
                factor = min(internal_factor(self._settings), usable) or None
            replicas = tuple(assigned or self._spread(partitions, factor))
            spec = TopicSpec(new_id(), overrides, replicas, has_default_factor=is_default)
            try:
                await self._put(name, spec, ABSENT)
            except _RevisionConflict:
                raise _already_exists(name) from None
            return self.topics.named(name)

    async def on_first_use(self, name: str, *, for_tables: bool = False) -> Topic:
        """Return a topic, and create it with the defaults if need be."""
        if name not in self.topics.by_name:
            partitions = self.topics.broker_config.settings.num_partitions
            stored = self.topics.broker_config.values
            keeps_all = for_tables and not stored.keys() & {
                "log.retention.ms",
                "log.retention.bytes",
            }
            config = topic_config.for_tables(self._settings) if keeps_all else {}
            if name in INTERNAL:
                partitions, config = self._internal_partitions, self._internal_config
            try:
                await self.create(name, partitions, config)
            except ApiError as error:
                if error.code == Code.TOPIC_ALREADY_EXISTS:
                    await self._cluster.catch_up()
                if name not in self.topics.by_name:  # Otherwise another request has created it.
                    raise
        return self.topics.named(name)

    async def grow(
        self, name: str, partitions: int, assigned: Sequence[Replicas] | None = None
    ) -> None:
        """Raise a topic's partition count to `partitions`, as CreatePartitions does."""

        async def grow() -> None:
            count = self.check_growth(name, partitions)
            spec, added = self._spec_of(name), tuple(assigned or ())
            if not added:
                first = self.topics.partition_state(self.topics.named(name), 0)
                added = self._spread(count, len(first.target or first.replicas))
            elif len(added[0]) < self.default_factor:
                spec = replace(spec, has_default_factor=False)
            spec = replace(spec, first_replicas=spec.first_replicas + added)
            await self._put(name, spec, self.topics.revisions[name])

        await self._retry_on_conflict(grow)

    async def alter(self, name: str, edit: ConfigEdit, *, validate_only: bool) -> None:
        """Replace a topic's config overrides with the result of calling `edit` on them."""

        async def alter() -> None:
            topic = self.topics.by_name.get(name)
            overrides = self._checked(edit(topic.overrides if topic else {}))
            spec = self._spec_of(name)
            if name in INTERNAL:
                overrides = self._internal_config | overrides
                if overrides["cleanup.policy"] != "compact":
                    raise ApiError(Code.INVALID_CONFIG, f"{name!r} has to be compacted")
            if not validate_only:
                await self._put(name, replace(spec, config=overrides), self.topics.revisions[name])

        await self._retry_on_conflict(alter)

    async def delete(self, topic: Topic) -> None:
        """Delete a topic and all of its records from the store, leaving a tombstone."""

        async def delete() -> None:
            cache = self._cache
            self._spec_of(self.topics.with_id(topic.id).name)
            self._require_running()
            prefixes = (
                cache.partition_states.prefix(topic.id),
                cache.topic_records.prefix(topic.id),
            )
            changes = [
                cache.topics.change(topic.name, None),
                cache.deleted.change(topic.id, topic.name.encode()),
                *(Delete(each, is_prefix=True) for each in (*prefixes, unwatched(topic.id))),
            ]
            if not await cache.commit(cache.topics.if_unchanged(topic.name), changes):
                raise _RevisionConflict
            old = sorted(cache.deleted, key=cache.deleted.revision)[:-_KEPT_TOMBSTONES]
            # Prune old tombstones only if every member is up to date. A member that still had one
            # of those topics would conclude that the store is behind its folder.
            if await self._cluster.publish() >= cache.members.keys():
                await cache.commit_all([cache.deleted.change(topic_id, None) for topic_id in old])

        require_external(topic.name)
        await self._retry_on_conflict(delete)

    async def delete_records(self, topic: Topic, partition: Partition, end_offset: int) -> None:
        """Move a partition's log start offset. Retention then deletes the segments before it."""
        require_external(topic.name)
        if topic.config["cleanup.policy"] == "compact":
            raise ApiError(Code.POLICY_VIOLATION, "the topic's cleanup.policy does not delete")
        if not 0 <= end_offset <= partition.high_watermark:
            raise ApiError(Code.OFFSET_OUT_OF_RANGE, f"the end is at {partition.high_watermark}")
        # Sync first: the log start offset must not pass the log end that a power cut would leave.
        if not partition.is_durable(end_offset):
            await self._storage.wait_until_durable()
        async with self._changing:
            if end_offset > partition.log_start_offset:
                self._require_running()
                key = (partition.topic_id, START, str(partition.index))
                change = self._cache.topic_records.change(key, b"%d" % end_offset)
                while not await self._cache.commit(
                    self._cache.while_topic_exists(topic.id), [change]
                ):
                    pass  # The topic has been altered, or else the next attempt raises.
                partition.advance_log_start(end_offset)

    async def _retry_on_conflict(self, change: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._cluster.catch_up()
            async with self._changing:
                with suppress(_RevisionConflict):
                    return await change()

    def _spec_of(self, name: str) -> TopicSpec:
        """Return a topic's record. Raises `_RevisionConflict` if it is not yet applied here."""
        self.topics.named(name)
        if self._cache.topics.revision(name) != self.topics.revisions.get(name):
            raise _RevisionConflict
        return self._cache.topics[name]

    async def _put(self, name: str, spec: TopicSpec, revision: int) -> None:
        self._require_running()
        path = self._cache.topics.path(name)
        if len(msgspec.json.encode(spec)) + len(path) > MAX_CHANGE_BYTES:
            raise ApiError(Code.INVALID_PARTITIONS, "that is too many replicas for one topic")
        is_made = await self._cache.commit(
            {path: revision}, [self._cache.topics.change(name, spec)]
        )
        await self._cluster.publish()
        if not is_made:
            raise _RevisionConflict

    def _require_running(self) -> None:
        if self.is_stopping:
            raise ApiError(Code.KAFKA_STORAGE_ERROR, "the broker is stopping")

    def _checked(self, config: Mapping[str, str | None]) -> dict[str, str]:
        return topic_config.checked(config, has_objects=self._storage.objects is not None)

    def _require_room(self, partitions: int, had: int) -> None:
        most = had + MAX_PARTITIONS - self.topics.partition_count
        if not had < partitions <= most:
            raise ApiError(
                Code.INVALID_PARTITIONS,
                f"this topic cannot be given {partitions} partitions; use from {had + 1} to {most}",
            )

    def _racks(self, factor: int) -> dict[int, str]:
        """Return the racks of the usable brokers or, if too few, of all that are not draining."""
        if len(usable := self._cache.usable_racks()) >= factor:
            return usable
        return {id: each.rack for id, each in self._cache.members.items() if not each.is_draining}

    def _spread(self, count: int, factor: int | None) -> tuple[Replicas, ...]:
        factor = self.check_factor(factor)
        return tuple(spread(count, factor, self._racks(factor), start=self.topics.partition_count))


def _already_exists(name: str) -> ApiError:
    return ApiError(Code.TOPIC_ALREADY_EXISTS, f"topic {name!r} already exists")


def check_name(name: str) -> None:
    try:
        check_topic_name(name)
    except InvalidArgument as error:
        raise ApiError(Code.INVALID_TOPIC, str(error)) from None


def require_external(name: str) -> None:
    """Raise `ApiError` if the name is that of an internal topic."""
    if name in INTERNAL:
        raise ApiError(Code.INVALID_TOPIC, f"{name!r} is the broker's own, and only it changes it")
