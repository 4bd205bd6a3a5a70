"""The transaction coordinator's shell.

A record in `__transaction_state` is keyed by the id, and holds a version byte and a `Transaction`
as msgpack. That record is the decision, and markers follow it. Partitions spill independently, so
a commit goes: make the data safe, write the record, make that safe, write the markers.

After a loss in its own partition, a coordinator fences every producer there, since any of them may
have been told of writes that are gone.

In a cluster, every success rests on a record that the followers took after the request came. To a
coordinator that has been replaced unawares, a step of the next transaction looks like a retry.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from headrace.records.batch import Header, read_pairs
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code, over_limit, require_version
from headrace_broker.groups.budget import Budget, text_bytes
from headrace_broker.groups.service import GroupCoordinator
from headrace_broker.log.partition import Partition, all_durable
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.internal_topics import (
    InternalTopic,
    ProducerIdAndEpoch,
    as_coordinator,
)
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.producer_ids import ProducerIds
from headrace_broker.metadata.topic_admin import TopicAdmin
from headrace_broker.metadata.topics import TRANSACTIONS_TOPIC
from headrace_broker.settings import Settings
from headrace_broker.tasks import all_of
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.storage import Storage
from headrace_broker.transactions.marker_channel import MarkerChannel, TransactionDataLost
from headrace_broker.transactions.messages import INQUIRE, ProducerTxnState
from headrace_broker.transactions.partition_leader import TxnPartitionLeader
from headrace_broker.transactions.state import (
    MAX_TIMEOUT_MS,
    Phase,
    Transaction,
    TxnOffsetRange,
    unmapped,
)

log = logging.getLogger(__name__)

VERSION = 1
_EXPIRY_MS = 7 * 24 * 60 * 60 * 1000
_TICK_S = 0.5
_TICKS_PER_SWEEP = 7200
_ID_BYTES, _PARTITION_BYTES = 1000, 800
"""Estimates of the memory that each takes. A partition may be in a transaction and the last too."""


@dataclass
class _TxnEntry:
    id: str
    state: Transaction | None = None
    written_ms: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_unsure: bool = False
    """Whether a failover could still undo the state."""
    unmarked: set[TopicIdPartition] | None = None
    """Once it is decided, and until that is safe and every partition has its marker."""
    unsynced: set[TopicIdPartition] = field(default_factory=set)
    """The partitions in which a power cut could still take the last commit's marker."""


class TransactionCoordinator:
    def __init__(
        self,
        cluster: Cluster,
        admin: TopicAdmin,
        storage: Storage,
        producer_ids: ProducerIds,
        groups: GroupCoordinator,
        settings: Settings,
    ) -> None:
        self.log = InternalTopic(TRANSACTIONS_TOPIC, cluster, admin, storage)
        self._storage = storage
        self._producer_ids = producer_ids
        self._max_ids = settings.max_transactional_ids
        self.budget = Budget("max_transaction_memory", settings.max_transaction_memory)
        self._slots: dict[str, _TxnEntry] = {}
        self._ids: dict[int, str] = {}
        """By producer id."""
        self._unfinished: set[str] = set()
        self._may_commit = asyncio.Event()
        self._may_commit.set()
        self.leader = TxnPartitionLeader(admin.topics, storage, groups, cluster)
        self._participants = MarkerChannel(cluster, self.leader)
        cluster.peers.register_handler(INQUIRE, self._answer_inquiry)

    def get(self, id: str) -> Transaction | None:
        return self._slots[id].state if id in self._slots else None

    def all(self) -> dict[str, Transaction]:
        return {id: slot.state for id, slot in self._slots.items() if slot.state}

    def id_of(self, producer_id: int) -> str | None:
        return self._ids.get(producer_id) or self.leader.ids.get(producer_id)

    def has_fenced(self, producer_id: int, epoch: int) -> bool:
        state = self.get(self._ids.get(producer_id, ""))
        return state is not None and (state.producer_id, state.epoch) != (producer_id, epoch)

    async def on_election(self, partition: Partition) -> None:
        """Replay a partition, and serve its ids. Raises `ApiError`."""
        found: dict[str, tuple[Transaction, Header]] = {}
        async for header, batch in self.log.replay(partition, skip_damage=False):
            for key, value in read_pairs(header, batch):
                found.pop(id := (key or b"").decode(), None)
                if value:
                    require_version(value[0], VERSION, of="a transaction's record")
                    found[id] = msgspec.msgpack.decode(value[1:], type=Transaction), header
        for id, (state, header) in found.items():
            slot = self._slots[id] = _TxnEntry(id, state, header.max_timestamp)
            self._ids[state.producer_id] = id
            self.budget.charge(id, _size_bytes(id, state))
            # These markers are written when the id is next used or inquired about.
            slot.unmarked = state.last_marked or None
            slot.unsynced = set(state.last_commit.first_offsets)
            if header.leader_epoch < partition.loss_epoch:
                await self._storage.with_room(
                    partial(self._append, slot, state.fenced(), partition)
                )
            elif state.phase is Phase.ONGOING:
                self._unfinished.add(id)
        self.log.loaded[partition.index] = partition

    def on_resignation(self, partition: Partition) -> None:
        self.log.loaded.pop(partition.index, None)
        for id in [id for id in self._slots if self.log.index_of(id) == partition.index]:
            self._unfinished.discard(id)
            if state := self._slots.pop(id).state:
                del self._ids[state.producer_id]
                self.budget.charge(id, -_size_bytes(id, state))

    async def init(
        self, id: str, timeout_ms: int, current: ProducerIdAndEpoch | None
    ) -> ProducerIdAndEpoch:
        if not id:
            raise ApiError(Code.INVALID_REQUEST, "a transactional id cannot be empty")
        if not 0 < timeout_ms <= MAX_TIMEOUT_MS:
            raise ApiError(Code.INVALID_TRANSACTION_TIMEOUT, f"the most is {MAX_TIMEOUT_MS} ms")
        async with self._turn(id) as slot:
            if slot.state is None:
                if len(self._ids) >= self._max_ids:
                    raise over_limit("max_transactional_ids", self._max_ids)
                state = Transaction(await self._producer_ids.next(), timeout_ms)
            else:
                slot.state.require_known(current)
                if slot.state.phase is Phase.ONGOING:
                    await self._fence(slot)
                spare_id = None
                if slot.state.is_exhausted:  # No inquiry will find this state by its old id.
                    await self._participants.sync_markers(slot.state, slot.unsynced)
                    spare_id = await self._producer_ids.next()
                state = slot.state.renewed(timeout_ms, current, spare_id)
            await self._write(slot, state)
            await self._make_safe(slot)  # An epoch that was handed out must not come again.
            return ProducerIdAndEpoch(state.producer_id, state.epoch)

    def verify(self, id: str, producer: ProducerIdAndEpoch) -> Transaction:
        if (state := self.get(id)) is None:
            raise unmapped()
        state.require_producer(*producer)
        return state

    async def verify_transactional_id(
        self, id: str, producer: ProducerIdAndEpoch, partition: Partition
    ) -> None:
        """As `TxnPartitionLeader.verify_transaction`, and the producer must have this id."""
        await self.leader.verify_transaction(partition, producer, id)
        if self.id_of(producer.id) != id:
            raise unmapped()

    async def _answer_inquiry(self, producer_id: int) -> ProducerTxnState:
        finding = ProducerTxnState(
            {index: each.leader_epoch for index, each in self.log.loaded.items()}
        )
        if (id := self._ids.get(producer_id)) is None or self.log.index_of(
            id
        ) not in finding.leader_epochs:
            return finding
        async with self._turn(id) as slot:
            return ProducerTxnState(finding.leader_epochs, id, slot.state)

    async def add(
        self, id: str, producer: ProducerIdAndEpoch, parts: Collection[TopicIdPartition]
    ) -> None:
        async with self._turn(id) as slot:
            state, loss_epochs = self.verify(id, producer), self._participants.loss_epochs(parts)
            wider = state.including(parts, loss_epochs, now_ms=now_ms())
            self._unfinished.add(id)
            with self.leader.admitting(id, wider):
                await self._write(slot, wider)

    async def end(self, id: str, producer: ProducerIdAndEpoch, *, commit: bool) -> None:
        async with self._turn(id) as slot:
            if (state := self.verify(id, producer)).is_ended(commit=commit):
                await self._write(slot, state)
                return
            try:
                with self._ending(slot, state):
                    extents = await self._close(slot, state, commit=commit)
                    if commit:
                        await self._may_commit.wait()
                    await self._write(slot, state.ended(extents, commit=commit))
            except TransactionDataLost:
                log.warning("aborting the transaction of %r, which may have lost records", id)
                await self._fence(slot)
                self.verify(id, producer)
            await self._finish(slot)

    async def _close(
        self, slot: _TxnEntry, state: Transaction, *, commit: bool
    ) -> dict[TopicIdPartition, TxnOffsetRange]:
        close = self._participants.close(state, commit=commit)
        if not (commit and slot.unsynced):
            return await close
        # The decision will replace `last_commit`, from which a lost marker is written again.
        # The markers are synced beside the data, so that one sync serves both.
        steps: list[Awaitable[Any]] = [close, self._participants.sync_markers(state, slot.unsynced)]
        extents: dict[TopicIdPartition, TxnOffsetRange] = (await all_of(steps))[0]
        return extents

    @contextmanager
    def commits_paused(self) -> Iterator[None]:
        """Make commits wait before their decision, for a backup. One caller at a time."""
        self._may_commit.clear()
        try:
            yield
        finally:
            self._may_commit.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.leader.run())
            while True:
                for _ in range(_TICKS_PER_SWEEP):
                    await asyncio.sleep(_TICK_S)
                    await self._review(list(self._unfinished))
                await self._review(list(self._slots))

    async def _review(self, ids: Collection[str]) -> None:
        """End what has timed out or was cut short, and forget ids that have long been idle."""
        for id in ids:
            if id in self._slots and self._slots[id].lock.locked():
                continue  # It may be waiting for a broker, and the others must not.
            with suppress(ApiError):  # There is a next time.
                async with self._turn(id) as slot:
                    if slot.state and slot.state.has_timed_out(now_ms()):
                        log.info("aborting the transaction of %r, which has timed out", id)
                        await self._fence(slot)
                    elif slot.state and now_ms() - slot.written_ms > _EXPIRY_MS:
                        await self._write(slot, None)

    @asynccontextmanager
    async def _turn(self, id: str) -> AsyncIterator[_TxnEntry]:
        """Yield an id's slot to one caller at a time, with its last transaction finished."""
        while True:
            await self.log.partition(id)
            slot = self._slots.setdefault(id, _TxnEntry(id))
            async with slot.lock:
                if self._slots.get(id) is not slot:
                    continue
                try:
                    with as_coordinator():
                        await self._finish(slot)
                        yield slot
                    return
                finally:
                    if slot.state is None and self._slots.get(id) is slot:
                        del self._slots[id]

    @contextmanager
    def _ending(self, slot: _TxnEntry, state: Transaction) -> Iterator[None]:
        """However the block ends, the transaction then either goes on or awaits its markers."""
        try:
            yield
        finally:
            if slot.state is not state:
                slot.unmarked = set(state.partitions)

    async def _fence(self, slot: _TxnEntry) -> None:
        state = slot.state
        assert state is not None
        with self._ending(slot, state):
            await self._write(slot, state.fenced())
        await self._finish(slot)

    async def _finish(self, slot: _TxnEntry) -> None:
        if slot.is_unsure:
            await (await self.log.partition(slot.id)).replicated()
            self._require_current(slot)
            slot.is_unsure = False
        if slot.unmarked is None or (state := slot.state) is None:
            return
        # An abort needs no sync: if its record is lost, the producer is fenced.
        if state.phase is Phase.COMMITTED:
            await self._make_safe(slot)
        await self._participants.mark(state, slot.unmarked, slot.unsynced)
        self._require_current(slot)
        slot.unmarked = None
        if state.phase is not Phase.ONGOING:
            self._unfinished.discard(slot.id)

    async def _make_safe(self, slot: _TxnEntry) -> None:
        await all_durable([await self.log.partition(slot.id)], self._storage)
        self._require_current(slot)

    def _require_current(self, slot: _TxnEntry) -> None:
        if self._slots.get(slot.id) is not slot:
            raise ApiError(Code.NOT_COORDINATOR, "the transactional id has moved")

    async def _write(self, slot: _TxnEntry, state: Transaction | None) -> None:
        await self.log.write(slot.id, partial(self._append, slot, state))
        slot.is_unsure = False

    def _append(self, slot: _TxnEntry, state: Transaction | None, partition: Partition) -> None:
        self._require_current(slot)
        if state and state.phase is Phase.COMMITTED and not self._may_commit.is_set():
            raise Backpressure  # The pause began while this commit was waiting for room.
        growth_bytes = _size_bytes(slot.id, state) - _size_bytes(slot.id, slot.state)
        # Only a new id or an added partition is growth, so a transaction can always end.
        self.budget.require_room(slot.id, growth_bytes, Code.POLICY_VIOLATION)
        value = bytes([VERSION]) + msgspec.msgpack.encode(state) if state else None
        self.log.append(partition, [(slot.id.encode(), value)])
        self.budget.charge(slot.id, growth_bytes)
        if slot.state:
            del self._ids[slot.state.producer_id]
        if state:
            self._ids[state.producer_id] = slot.id
        slot.state, slot.written_ms, slot.is_unsure = state, now_ms(), True


def _size_bytes(id: str, state: Transaction | None) -> int:
    return _ID_BYTES + 2 * text_bytes(id) + _PARTITION_BYTES * state.widest if state else 0
