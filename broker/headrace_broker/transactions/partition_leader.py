"""A leader's part in the transactions of a cluster. `orders` has the protocol.

Invariants:
- Any state proves some outcomes for ever (`Transaction.outcome`). That a transaction is *not*
  ongoing is believed only from a broker that the store, asked afterwards, has as coordinator.
- An answer that a close or a mark has overtaken admits nothing.
- A close is answered only once the followers have a batch of the transaction, or a newer one than
  the order. A leader that has been replaced unawares knows nothing of what its successor has.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.service import GroupCoordinator
from headrace_broker.log.partition import Partition, all_durable, all_replicated
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch, index_for
from headrace_broker.metadata.partition_state import NO_LEADER, TopicIdPartition
from headrace_broker.metadata.topics import TRANSACTIONS_TOPIC, TopicCatalog
from headrace_broker.tasks import all_of
from headrace_broker.tiers.storage import Storage
from headrace_broker.transactions.messages import (
    CLOSE,
    INQUIRE,
    MARK,
    ProducerTxnState,
    TxnMarkerRequest,
)
from headrace_broker.transactions.state import OpenTxn, Transaction, TxnOffsetRange

log = logging.getLogger(__name__)

_SWEEP_S = 1.0
_INQUIRIES_AT_ONCE = 32

_Standing = dict[Partition, tuple[int, int | None, int | None]]
"""A producer's: the leader epoch, where it has a transaction open, and its admitted epoch."""


class TxnPartitionLeader:
    def __init__(
        self, topics: TopicCatalog, storage: Storage, groups: GroupCoordinator, cluster: Cluster
    ) -> None:
        self._topics = topics
        self._storage = storage
        self._groups = groups
        self.ids: dict[int, str] = {}
        """By producer id, the transactional ids that have lately written here."""
        self._cluster = cluster
        self._inquiries: dict[asyncio.Event, int] = {}
        """Those under way, with their producer ids. One that is set has been overtaken."""
        cluster.peers.register_handler(CLOSE, self._close_here)
        cluster.peers.register_handler(MARK, self._mark_here)

    def _led(self, state: Transaction, parts: list[TopicIdPartition]) -> list[Partition]:
        for overtaken, producer_id in self._inquiries.items():
            if producer_id == state.producer_id:
                overtaken.set()
        partitions = []
        for part in parts:
            if (partition := self._topics.find(part)) is None or not self._is_ready(partition):
                raise ApiError(Code.NOT_LEADER_OR_FOLLOWER, "a partition is changing its leader")
            partitions.append(partition)
        return partitions

    def _is_ready(self, partition: Partition) -> bool:
        """A marker among a group's offsets must also reach them in memory."""
        offsets = self._groups.log
        is_loading = partition in offsets.partitions and partition.index not in offsets.loaded
        return partition.is_leader and not is_loading

    async def _close_here(
        self, order: TxnMarkerRequest
    ) -> dict[TopicIdPartition, TxnOffsetRange] | None:
        partitions, extents = await self._storage.with_room(partial(self._close, order))
        epochs = order.state.loss_epochs
        is_torn = any(p.loss_epoch > epochs.get((p.topic_id, p.index), 0) for p in partitions)
        await self._secure(partitions, order)
        return None if is_torn else extents

    def _close(
        self, order: TxnMarkerRequest
    ) -> tuple[list[Partition], dict[TopicIdPartition, TxnOffsetRange]]:
        partitions, state = self._led(order.state, order.parts), order.state
        producer = ProducerIdAndEpoch(state.producer_id, state.epoch)
        for partition in partitions:
            if producer.id not in partition.producers.open:  # So this marker ends nothing.
                self._write_marker(partition, producer, False)
        extents = {}
        for partition in partitions:
            partition.producers.admitted.pop(producer.id, None)
            if (offset := partition.producers.open.get(producer.id)) is not None:
                extent = TxnOffsetRange(offset, partition.end_offset, partition.leader_epoch)
                extents[partition.topic_id, partition.index] = extent
        return partitions, extents

    async def _mark_here(self, order: TxnMarkerRequest) -> None:
        await self._secure(await self._write_markers(order.state, order.parts), order)

    async def mark_without_sync(self, state: Transaction, parts: list[TopicIdPartition]) -> None:
        """Write a commit's markers for a coordinator on this broker, which syncs them later."""
        await all_replicated(await self._write_markers(state, parts))

    async def _write_markers(
        self, state: Transaction, parts: list[TopicIdPartition]
    ) -> list[Partition]:
        partitions = self._led(state, parts)
        for partition in partitions:
            admitted = partition.producers.admitted
            if admitted.get(state.producer_id, state.epoch) < state.epoch:
                del admitted[state.producer_id]
            await self._storage.with_room(partial(self._end, partition, state.producer_id, state))
        return partitions

    async def _secure(self, partitions: Collection[Partition], order: TxnMarkerRequest) -> None:
        """Raises `ApiError` unless each is still led in the epoch that it is in now."""
        epochs = [partition.leader_epoch for partition in partitions]
        await (
            all_durable(partitions, self._storage) if order.commit else all_replicated(partitions)
        )
        for partition, epoch in zip(partitions, epochs, strict=True):
            partition.is_committed(0, epoch=epoch)

    def _write_marker(
        self, partition: Partition, producer: ProducerIdAndEpoch, commit: bool
    ) -> None:
        if not partition.deleted:
            partition.end_transaction(*producer, commit=commit)
            self._groups.end_transaction(producer.id, partition, commit=commit)

    def _end(self, partition: Partition, id: int, state: Transaction) -> None:
        """Write the marker of what a producer has open, if a state proves its outcome."""
        if (commit := _outcome(partition, id, state)) is not None:
            if not self._is_ready(partition):
                raise partition.not_leader_error()
            own_epoch = partition.producers.epoch(id)
            epoch = max(own_epoch, state.epoch if id == state.producer_id else 0)
            self._write_marker(partition, ProducerIdAndEpoch(id, epoch), commit)
            partition.producers.admitted.pop(id, None)  # Its close may have gone to another leader.

    async def verify_transaction(
        self, partition: Partition, producer: ProducerIdAndEpoch, id: str | None = None
    ) -> None:
        """Admit a producer if its coordinator has it in a transaction here, or else refuse it."""
        part = (partition.topic_id, partition.index)
        while partition.producers.admitted.get(producer.id) != producer.epoch:
            with self._inquiry(producer.id) as overtaken:
                found = await self._find(producer.id, id)
                if not (found.state and found.state.admits(part, producer)):
                    await self._require_current(found)
                    if found.state:
                        found.state.require_producer(*producer)
                    raise ApiError(Code.INVALID_TXN_STATE, "the partition is not in a transaction")
                await self._storage.with_room(
                    partial(self._end, partition, producer.id, found.state)
                )
                if not partition.is_leader:
                    raise partition.not_leader_error()
                if not overtaken.is_set():
                    self._admit_all(found.id or "", found.state)
            if _is_open_since_loss(partition, producer.id):
                await self._resolve(producer.id, {partition: _standing(partition, producer.id)})

    @contextmanager
    def admitting(self, id: str, state: Transaction) -> Iterator[None]:
        """Admit a transaction to the partitions led here, once the block has stored its state.

        For a coordinator on this broker, whose producers' writes then need no inquiry.
        """
        with self._inquiry(state.producer_id) as overtaken:
            yield
            if not overtaken.is_set():
                self._admit_all(id, state)

    def _admit_all(self, id: str, state: Transaction) -> None:
        producer_id = state.producer_id
        self.ids[producer_id] = id
        for each in filter(None, map(self._topics.find, state.partitions)):
            # New records must not join an earlier transaction that still lacks its marker.
            has_ended = _outcome(each, producer_id, state) is not None
            if each.is_leader and not (has_ended or _is_open_since_loss(each, producer_id)):
                each.producers.admitted[producer_id] = state.epoch

    @contextmanager
    def _inquiry(self, producer_id: int) -> Iterator[asyncio.Event]:
        self._inquiries[overtaken := asyncio.Event()] = producer_id
        try:
            yield overtaken
        finally:
            del self._inquiries[overtaken]

    def _logs(self) -> list[TopicIdPartition]:
        return list(self._cluster.cache.parts([TRANSACTIONS_TOPIC]))

    async def _find(self, producer_id: int, id: str | None = None) -> ProducerTxnState:
        """Ask an id's coordinator or, if the id is not known here, every coordinator."""
        cluster, logs = self._cluster, self._logs()
        ask: Callable[[int], Awaitable[ProducerTxnState]]
        ask = partial(cluster.peers.call, method=INQUIRE, request=producer_id)
        if logs and (id := id or self.ids.get(producer_id)):
            found = await ask(cluster.leader_of(logs[index_for(id, len(logs))]))
            if found.state:
                return found
        leaders = {each.leader for each in map(cluster.cache.partition_state, logs) if each} - {
            NO_LEADER
        }
        nothing = ProducerTxnState({})
        asking = [asyncio.ensure_future(ask(leader)) for leader in leaders]
        try:
            for answer in asyncio.as_completed(asking):
                with suppress(ApiError):  # Then its partitions stay unaccounted for.
                    if (found := await answer).state:
                        return found
                    nothing.leader_epochs |= found.leader_epochs
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        return nothing

    async def _require_current(self, found: ProducerTxnState) -> None:
        cache = self._cluster.cache
        await cache.catch_up()
        logs = self._logs()
        for part in [logs[index_for(found.id, len(logs))]] if found.id else logs:
            partition_state = cache.partition_state(part)
            if not partition_state or partition_state.leader_epoch != found.leader_epochs.get(
                part[1]
            ):
                raise ApiError(Code.LEADER_NOT_AVAILABLE, "the transaction's coordinator is moving")

    async def run(self) -> None:
        """Inquire about each producer that has not moved since the last look."""
        before: dict[int, _Standing] = {}
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = self._standings() if TRANSACTIONS_TOPIC in self._topics.by_name else {}
            self.ids = {id: name for id, name in self.ids.items() if id in now or id in before}
            still = [
                (id, same)
                for id in now.keys() & before.keys()
                if (same := {p: how for p, how in now[id].items() if before[id].get(p) == how})
            ]
            await self._resolve_each(still)
            before = now

    async def resolve_open(self) -> None:
        """Inquire at once about every open transaction, and write the markers that are missing."""
        await self._resolve_each(list(self._standings().items()))

    async def _resolve_each(self, standings: list[tuple[int, _Standing]]) -> None:
        for start in range(0, len(standings), _INQUIRIES_AT_ONCE):
            with suppress(ApiError):  # The next sweep asks again.
                some = standings[start : start + _INQUIRIES_AT_ONCE]
                await all_of(self._resolve(*each) for each in some)

    def _standings(self) -> dict[int, _Standing]:
        found: defaultdict[int, _Standing] = defaultdict(dict)
        for topic in self._topics.by_name.values():
            for partition in topic.partitions:
                producers = partition.producers
                if (producers.open or producers.admitted) and self._is_ready(partition):
                    for id in producers.open.keys() | producers.admitted.keys():
                        found[id][partition] = _standing(partition, id)
        return found

    async def _resolve(self, id: int, standing: _Standing) -> None:
        with self._inquiry(id) as overtaken:
            found = await self._find(id)
            state, strays = found.state, []
            for partition, (_, _, admitted) in standing.items():
                if state:
                    await self._storage.with_room(partial(self._end, partition, id, state))
                epoch = (
                    partition.producers.epoch(id) if id in partition.producers.open else admitted
                )
                part = (partition.topic_id, partition.index)
                is_admitted = state and epoch is not None and state.admits(part, (id, epoch))
                if not is_admitted or _is_open_since_loss(partition, id):
                    strays.append(partition)
            if strays:
                await self._require_current(found)
            for partition in strays:
                abort = partial(self._abort, partition, id, standing[partition], overtaken)
                await self._storage.with_room(abort)

    def _abort(self, partition: Partition, id: int, was: object, overtaken: asyncio.Event) -> None:
        if overtaken.is_set() or _standing(partition, id) != was or not self._is_ready(partition):
            return
        if id in partition.producers.open:
            log.info("aborting what producer %d has open, which is in no transaction", id)
            self._write_marker(
                partition, ProducerIdAndEpoch(id, partition.producers.epoch(id)), False
            )
        partition.producers.admitted.pop(id, None)


def _is_open_since_loss(partition: Partition, id: int) -> bool:
    """Say whether a producer's open transaction began before the partition lost records.

    Unless a coordinator has committed it already, such a transaction can only be aborted. Either
    its marker was lost, or it is ongoing and its close will find it torn.
    """
    offset = partition.producers.open.get(id)
    return offset is not None and 0 <= partition.epoch_at(offset) < partition.loss_epoch


def _standing(partition: Partition, id: int) -> tuple[int, int | None, int | None]:
    producers = partition.producers
    return partition.leader_epoch, producers.open.get(id), producers.admitted.get(id)


def _outcome(partition: Partition, id: int, state: Transaction) -> bool | None:
    if (offset := partition.producers.open.get(id)) is None:
        return None
    part, epoch = (partition.topic_id, partition.index), partition.producers.epoch(id)
    return state.outcome(OpenTxn(part, id, epoch, offset, partition.epoch_at(offset)))
