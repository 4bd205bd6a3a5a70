"""A partition leader's part in transactions: admitting producers, closing, and writing markers.

`coordinator.py` explains the protocol. A producer is *admitted* to a partition once its coordinator
has confirmed that the partition is in its ongoing transaction, much as in KIP-890's verification.
The partition refuses transactional batches from any other producer.

Invariants:
- An outcome that a state proves (`Transaction.outcome`) is trusted however old the state is. But
  that a transaction is *not* ongoing is trusted only if the metadata store, read after the reply,
  shows that the broker that replied is still the coordinator.
- If a CLOSE or MARK for a producer arrives while we are asking its coordinator about it, the
  coordinator's reply is stale, and admits nothing.
- CLOSE is answered only once the followers have a batch of the transaction, or a batch appended
  after the request arrived. Otherwise a leader that has been replaced without knowing it could
  report no records for a transaction that its successor has records of.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.coordinator import GroupCoordinator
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
from headrace_broker.transactions.state import OpenTxn, Phase, Transaction, TxnOffsetRange

log = logging.getLogger(__name__)

_SWEEP_S = 1.0
_MAX_CONCURRENT_LOOKUPS = 32

_StatusByPartition = dict[Partition, tuple[int, int | None, int | None]]
"""One producer's status in each partition: the leader epoch, the first offset of its open
transaction, and the producer epoch that is admitted. Either of the last two may be None."""


class TxnPartitionLeader:
    """The transaction handling for all the partitions that this broker leads."""

    def __init__(
        self, topics: TopicCatalog, storage: Storage, groups: GroupCoordinator, cluster: Cluster
    ) -> None:
        self._topics = topics
        self._storage = storage
        self._groups = groups
        self.ids: dict[int, str] = {}
        """The transactional ids of the producers that were lately admitted here, by producer id."""
        self._cluster = cluster
        self._lookups: dict[asyncio.Event, int] = {}
        """The coordinator lookups in flight, each as an event with its producer id. A CLOSE or MARK
        for that producer sets the event, to say that the reply is stale."""
        cluster.peers.register_handler(CLOSE, self._handle_close)
        cluster.peers.register_handler(MARK, self._handle_mark)

    def _begin_request(self, state: Transaction, parts: list[TopicIdPartition]) -> list[Partition]:
        """Return the partitions of a CLOSE or MARK, and make the producer's lookups stale.

        Raises `ApiError` unless this broker is ready to lead all of them.
        """
        for stale, producer_id in self._lookups.items():
            if producer_id == state.producer_id:
                stale.set()
        partitions = []
        for part in parts:
            if (partition := self._topics.find(part)) is None or not self._is_ready(partition):
                raise ApiError(Code.NOT_LEADER_OR_FOLLOWER, "a partition is changing its leader")
            partitions.append(partition)
        return partitions

    def _is_ready(self, partition: Partition) -> bool:
        """Say whether a partition is led here and, if it is of `__consumer_offsets`, loaded.

        A marker in that topic must also be applied to the group coordinator's offsets in memory.
        """
        offsets = self._groups.log
        is_loading = partition in offsets.partitions and partition.index not in offsets.loaded
        return partition.is_leader and not is_loading

    async def _handle_close(
        self, request: TxnMarkerRequest
    ) -> dict[TopicIdPartition, TxnOffsetRange] | None:
        partitions, ranges = await self._storage.with_room(partial(self._close, request))
        epochs = request.state.loss_epochs
        may_have_lost = any(p.loss_epoch > epochs.get((p.topic_id, p.index), 0) for p in partitions)
        await self._wait_until_stored(partitions, request)
        return None if may_have_lost else ranges

    def _close(
        self, request: TxnMarkerRequest
    ) -> tuple[list[Partition], dict[TopicIdPartition, TxnOffsetRange]]:
        """Stop admitting a producer, and return the partitions and its offset ranges in them."""
        partitions, state = self._begin_request(request.state, request.parts), request.state
        producer = ProducerIdAndEpoch(state.producer_id, state.epoch)
        for partition in partitions:
            # This marker ends no transaction. It gives the followers something to replicate, which
            # proves that this broker is still the leader.
            if producer.id not in partition.producers.open:
                self._write_marker(partition, producer, request.commit)
        ranges = {}
        for partition in partitions:
            partition.producers.admitted.pop(producer.id, None)
            if (offset := partition.producers.open.get(producer.id)) is not None:
                offset_range = TxnOffsetRange(offset, partition.end_offset, partition.leader_epoch)
                ranges[partition.topic_id, partition.index] = offset_range
        return partitions, ranges

    async def _handle_mark(self, request: TxnMarkerRequest) -> None:
        await self._wait_until_stored(
            await self._write_markers(request.state, request.parts), request
        )

    async def mark_without_sync(self, state: Transaction, parts: list[TopicIdPartition]) -> None:
        """Write a commit's markers for a coordinator on this broker, which syncs them later."""
        await all_replicated(await self._write_markers(state, parts))

    async def _write_markers(
        self, state: Transaction, parts: list[TopicIdPartition]
    ) -> list[Partition]:
        partitions = self._begin_request(state, parts)
        for partition in partitions:
            admitted = partition.producers.admitted
            if admitted.get(state.producer_id, state.epoch) < state.epoch:
                del admitted[state.producer_id]
            await self._storage.with_room(partial(self._mark, partition, state))
        return partitions

    def _mark(self, partition: Partition, state: Transaction) -> None:
        id, producers = state.producer_id, partition.producers
        if id in producers.open:
            self._mark_if_decided(partition, id, state)
        elif state.phase is Phase.ABORTED and producers.epoch(id) < state.epoch:
            # As in Kafka, a fence marks every partition that was added, even one with no records.
            # The marker raises the producer's epoch here, so a repeated MARK writes no other.
            self._write_marker(partition, ProducerIdAndEpoch(id, state.epoch), False)

    async def _wait_until_stored(
        self, partitions: Collection[Partition], request: TxnMarkerRequest
    ) -> None:
        """Wait until the partitions' logs are durable for a commit, or replicated for an abort.

        Raises `ApiError` if any of them changes its leader epoch or stops being led here meanwhile.
        """
        epochs = [partition.leader_epoch for partition in partitions]
        await (
            all_durable(partitions, self._storage) if request.commit else all_replicated(partitions)
        )
        for partition, epoch in zip(partitions, epochs, strict=True):
            partition.is_committed(0, epoch=epoch)

    def _write_marker(
        self, partition: Partition, producer: ProducerIdAndEpoch, commit: bool
    ) -> None:
        if not partition.deleted:
            partition.end_transaction(*producer, commit=commit)
            self._groups.end_transaction(producer.id, partition, commit=commit)

    def _mark_if_decided(self, partition: Partition, id: int, state: Transaction) -> None:
        """Write the marker of a producer's open transaction, if `state` proves its outcome."""
        if (commit := _outcome(partition, id, state)) is not None:
            if not self._is_ready(partition):
                raise partition.not_leader_error()
            own_epoch = partition.producers.epoch(id)
            epoch = max(own_epoch, state.epoch if id == state.producer_id else 0)
            self._write_marker(partition, ProducerIdAndEpoch(id, epoch), commit)
            # The transaction's CLOSE may have gone to another leader, leaving it admitted here.
            partition.producers.admitted.pop(id, None)

    async def verify_transaction(
        self, partition: Partition, producer: ProducerIdAndEpoch, id: str | None = None
    ) -> None:
        """Admit a producer to a partition, asking its coordinator if it is not admitted yet.

        Raises `ApiError` unless the partition is in that producer's ongoing transaction.
        """
        part = (partition.topic_id, partition.index)
        while partition.producers.admitted.get(producer.id) != producer.epoch:
            with self._tracking_lookup(producer.id) as stale:
                found = await self._ask_coordinator(producer.id, id)
                if not (found.state and found.state.admits(part, producer)):
                    await self._require_current_coordinator(found)
                    if found.state:
                        found.state.require_producer(*producer)
                    raise ApiError(Code.INVALID_TXN_STATE, "the partition is not in a transaction")
                await self._storage.with_room(
                    partial(self._mark_if_decided, partition, producer.id, found.state)
                )
                if not partition.is_leader:
                    raise partition.not_leader_error()
                if not stale.is_set():
                    self._admit_all(found.id or "", found.state)
            if _is_open_since_loss(partition, producer.id):
                await self._resolve(
                    producer.id, {partition: _producer_status(partition, producer.id)}
                )

    @contextmanager
    def admitting(self, id: str, state: Transaction) -> Iterator[None]:
        """Admit a producer to its partitions led here, once the `with` block has stored `state`.

        A coordinator on this broker uses this, so that the producer's writes need no INQUIRE.
        """
        with self._tracking_lookup(state.producer_id) as stale:
            yield
            if not stale.is_set():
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
    def _tracking_lookup(self, producer_id: int) -> Iterator[asyncio.Event]:
        """Yield an event that is set if a CLOSE or MARK for the producer arrives in the block."""
        self._lookups[stale := asyncio.Event()] = producer_id
        try:
            yield stale
        finally:
            del self._lookups[stale]

    def _state_partitions(self) -> list[TopicIdPartition]:
        return list(self._cluster.cache.parts([TRANSACTIONS_TOPIC]))

    async def _ask_coordinator(self, producer_id: int, id: str | None = None) -> ProducerTxnState:
        """Ask a producer's coordinator for its state, or every coordinator if that finds none."""
        cluster, state_parts = self._cluster, self._state_partitions()
        ask: Callable[[int], Awaitable[ProducerTxnState]]
        ask = partial(cluster.peers.call, method=INQUIRE, request=producer_id)
        if state_parts and (id := id or self.ids.get(producer_id)):
            found = await ask(cluster.leader_of(state_parts[index_for(id, len(state_parts))]))
            if found.state:
                return found
        leaders = {
            each.leader for each in map(cluster.cache.partition_state, state_parts) if each
        } - {NO_LEADER}
        nothing = ProducerTxnState({})
        asking = [asyncio.ensure_future(ask(leader)) for leader in leaders]
        try:
            for answer in asyncio.as_completed(asking):
                # A broker that fails to reply adds no leader epochs, so
                # `_require_current_coordinator` will not trust the result.
                with suppress(ApiError):
                    if (found := await answer).state:
                        return found
                    nothing.leader_epochs |= found.leader_epochs
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        return nothing

    async def _require_current_coordinator(self, found: ProducerTxnState) -> None:
        """Raise `ApiError` unless the metadata store confirms that a reply's coordinator is
        current.

        If no coordinator knew the producer, that must hold for every `__transaction_state`
        partition.
        """
        cache = self._cluster.cache
        await cache.catch_up()
        state_parts = self._state_partitions()
        for part in (
            [state_parts[index_for(found.id, len(state_parts))]] if found.id else state_parts
        ):
            partition_state = cache.partition_state(part)
            if not partition_state or partition_state.leader_epoch != found.leader_epochs.get(
                part[1]
            ):
                raise ApiError(Code.LEADER_NOT_AVAILABLE, "the transaction's coordinator is moving")

    async def run(self) -> None:
        """Every second, resolve each producer whose status is unchanged since the last sweep."""
        before: dict[int, _StatusByPartition] = {}
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = self._producer_statuses() if TRANSACTIONS_TOPIC in self._topics.by_name else {}
            self.ids = {id: name for id, name in self.ids.items() if id in now or id in before}
            unchanged = [
                (id, same)
                for id in now.keys() & before.keys()
                if (same := {p: how for p, how in now[id].items() if before[id].get(p) == how})
            ]
            await self._resolve_each(unchanged)
            before = now

    async def resolve_open(self) -> None:
        """Inquire at once about every open transaction, and write the markers that are missing."""
        await self._resolve_each(list(self._producer_statuses().items()))

    async def _resolve_each(self, statuses: list[tuple[int, _StatusByPartition]]) -> None:
        for start in range(0, len(statuses), _MAX_CONCURRENT_LOOKUPS):
            with suppress(ApiError):  # The next sweep asks again.
                some = statuses[start : start + _MAX_CONCURRENT_LOOKUPS]
                await all_of(self._resolve(*each) for each in some)

    def _producer_statuses(self) -> dict[int, _StatusByPartition]:
        """Return the status of each producer that is admitted or has a transaction open here."""
        found: defaultdict[int, _StatusByPartition] = defaultdict(dict)
        for topic in self._topics.by_name.values():
            for partition in topic.partitions:
                producers = partition.producers
                if (producers.open or producers.admitted) and self._is_ready(partition):
                    for id in producers.open.keys() | producers.admitted.keys():
                        found[id][partition] = _producer_status(partition, id)
        return found

    async def _resolve(self, id: int, status: _StatusByPartition) -> None:
        """Ask about a producer, write its missing markers, and abort what cannot be committed."""
        with self._tracking_lookup(id) as stale:
            found = await self._ask_coordinator(id)
            state, orphaned = found.state, []
            for partition, (_, _, admitted) in status.items():
                if state:
                    await self._storage.with_room(
                        partial(self._mark_if_decided, partition, id, state)
                    )
                epoch = (
                    partition.producers.epoch(id) if id in partition.producers.open else admitted
                )
                part = (partition.topic_id, partition.index)
                is_admitted = state and epoch is not None and state.admits(part, (id, epoch))
                if not is_admitted or _is_open_since_loss(partition, id):
                    orphaned.append(partition)
            if orphaned:
                await self._require_current_coordinator(found)
            for partition in orphaned:
                abort = partial(self._abort_orphan, partition, id, status[partition], stale)
                await self._storage.with_room(abort)

    def _abort_orphan(
        self, partition: Partition, id: int, old_status: object, stale: asyncio.Event
    ) -> None:
        """Abort and stop admitting a producer, unless its status changed during the lookup."""
        if (
            stale.is_set()
            or _producer_status(partition, id) != old_status
            or not self._is_ready(partition)
        ):
            return
        if id in partition.producers.open:
            log.info("aborting what producer %d has open, which is in no transaction", id)
            self._write_marker(
                partition, ProducerIdAndEpoch(id, partition.producers.epoch(id)), False
            )
        partition.producers.admitted.pop(id, None)


def _is_open_since_loss(partition: Partition, id: int) -> bool:
    """Say whether a producer's open transaction began before the partition's last unclean election.

    Unless a coordinator has committed it already, such a transaction can only be aborted. Either
    its marker was lost, or it is ongoing and CLOSE will report that it may have lost records.
    """
    offset = partition.producers.open.get(id)
    return offset is not None and 0 <= partition.epoch_at(offset) < partition.loss_epoch


def _producer_status(partition: Partition, id: int) -> tuple[int, int | None, int | None]:
    producers = partition.producers
    return partition.leader_epoch, producers.open.get(id), producers.admitted.get(id)


def _outcome(partition: Partition, id: int, state: Transaction) -> bool | None:
    if (offset := partition.producers.open.get(id)) is None:
        return None
    part, epoch = (partition.topic_id, partition.index), partition.producers.epoch(id)
    return state.outcome(OpenTxn(part, id, epoch, offset, partition.epoch_at(offset)))
