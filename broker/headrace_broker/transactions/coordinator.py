"""The transaction coordinator, which commits or aborts a producer's writes to many partitions.

Writes are by default acknowledged from memory, and partitions reach disk independently, so a power
cut can keep a later write to one partition and lose an earlier write to another. The order of the
steps below keeps a transaction atomic despite that.

A transactional id's *coordinator* is the leader of its partition of `__transaction_state`. Each
record there is keyed by the id, and holds its whole state: a version byte, then a `Transaction` as
msgpack. The record that ends a transaction is the *decision*; unlike Kafka, there is no
PrepareCommit or PrepareAbort state. A *marker* is the control batch that ends the transaction in
one partition; read_committed consumers wait for it. To *fence* a producer is to raise its epoch, so
that its requests are refused. A write is *durable* once every in-sync replica has it and, if the
leader is the only one, once it is synced to disk (or is in persistent memory). A *loss* is an
election of a leader that may lack acknowledged records, as when a single broker's host reboots.
CLOSE, MARK and INQUIRE are calls between brokers (`messages.py`). A consumer group's offsets take
part as one more partition, of `__consumer_offsets`.

A commit:
1. AddPartitionsToTxn records the transaction as Ongoing. A partition's leader accepts the
   producer's batches only after *admitting* it, on the coordinator's word that the partition was
   added.
2. On EndTxn, the coordinator sends CLOSE to each leader. The leader stops admitting the producer,
   makes its records durable, and returns the range of offsets that the transaction spans.
3. The coordinator appends the decision, with those ranges, and makes it durable. This is the commit
   point.
4. The coordinator sends MARK to each leader, which appends the commit marker. Then EndTxn is
   answered.

If a leader cannot be reached in step 2 or 4, EndTxn gets a retriable error.

Without replicas, steps 2 and 3 each cost a sync. Markers on the coordinator's own broker are not
synced in step 4, because they can be written again from the decision, which each later state of the
id carries. The id's next commit, whatever its own partitions, makes them durable in its step 2,
before replacing that decision. Other brokers make their markers durable before they reply. A single
broker runs the same code, and calls itself. Where a partition has another in-sync replica,
replication takes the place of each sync. That survives the loss of a host. If every replica of a
partition loses its memory at once, a committed transaction can lack its records there, as in Kafka.

An abort by the producer takes the same steps, but waits only for replication and adds no sync: if a
loss takes its decision, the producer is fenced, which aborts too. The coordinator itself aborts a
transaction that times out, whose id another InitProducerId takes over, or in which CLOSE finds that
a partition has had a loss since it was added. Such an abort needs no offset ranges: the coordinator
records it with a raised epoch, and then sends MARK. That fences the producer, and whatever is still
open under an older epoch counts as aborted.

After a crash or a failover, the next coordinator replays its partition. What it finds depends on
where the crash came:
- Before step 3: the transaction is still Ongoing. The producer can retry EndTxn, or it times out.
- During step 3: no commit marker exists yet. If the decision survived, the transaction is
  committed; otherwise it was never decided.
- After step 3: the transaction is committed, and all its records are durable, but markers may be
  missing. They are written when the id is next used, or when a leader sends INQUIRE, which it does
  at start-up and about any transaction that stays open for a second or two. The decision's offset
  ranges keep a later transaction of the same producer from being mistaken for this one.
- If the coordinator's own partition has had a loss, it fences every id last written before the
  loss, since any of those producers may have been told of state that is gone. That aborts Ongoing
  transactions, but keeps the last commit. A leader aborts an open transaction that no coordinator
  knows of, once the metadata store has confirmed that it asked the right ones.

Invariants:
- A commit's records are durable before its decision is written, and the decision is durable before
  any marker commits them. (A partition that has none gets its marker in step 2.)
- A commit's decision is kept until its markers are durable, or the id expires after 7 idle days.
- An id serves one request at a time, and the markers of its last transaction are written first.
- Every producer request that succeeds, even a retry, appends a record and waits for the followers
  to take it. A coordinator that was replaced without knowing it may still see the last transaction
  as committed. It would otherwise take the next one's EndTxn for a retry, and report success.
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
from headrace_broker.groups.coordinator import GroupCoordinator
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
_TICK_S = 1.0
_TICKS_PER_SWEEP = 3600
"""Unfinished transactions are checked at every tick, and all ids once in this many ticks."""
_ID_BYTES, _PARTITION_BYTES = 1000, 800
"""Estimated memory per id and per partition. The second allows for a partition being in both the
ongoing transaction and the previous one."""


@dataclass
class _TxnEntry:
    """The coordinator's in-memory entry for one transactional id."""

    id: str
    state: Transaction | None = None
    written_ms: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_unreplicated: bool = False
    """Whether `state` has been appended but may not be replicated, so a failover could undo it."""
    unmarked: set[TopicIdPartition] | None = None
    """The partitions that still need the decided transaction's marker. None while no decision is
    pending; an empty set means that the decision itself may still need to be made durable."""
    unsynced: set[TopicIdPartition] = field(default_factory=set)
    """The partitions in which a power cut could still take the last commit's marker."""


class TransactionCoordinator:
    """The coordinator of the transactional ids whose state partitions this broker leads."""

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
        self.reconfigure(settings)
        self.budget = Budget("max_transaction_memory", settings.max_transaction_memory)
        self._entries: dict[str, _TxnEntry] = {}
        self._ids: dict[int, str] = {}
        """Transactional ids, by producer id."""
        self._unfinished: set[str] = set()
        """The ids with a transaction that is ongoing or lacks markers, which `run` checks often."""
        self._may_commit = asyncio.Event()
        self._may_commit.set()
        self.leader = TxnPartitionLeader(admin.topics, storage, groups, cluster)
        self._marker_channel = MarkerChannel(cluster, self.leader)
        cluster.peers.register_handler(INQUIRE, self._handle_inquire)

    def reconfigure(self, settings: Settings) -> None:
        self._max_ids = settings.max_transactional_ids
        self._expiry_ms = settings.transactional_id_expiry

    def get(self, id: str) -> Transaction | None:
        return self._entries[id].state if id in self._entries else None

    def all(self) -> dict[str, Transaction]:
        return {id: entry.state for id, entry in self._entries.items() if entry.state}

    def id_of(self, producer_id: int) -> str | None:
        """Return a producer's transactional id, if it is coordinated or was lately admitted
        here."""
        return self._ids.get(producer_id) or self.leader.ids.get(producer_id)

    def has_fenced(self, producer_id: int, epoch: int) -> bool:
        """Say whether this broker coordinates a producer, and has given its id another epoch."""
        state = self.get(self._ids.get(producer_id, ""))
        return state is not None and (state.producer_id, state.epoch) != (producer_id, epoch)

    async def on_election(self, partition: Partition) -> None:
        """Replay a partition of `__transaction_state`, and serve its ids. Raises `ApiError`."""
        found: dict[str, tuple[Transaction, Header]] = {}
        async for header, batch in self.log.replay(partition):
            for key, value in read_pairs(header, batch):
                found.pop(id := (key or b"").decode(), None)
                if value:
                    require_version(value[0], VERSION, of="a transaction's record")
                    found[id] = msgspec.msgpack.decode(value[1:], type=Transaction), header
        for id, (state, header) in found.items():
            entry = self._entries[id] = _TxnEntry(id, state, header.max_timestamp)
            self._ids[state.producer_id] = id
            self.budget.charge(id, _size_bytes(id, state))
            # The last coordinator may have stopped before it wrote the last transaction's markers.
            # `_finish_pending` writes any that are missing, at the id's next request or INQUIRE.
            entry.unmarked = state.last_marked or None
            entry.unsynced = set(state.last_commit.first_offsets)
            if header.leader_epoch < partition.loss_epoch:
                await self._storage.with_room(
                    partial(self._append, entry, state.fenced(), partition)
                )
            elif state.phase is Phase.ONGOING:
                self._unfinished.add(id)
        self.log.loaded[partition.index] = partition

    def on_resignation(self, partition: Partition) -> None:
        self.log.loaded.pop(partition.index, None)
        for id in [id for id in self._entries if self.log.index_of(id) == partition.index]:
            self._unfinished.discard(id)
            if state := self._entries.pop(id).state:
                del self._ids[state.producer_id]
                self.budget.charge(id, -_size_bytes(id, state))

    async def init(
        self, id: str, timeout_ms: int, current: ProducerIdAndEpoch | None
    ) -> ProducerIdAndEpoch:
        """Serve InitProducerId: abort any ongoing transaction, and return a new producer epoch.

        `current` is the id and epoch that the producer already has, if any (KIP-360).
        """
        if not id:
            raise ApiError(Code.INVALID_REQUEST, "a transactional id cannot be empty")
        if not 0 < timeout_ms <= MAX_TIMEOUT_MS:
            raise ApiError(Code.INVALID_TRANSACTION_TIMEOUT, f"the most is {MAX_TIMEOUT_MS} ms")
        async with self._lock_entry(id) as entry:
            if entry.state is None:
                if len(self._ids) >= self._max_ids:
                    raise over_limit("max_transactional_ids", self._max_ids)
                state = Transaction(await self._producer_ids.next(), timeout_ms)
            else:
                entry.state.require_known(current)
                if entry.state.phase is Phase.ONGOING:
                    await self._fence(entry)
                spare_id = None
                # The producer id is about to change, and INQUIRE will not find this state by the
                # old one. So the last commit's markers must be durable first.
                if entry.state.is_exhausted:
                    await self._marker_channel.sync_markers(entry.state, entry.unsynced)
                    spare_id = await self._producer_ids.next()
                state = entry.state.renewed(timeout_ms, current, spare_id)
            await self._write(entry, state)
            await self._wait_until_durable(
                entry
            )  # A crash must not let the same epoch be handed out twice.
            return ProducerIdAndEpoch(state.producer_id, state.epoch)

    def verify(self, id: str, producer: ProducerIdAndEpoch) -> Transaction:
        """Return an id's state. Raises `ApiError` unless `producer` is its current producer."""
        if (state := self.get(id)) is None:
            raise unmapped()
        state.require_producer(*producer)
        return state

    async def verify_transactional_id(
        self, id: str, producer: ProducerIdAndEpoch, partition: Partition
    ) -> None:
        """Admit a producer to a partition, and require that it owns this transactional id.

        See `TxnPartitionLeader.verify_transaction`.
        """
        await self.leader.verify_transaction(partition, producer, id)
        if self.id_of(producer.id) != id:
            raise unmapped()

    async def _handle_inquire(self, producer_id: int) -> ProducerTxnState:
        """Serve INQUIRE: return a producer's state, after finishing any decided transaction."""
        response = ProducerTxnState(
            {index: each.leader_epoch for index, each in self.log.loaded.items()}
        )
        if (id := self._ids.get(producer_id)) is None or self.log.index_of(
            id
        ) not in response.leader_epochs:
            return response
        async with self._lock_entry(id) as entry:
            return ProducerTxnState(response.leader_epochs, id, entry.state)

    async def add(
        self, id: str, producer: ProducerIdAndEpoch, parts: Collection[TopicIdPartition]
    ) -> None:
        """Add partitions to the producer's transaction, beginning one if none is ongoing."""
        async with self._lock_entry(id) as entry:
            state, loss_epochs = self.verify(id, producer), self._marker_channel.loss_epochs(parts)
            wider = state.including(parts, loss_epochs, now_ms=now_ms())
            self._unfinished.add(id)
            with self.leader.admitting(id, wider):
                await self._write(entry, wider)

    async def end(self, id: str, producer: ProducerIdAndEpoch, *, commit: bool) -> None:
        """Serve EndTxn: commit or abort, and return once every partition has its marker.

        If a partition may have lost some of the transaction's records, the transaction is aborted
        and the producer gets PRODUCER_FENCED.
        """
        async with self._lock_entry(id) as entry:
            if (state := self.verify(id, producer)).is_ended(commit=commit):
                await self._write(entry, state)
                return
            try:
                with self._tracking_decision(entry, state):
                    ranges = await self._close(entry, state, commit=commit)
                    if commit:
                        await self._may_commit.wait()
                    await self._write(entry, state.ended(ranges, commit=commit))
            except TransactionDataLost:
                log.warning("aborting the transaction of %r, which may have lost records", id)
                await self._fence(entry)
                self.verify(id, producer)
            await self._finish_pending(entry)

    async def _close(
        self, entry: _TxnEntry, state: Transaction, *, commit: bool
    ) -> dict[TopicIdPartition, TxnOffsetRange]:
        """Close a transaction at its leaders, and return its offset range in each partition."""
        close = self._marker_channel.close(state, commit=commit)
        if not (commit and entry.unsynced):
            return await close
        # The new decision will replace `last_commit`, from which lost markers are written again, so
        # the previous commit's markers must be durable first. Doing both at once lets one sync
        # cover those markers and the new records.
        steps: list[Awaitable[Any]] = [
            close,
            self._marker_channel.sync_markers(state, entry.unsynced),
        ]
        ranges: dict[TopicIdPartition, TxnOffsetRange] = (await all_of(steps))[0]
        return ranges

    @contextmanager
    def commits_paused(self) -> Iterator[None]:
        """Hold back commit decisions while a backup picks its offsets. One caller at a time."""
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
                    await self._finish_or_expire(list(self._unfinished))
                await self._finish_or_expire(list(self._entries))

    async def _finish_or_expire(self, ids: Collection[str]) -> None:
        """Finish interrupted transactions, abort timed-out ones, and expire long-idle ids."""
        for id in ids:
            if id in self._entries and self._entries[id].lock.locked():
                continue  # This id may be waiting for a broker; do not hold up the others.
            with suppress(ApiError):  # A later check tries again.
                async with self._lock_entry(id) as entry:
                    if entry.state and entry.state.has_timed_out(now_ms()):
                        log.info("aborting the transaction of %r, which has timed out", id)
                        await self._fence(entry)
                    elif entry.state and now_ms() - entry.written_ms > self._expiry_ms:
                        await self._write(entry, None)

    @asynccontextmanager
    async def _lock_entry(self, id: str) -> AsyncIterator[_TxnEntry]:
        """Lock an id's entry and yield it, after writing any markers that are outstanding."""
        while True:
            await self.log.partition(id)
            entry = self._entries.setdefault(id, _TxnEntry(id))
            async with entry.lock:
                if self._entries.get(id) is not entry:
                    continue
                try:
                    with as_coordinator():
                        await self._finish_pending(entry)
                        yield entry
                    return
                finally:
                    if entry.state is None and self._entries.get(id) is entry:
                        del self._entries[id]

    @contextmanager
    def _tracking_decision(self, entry: _TxnEntry, state: Transaction) -> Iterator[None]:
        """Note that markers are due if the block appends a decision, even if the block then
        raises."""
        try:
            yield
        finally:
            if entry.state is not state:
                entry.unmarked = set(state.partitions)

    async def _fence(self, entry: _TxnEntry) -> None:
        """Raise the producer's epoch, aborting its transaction if one is ongoing."""
        state = entry.state
        assert state is not None
        with self._tracking_decision(entry, state):
            await self._write(entry, state.fenced())
        await self._finish_pending(entry)

    async def _finish_pending(self, entry: _TxnEntry) -> None:
        """Wait for an id's last record to be replicated, then write any outstanding markers."""
        if entry.is_unreplicated:
            await (await self.log.partition(entry.id)).replicated()
            self._require_still_coordinator(entry)
            entry.is_unreplicated = False
        if entry.unmarked is None or (state := entry.state) is None:
            return
        # An abort needs no sync: if its record is lost, `on_election` fences the producer.
        if state.phase is Phase.COMMITTED:
            await self._wait_until_durable(entry)
        await self._marker_channel.mark(state, entry.unmarked, entry.unsynced)
        self._require_still_coordinator(entry)
        entry.unmarked = None
        if state.phase is not Phase.ONGOING:
            self._unfinished.discard(entry.id)

    async def _wait_until_durable(self, entry: _TxnEntry) -> None:
        await all_durable([await self.log.partition(entry.id)], self._storage)
        self._require_still_coordinator(entry)

    def _require_still_coordinator(self, entry: _TxnEntry) -> None:
        """Raise NOT_COORDINATOR if the entry was dropped by a resignation during an await."""
        if self._entries.get(entry.id) is not entry:
            raise ApiError(Code.NOT_COORDINATOR, "the transactional id has moved")

    async def _write(self, entry: _TxnEntry, state: Transaction | None) -> None:
        """Append a state, or a tombstone for None, and wait as an acks=all produce would."""
        await self.log.write(entry.id, partial(self._append, entry, state))
        entry.is_unreplicated = False

    def _append(self, entry: _TxnEntry, state: Transaction | None, partition: Partition) -> None:
        """Append a state to the log and apply it in memory, with no await in between."""
        self._require_still_coordinator(entry)
        if state and state.phase is Phase.COMMITTED and not self._may_commit.is_set():
            raise Backpressure  # The pause began while this commit was waiting for room.
        growth_bytes = _size_bytes(entry.id, state) - _size_bytes(entry.id, entry.state)
        # Only a new id or an added partition is growth, so a transaction can always end.
        self.budget.require_room(entry.id, growth_bytes, Code.POLICY_VIOLATION)
        value = bytes([VERSION]) + msgspec.msgpack.encode(state) if state else None
        self.log.append(partition, [(entry.id.encode(), value)])
        self.budget.charge(entry.id, growth_bytes)
        if entry.state:
            del self._ids[entry.state.producer_id]
        if state:
            self._ids[state.producer_id] = entry.id
        entry.state, entry.written_ms, entry.is_unreplicated = state, now_ms(), True


def _size_bytes(id: str, state: Transaction | None) -> int:
    return _ID_BYTES + 2 * text_bytes(id) + _PARTITION_BYTES * state.widest if state else 0
