"""The group coordinator's I/O: its clock, its timers and `__consumer_offsets`.

`GroupMetadataManager` makes the decisions. This module stores them, and answers the clients.

Invariants:
- An offset changes in memory in the same event-loop step as its record is appended.
- A group changes in memory first. One task then appends the records that differ from those last
  stored, and only after that are the members answered.
- If that append fails, the members are answered anyway, so that a full disk does not stop
  consumers.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT, marker_commits, read_pairs
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups import records
from headrace_broker.groups.consumer import Catalog, TopicAuthorizer
from headrace_broker.groups.group_metadata import Committer, GroupMetadataManager, Limits
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.log.partition import Partition, all_durable
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.internal_topics import InternalTopic, ProducerIdAndEpoch
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topic_admin import TopicAdmin
from headrace_broker.metadata.topics import OFFSETS_TOPIC
from headrace_broker.settings import Settings
from headrace_broker.tiers.storage import Storage

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_SWEEP_INTERVAL_S = 600
_REWIND_INTERVAL_S = 0.5
_RECORDS_PER_BATCH = 1000
_Answer = tuple[Any, object]
"""A ticket (the future that a request waits on), and the result to give it."""


class GroupCoordinator:
    """The coordinator of the groups whose `__consumer_offsets` partitions this broker leads."""

    def __init__(
        self,
        cluster: Cluster,
        admin: TopicAdmin,
        storage: Storage,
        settings: Settings,
        authorizer: TopicAuthorizer,
    ) -> None:
        self.coordinator = GroupMetadataManager(_limits(settings), authorizer)
        self.log = InternalTopic(OFFSETS_TOPIC, cluster, admin, storage)
        self._cache = cluster.cache
        self._topics = admin.topics
        self._storage = storage
        self._sweep_interval_s = min(_MAX_SWEEP_INTERVAL_S, settings.offset_retention / 4000)
        self._stored: dict[str, dict[str, bytes]] = {}
        """The encoded records that the log has, by group id and member id."""
        self._unsaved: dict[str, list[_Answer]] = {}
        """The groups to be stored, each with the responses that wait for that."""
        self._saving: dict[str, list[_Answer]] = {}
        """The groups that are being stored at the moment, in the same form."""
        self._may_need_rewind = asyncio.Event()
        """Set when a committed offset may lie beyond the end of a partition that lost records."""
        self._tickets: dict[asyncio.Future[Any], str] = {}
        """The futures that requests are waiting on, each with its group id."""
        self._has_work = asyncio.Event()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        cluster.cache.partition_states.observers.append(self._notice_losses)

    def reconfigure(self, settings: Settings) -> None:
        self.coordinator.limits = _limits(settings)

    @property
    def catalog(self) -> Catalog:
        return self._topics.catalog

    def offsets(self, group_id: str) -> dict[Key, Committed]:
        """Return a group's offsets in the topics that exist, rewound where records were lost."""
        catalog = self.catalog
        return {
            key: self._within_log(key, value)
            for key, value in self.coordinator.offsets.of(group_id).items()
            if key[0] in catalog and catalog[key[0]][0] == value.topic_id
        }

    def _within_log(self, key: Key, value: Committed) -> Committed:
        """Rewind an offset to where the log ended at an unclean election, if it was beyond that.

        Otherwise the group would skip the new records that reuse the lost offsets.
        """
        if (partition_state := self._cache.partition_states.get((value.topic_id, key[1]))) is None:
            return value
        loss = partition_state.loss
        is_older = (
            value.commit_ms < loss.elected_ms
            if value.leader_epoch < 0
            else value.leader_epoch < loss.leader_epoch
        )
        if is_older and 0 <= loss.end_offset < value.offset:
            return value._replace(offset=loss.end_offset, leader_epoch=-1)
        return value

    async def on_election(self, partition: Partition) -> None:
        """Replay a partition of `__consumer_offsets`, and serve its groups. Raises `ApiError`."""
        offsets = self.coordinator.offsets
        stored: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        async for header, batch in self.log.replay(partition):
            transaction = (header.producer_id, partition.index)
            if header.attributes & CONTROL_BIT:
                offsets.end_transaction(transaction, commit=marker_commits(header, batch))
                continue
            for key, value in read_pairs(header, batch):
                assert key is not None
                match records.decode(key, value, header.base_offset):
                    case records.GroupRecord(group_id, member_id, None):
                        stored[group_id].pop(member_id, None)
                    case records.GroupRecord(group_id, member_id, bytes(data)):
                        stored[group_id][member_id] = data
                    case records.OffsetRecord(group_id, where, None):
                        offsets.remove(group_id, [where])
                    case records.OffsetRecord(group_id, where, Committed() as committed):
                        pending = transaction if header.attributes & TRANSACTIONAL_BIT else None
                        offsets.put(group_id, where, committed, pending)
                        stored.setdefault(group_id, {})
        for group_id, parts in stored.items():
            if parts or offsets.of(group_id) or offsets.pending(group_id):
                self._stored[group_id] = parts
                self.coordinator.restore(group_id, parts, now_ms=now_ms())
                self.coordinator.charge(group_id, is_stored=True)
                self._reset_timer(group_id)
        self.log.loaded[partition.index] = partition
        self._may_need_rewind.set()

    def on_resignation(self, partition: Partition) -> None:
        """Drop a partition's groups, and answer their waiting requests with NOT_COORDINATOR."""
        self.log.loaded.pop(partition.index, None)
        groups, offsets = self.coordinator.groups, self.coordinator.offsets
        known = {*groups, *offsets.by_group, *self._stored, *self._tickets.values()}
        gone = {group_id for group_id in known if self.log.index_of(group_id) == partition.index}
        offsets.forget(partition.index, gone)
        for group_id in gone:
            for table in (groups, self._stored, self._unsaved):
                table.pop(group_id, None)
            self.coordinator.charge(group_id)
            self._reset_timer(group_id)
        for ticket, group_id in self._tickets.items():
            if group_id in gone and not ticket.done():
                ticket.set_result(ApiError(Code.NOT_COORDINATOR, "the group has moved"))

    def _notice_losses(self, parts: Iterable[TopicIdPartition]) -> None:
        partition_states = filter(None, map(self._cache.partition_states.get, parts))
        if any(
            each.loss.leader_epoch == each.leader_epoch and each.loss.elected_ms
            for each in partition_states
        ):
            self._may_need_rewind.set()

    async def rewind_lost(self) -> None:
        """Durably store the offsets that `offsets` rewinds. Raises `ApiError`.

        A partition state records only the latest unclean election, so a second one would otherwise
        undo the rewind.
        """

        def rewound(group_id: str) -> dict[Key, Committed]:
            stored = self.coordinator.offsets.of(group_id)
            return {key: new for key, new in self.offsets(group_id).items() if new != stored[key]}

        def rewind(group_id: str, partition: Partition) -> Partition:
            changes = rewound(group_id)
            self._put(group_id, changes, None, partition)
            log.warning("moving %d offset(s) of %r back to the end", len(changes), group_id)
            return partition

        self._may_need_rewind.clear()
        if not any(each.loss.elected_ms for each in self._cache.partition_states.values()):
            return
        written = set()
        for group_id in list(self.coordinator.offsets.by_group):
            if rewound(group_id):
                written.add(await self.log.write(group_id, partial(rewind, group_id)))
            await asyncio.sleep(0)
        await all_durable(written, self._storage)

    async def _keep_rewinding(self) -> None:
        while True:
            await self._may_need_rewind.wait()
            try:
                await self.rewind_lost()
            except ApiError:
                self._may_need_rewind.set()
            await asyncio.sleep(_REWIND_INTERVAL_S)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sweeping())
            tasks.create_task(self._keep_rewinding())
            try:
                while True:
                    await self._has_work.wait()
                    await self._save()
            finally:
                for timer in self._timers.values():
                    timer.cancel()

    async def change(self, group_id: str, action: Callable[[int], T]) -> T:
        """Call `action` with the time, and return its result once the group is stored."""
        await self.log.partition(group_id)
        try:
            result = action(now_ms())
        finally:
            self._changed(group_id)
        if group_id in self._unsaved or group_id in self._saving:
            stored = asyncio.get_running_loop().create_future()
            self._queue(group_id, [(stored, None)])
            await self._answer_to(stored, group_id)
        return result

    async def await_answer(self, group_id: str, action: Callable[[object, int], None]) -> Any:
        """Call `action` with a ticket and the time, and wait for the group to answer that ticket.

        For JoinGroup and SyncGroup. An answer that is an `ApiError` is raised.
        """
        await self.log.partition(group_id)
        ticket = asyncio.get_running_loop().create_future()
        try:
            action(ticket, now_ms())
        finally:
            self._changed(group_id)
        return await self._answer_to(ticket, group_id)

    async def _answer_to(self, ticket: "asyncio.Future[Any]", group_id: str) -> Any:
        self._tickets[ticket] = group_id
        try:
            answer = await ticket
        finally:
            del self._tickets[ticket]
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def commit(
        self,
        group_id: str,
        who: Committer,
        offsets: Mapping[Key, Committed],
        producer: ProducerIdAndEpoch | None = None,
    ) -> None:
        """Validate and store an offset commit. With a `producer`, it is part of a transaction."""

        def step(partition: Partition) -> None:
            if producer:
                partition.producers.require_admitted(*producer)
            self.coordinator.require_room_to_commit(group_id, offsets, transactional=bool(producer))
            parts = [(value.topic_id, index) for (_, index), value in offsets.items()]
            self.coordinator.check_commit(group_id, who, parts, now_ms=now_ms())
            self._put(group_id, offsets, producer, partition)

        await self.log.write(group_id, step)

    def end_transaction(self, producer_id: int, partition: Partition, *, commit: bool) -> None:
        """Apply or discard a producer's pending offsets, if the partition holds group offsets.

        Call this in the same event-loop step as writing a marker to any partition.
        """
        if partition in self.log.partitions:
            self.coordinator.offsets.end_transaction((producer_id, partition.index), commit=commit)

    async def delete(self, group_id: str) -> None:
        def step(partition: Partition) -> None:
            self.coordinator.require_empty(group_id)
            offsets = self.coordinator.offsets
            self._remove(group_id, {*offsets.of(group_id), *offsets.pending(group_id)}, partition)
            self._drop(group_id)

        self.log.require(group_id)
        self.coordinator.require_empty(group_id)
        await self.log.write(group_id, step)
        await self.change(group_id, lambda _: None)

    async def delete_offsets(self, group_id: str, keys: Collection[Key]) -> set[Key]:
        """Delete the offsets of topics that no member subscribes to, and return the keys kept."""

        def step(partition: Partition) -> set[Key]:
            in_use = self.coordinator.topics_in_use(group_id)
            kept = {key for key in keys if in_use is None or key[0] in in_use}
            self._remove(group_id, set(keys) - kept, partition)
            return kept

        self.log.require(group_id)
        self.coordinator.named(group_id)
        return await self.log.write(group_id, step)

    def _put(
        self,
        group_id: str,
        offsets: Mapping[Key, Committed],
        producer: ProducerIdAndEpoch | None,
        partition: Partition,
    ) -> None:
        batch = [records.offset_record(group_id, key, value) for key, value in offsets.items()]
        at = self.log.append(partition, batch, producer)
        transaction = (producer.id, partition.index) if producer else None
        for key, value in offsets.items():
            self.coordinator.offsets.put(
                group_id, key, value._replace(record_offset=at), transaction
            )

    def _remove(self, group_id: str, keys: Collection[Key], partition: Partition) -> None:
        offsets = self.coordinator.offsets
        left = sorted({*offsets.of(group_id), *offsets.pending(group_id)}.intersection(keys))
        for at in range(0, len(left), _RECORDS_PER_BATCH):
            some = left[at : at + _RECORDS_PER_BATCH]
            self.log.append(partition, [records.offset_record(group_id, key, None) for key in some])
            offsets.remove(group_id, some)

    def _drop(self, group_id: str) -> None:
        del self.coordinator.groups[group_id]
        self.coordinator.charge(group_id)
        self._queue(group_id, [])

    def _changed(self, group_id: str) -> None:
        """Queue a group's changes and responses for storing, and update its charge and timer."""
        group = self.coordinator.groups.get(group_id)
        if group and (group.unsaved or group.outbox):
            answers, group.outbox, group.unsaved = group.outbox, [], False
            self._queue(group_id, list(answers))
        self.coordinator.charge(group_id)
        self._reset_timer(group_id)

    def _queue(self, group_id: str, answers: list[_Answer]) -> None:
        self._unsaved.setdefault(group_id, []).extend(answers)
        self._has_work.set()

    def _reset_timer(self, group_id: str) -> None:
        if timer := self._timers.pop(group_id, None):
            timer.cancel()
        group = self.coordinator.groups.get(group_id)
        if group and (deadline_ms := group.next_deadline_ms()) is not None:
            delay_s = (deadline_ms + 1 - now_ms()) / 1000
            loop = asyncio.get_running_loop()
            self._timers[group_id] = loop.call_later(delay_s, self._tick, group_id)

    def _tick(self, group_id: str) -> None:
        self.coordinator.tick(group_id, self.catalog, now_ms=now_ms())
        self._changed(group_id)

    async def _save(self) -> None:
        """Store every queued group, wait for replication or a sync, then send the responses."""
        self._has_work.clear()
        self._saving, self._unsaved = self._unsaved, {}
        waits = self._storage.backlog.waits
        for group_id in self._saving:
            try:
                await self.log.write(group_id, partial(self._store, group_id), sync=False)
            except ApiError as refusal:
                if refusal.code != Code.NOT_COORDINATOR:
                    cause = "cannot store group %r (%s); a restart will rebalance it"
                    log.error(cause, group_id, refusal)
        for index in set(map(self.log.index_of, self._saving)) & self.log.loaded.keys():
            with suppress(ApiError):
                await self.log.partitions[index].replicated()
        if waits != self._storage.backlog.waits:
            with suppress(ApiError):
                await self._storage.flush()
        answers, self._saving = self._saving, {}
        for ticket, answer in (pair for pairs in answers.values() for pair in pairs):
            if not ticket.done():  # The request's connection may have closed.
                ticket.set_result(answer)

    def _store(self, group_id: str, partition: Partition) -> None:
        """Append the records of a group that differ from those last stored."""
        group = self.coordinator.groups.get(group_id)
        if (parts := group.stored() if group else {}) is None:
            return
        old = self._stored.get(group_id, {})
        new = {member_id: msgspec.msgpack.encode(part) for member_id, part in parts.items()}
        changed = [id for id in new | old if new.get(id) != old.get(id)]
        self.log.append(
            partition, [records.group_record(group_id, id, new.get(id)) for id in changed]
        )
        self._stored[group_id] = new
        self.coordinator.charge(group_id, is_stored=True)
        if not new:
            del self._stored[group_id]

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(self._sweep_interval_s)
            for group_id in list(self.coordinator.groups):
                with suppress(ApiError):  # The next sweep tries again.
                    await self.log.write(group_id, partial(self._sweep, group_id), sync=False)
                await asyncio.sleep(0)

    def _sweep(self, group_id: str, partition: Partition) -> None:
        """Delete a group's expired offsets, and the group too if nothing is left of it."""
        if group_id in self.coordinator.groups:
            expired = self.coordinator.expired(group_id, self.catalog, now_ms=now_ms())
            self._remove(group_id, expired, partition)
            if self.coordinator.is_spent(group_id):
                self._drop(group_id)


def _limits(settings: Settings) -> Limits:
    return Limits(
        settings.group_session_timeout,
        settings.offset_retention,
        settings.max_groups,
        settings.max_group_size,
        settings.max_group_memory,
    )
