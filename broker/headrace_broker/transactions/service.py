"""The transaction coordinator's shell.

A record in `__transaction_state` is keyed by the id, and holds a version byte and a `Transaction`
as msgpack. That record is the decision, and markers follow it. Partitions spill independently, so
on a volatile tier a commit goes: sync the data, write the record, sync it, write the markers.

Markers need no sync of their own. A start looks at every transaction that is open in some
partition: it commits one that a record names by its offsets, keeps one that is ongoing, and
aborts the rest. After a lost hot tier it first fences every producer, since any of them may have
been told of writes that are gone.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from headrace.formats.batch import read_pairs
from headrace_broker.cluster.internal import InternalTopic, Producer
from headrace_broker.cluster.producer_ids import ProducerIds
from headrace_broker.cluster.topics import TRANSACTIONS_TOPIC, Topics
from headrace_broker.errors import Code, Refused, over_limit, require_version
from headrace_broker.groups.service import Groups
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.settings import Settings
from headrace_broker.tiers.storage import Stalled, Storage
from headrace_broker.transactions.state import MAX_TIMEOUT_MS, Phase, Transaction, unmapped

log = logging.getLogger(__name__)

VERSION = 1
_EXPIRY_MS = 7 * 24 * 60 * 60 * 1000
_TICK_S = 0.5
_TICKS_PER_SWEEP = 7200


@dataclass
class _Slot:
    id: str
    state: Transaction | None = None
    written_ms: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    unmarked: list[Partition] | None = None
    """Once it is decided, and until that is durable and every partition has its marker."""


class Transactions:
    def __init__(
        self,
        topics: Topics,
        storage: Storage,
        producer_ids: ProducerIds,
        groups: Groups,
        settings: Settings,
    ) -> None:
        self._log = InternalTopic(TRANSACTIONS_TOPIC, topics, storage)
        self._topics = topics
        self._storage = storage
        self._producer_ids = producer_ids
        self._groups = groups
        self._max_ids = settings.max_transactional_ids
        self._slots: dict[str, _Slot] = {}
        self._ids: dict[int, str] = {}
        """By producer id."""
        self._unfinished: set[str] = set()

    def get(self, id: str) -> Transaction | None:
        return self._slots[id].state if id in self._slots else None

    def all(self) -> dict[str, Transaction]:
        return {id: slot.state for id, slot in self._slots.items() if slot.state}

    def id_of(self, producer_id: int) -> str | None:
        return self._ids.get(producer_id)

    def has_fenced(self, producer_id: int, epoch: int) -> bool:
        state = self.get(self._ids.get(producer_id, ""))
        return state is not None and (state.producer_id, state.epoch) != (producer_id, epoch)

    async def load(self) -> None:
        """Groups must be loaded first, to hear of the markers that this writes."""
        before_loss = {}
        async for partition, header, batch in self._log.replay(skip_damage=False):
            for key, value in read_pairs(header, batch):
                id = (key or b"").decode()
                self._slots.pop(id, None)
                if value:
                    require_version(value[0], VERSION, of="a transaction's record")
                    state = msgspec.msgpack.decode(value[1:], type=Transaction)
                    self._slots[id] = _Slot(id, state, header.max_timestamp)
                    before_loss[id] = header.leader_epoch < partition.leader_epoch
        for id, state in self.all().items():
            self._ids[state.producer_id] = id
            if before_loss[id]:
                await self._write(self._slots[id], state.fenced())
            else:
                self._admit(id, state)
        await self._settle_open()

    async def _settle_open(self) -> None:
        commits = {each.last_commit.producer_id: each.last_commit for each in self.all().values()}
        for topic in list(self._topics.by_name.values()):
            for partition in topic.partitions:
                producers = partition.producers
                for id, first_offset in list(producers.open.items()):
                    commit = id in commits and commits[id].names(
                        (topic.id, partition.index),
                        open_offset=first_offset,
                        start_offset=partition.start_offset,
                    )
                    if commit or producers.admitted.get(id) != producers.epoch(id):
                        producer = Producer(id, producers.epoch(id))
                        await self._storage.with_room(
                            partial(self._mark, partition, producer, commit)
                        )

    async def init(self, id: str, timeout_ms: int, current: Producer | None) -> Producer:
        if not id:
            raise Refused(Code.INVALID_REQUEST, "a transactional id cannot be empty")
        if not 0 < timeout_ms <= MAX_TIMEOUT_MS:
            raise Refused(Code.INVALID_TRANSACTION_TIMEOUT, f"the most is {MAX_TIMEOUT_MS} ms")
        async with self._turn(id) as slot:
            if slot.state is None:
                if len(self._ids) >= self._max_ids:
                    raise over_limit("max_transactional_ids", self._max_ids)
                state = Transaction(await self._producer_ids.next(), timeout_ms)
            else:
                slot.state.require_known(current)
                if slot.state.phase is Phase.ONGOING:
                    await self._end(slot, commit=False, fence=True)
                spare_id = await self._producer_ids.next() if slot.state.is_exhausted else None
                state = slot.state.renewed(timeout_ms, current, spare_id)
            await self._write(slot, state)
            await self._storage.make_safe()  # An epoch that was handed out must not come again.
            return Producer(state.producer_id, state.epoch)

    def verify(self, id: str, producer: Producer) -> Transaction:
        if (state := self.get(id)) is None:
            raise unmapped()
        state.require_producer(*producer)
        return state

    async def add(self, id: str, producer: Producer, partitions: Collection[Partition]) -> None:
        async with self._turn(id) as slot:
            state = self.verify(id, producer)
            parts = [(partition.topic_id, partition.index) for partition in partitions]
            if (wider := state.including(parts, now_ms=now_ms())) != state:
                await self._write(slot, wider)
            self._admit(id, wider)

    async def end(self, id: str, producer: Producer, *, commit: bool) -> None:
        async with self._turn(id) as slot:
            if not self.verify(id, producer).is_ended(commit=commit):
                await self._end(slot, commit=commit, fence=False)

    async def run(self) -> None:
        while True:
            for _ in range(_TICKS_PER_SWEEP):
                await asyncio.sleep(_TICK_S)
                await self._review(list(self._unfinished))
            await self._review(list(self._slots))

    async def _review(self, ids: Collection[str]) -> None:
        """End what has timed out or was cut short, and forget ids that have long been idle."""
        for id in ids:
            with suppress(Refused):  # There is a next time.
                async with self._turn(id) as slot:
                    if slot.state and slot.state.has_timed_out(now_ms()):
                        log.info("aborting the transaction of %r, which has timed out", id)
                        await self._end(slot, commit=False, fence=True)
                    elif slot.state and now_ms() - slot.written_ms > _EXPIRY_MS:
                        await self._write(slot, None)

    @asynccontextmanager
    async def _turn(self, id: str) -> AsyncIterator[_Slot]:
        """Yield an id's slot to one caller at a time, with its last transaction finished."""
        while True:
            slot = self._slots.setdefault(id, _Slot(id))
            async with slot.lock:
                if self._slots.get(id) is not slot:
                    continue
                try:
                    await self._finish(slot)
                    yield slot
                    return
                except Stalled as stalled:
                    raise Refused(Code.COORDINATOR_NOT_AVAILABLE, str(stalled)) from None
                finally:
                    if slot.state is None:
                        del self._slots[id]

    def _partitions(self, state: Transaction) -> list[Partition]:
        found = []
        for topic_id, index in sorted(state.partitions):
            with suppress(Refused):  # Its topic has been deleted.
                found.append(self._topics.with_id(topic_id).partition(index))
        return found

    def _admit(self, id: str, state: Transaction) -> None:
        for partition in self._partitions(state):
            partition.producers.admitted[state.producer_id] = state.epoch
        if state.phase is Phase.ONGOING:
            self._unfinished.add(id)

    async def _end(self, slot: _Slot, *, commit: bool, fence: bool) -> None:
        state = slot.state
        assert state is not None
        partitions, first_offsets, end_offsets = self._partitions(state), {}, {}
        for partition in partitions:
            partition.producers.admitted.pop(state.producer_id, None)
            if (offset := partition.producers.open.get(state.producer_id)) is not None:
                first_offsets[partition.topic_id, partition.index] = offset
                end_offsets[partition.topic_id, partition.index] = partition.end_offset
        try:
            if commit:
                await self._storage.make_safe()  # And with the data, the last commit's markers.
            ended = (
                state.committed(first_offsets, end_offsets)
                if commit
                else state.fenced()
                if fence
                else state.aborted()
            )
            await self._write(slot, ended)
        finally:
            if slot.state is state:
                self._admit(slot.id, state)
            else:
                slot.unmarked = partitions
        await self._finish(slot)

    async def _finish(self, slot: _Slot) -> None:
        if slot.unmarked is None or (state := slot.state) is None:
            return
        commit, producer = state.phase is Phase.COMMITTED, Producer(state.producer_id, state.epoch)
        if commit:
            await self._storage.make_safe()
        while slot.unmarked:
            await self._storage.with_room(partial(self._mark, slot.unmarked[-1], producer, commit))
            slot.unmarked.pop()
        slot.unmarked = None
        self._unfinished.discard(slot.id)

    def _mark(self, partition: Partition, producer: Producer, commit: bool) -> None:
        if not partition.deleted:
            partition.end_transaction(*producer, commit=commit)
            self._groups.end_transaction(producer.id, partition, commit=commit)

    async def _write(self, slot: _Slot, state: Transaction | None) -> None:
        def step(partition: Partition) -> None:
            value = bytes([VERSION]) + msgspec.msgpack.encode(state) if state else None
            self._log.append(partition, [(slot.id.encode(), value)])
            if slot.state:
                del self._ids[slot.state.producer_id]
            if state:
                self._ids[state.producer_id] = slot.id
            slot.state, slot.written_ms = state, now_ms()

        await self._log.write(slot.id, step)
