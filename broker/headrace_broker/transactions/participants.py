"""The partitions of transactions, as their coordinator sees them."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Protocol

from headrace_broker.cluster.internal import Producer
from headrace_broker.cluster.placement import Part
from headrace_broker.cluster.topics import Topics
from headrace_broker.groups.service import Groups
from headrace_broker.log.partition import Partition
from headrace_broker.tiers.storage import Storage
from headrace_broker.transactions.state import Extent, Open, Phase, Transaction


class Torn(Exception):
    """A partition may have lost some of a transaction's records."""


class Participants(Protocol):
    """Whatever waits may raise `Refused`, and may then be called again."""

    def loss_epochs(self, parts: Iterable[Part]) -> dict[Part, int]: ...

    def admit(self, state: Transaction) -> None: ...

    async def close(self, state: Transaction, *, commit: bool) -> dict[Part, Extent]:
        """Stop a transaction's writes and, for a commit, make them safe. Raises `Torn`."""

    def dismiss(self, state: Transaction) -> None:
        """Stop the writes of a transaction whose producer is about to be fenced."""

    async def mark(self, state: Transaction, unmarked: set[Part]) -> None:
        """Write the markers of a state's last transaction, taking each from `unmarked`."""


class LocalParticipants:
    """Those of a single broker. Markers need no sync, since `settle_open` writes them again."""

    def __init__(self, topics: Topics, storage: Storage, groups: Groups) -> None:
        self._topics = topics
        self._storage = storage
        self._groups = groups

    def loss_epochs(self, parts: Iterable[Part]) -> dict[Part, int]:
        return {}  # After a loss, a start fences every producer.

    def admit(self, state: Transaction) -> None:
        for partition in filter(None, map(self._topics.find, state.partitions)):
            partition.producers.admitted[state.producer_id] = state.epoch

    async def close(self, state: Transaction, *, commit: bool) -> dict[Part, Extent]:
        extents = close_here(filter(None, map(self._topics.find, state.partitions)), state)
        if commit:
            await self._storage.make_safe()  # And with the data, the last commit's markers.
        return extents

    def dismiss(self, state: Transaction) -> None:
        close_here(filter(None, map(self._topics.find, state.partitions)), state)

    async def mark(self, state: Transaction, unmarked: set[Part]) -> None:
        commit, producer = state.phase is Phase.COMMITTED, Producer(state.producer_id, state.epoch)
        for part in sorted(unmarked):
            if partition := self._topics.find(part):
                await self._mark(partition, producer, commit)
            unmarked.remove(part)

    async def settle_open(self, states: Collection[Transaction]) -> None:
        """At a start: commit what a record names, keep what is ongoing, and abort the rest."""
        commits = {each.last_commit.producer_id: each for each in states}
        for topic in list(self._topics.by_name.values()):
            for partition in topic.partitions:
                producers = partition.producers
                for id in list(producers.open):
                    commit = id in commits and bool(commits[id].outcome(open_in(partition, id)))
                    if commit or producers.admitted.get(id) != producers.epoch(id):
                        await self._mark(partition, Producer(id, producers.epoch(id)), commit)

    async def _mark(self, partition: Partition, producer: Producer, commit: bool) -> None:
        write = partial(write_marker, partition, self._groups, producer, commit)
        await self._storage.with_room(write)


def write_marker(partition: Partition, groups: Groups, producer: Producer, commit: bool) -> None:
    if not partition.deleted:
        partition.end_transaction(*producer, commit=commit)
        groups.end_transaction(producer.id, partition, commit=commit)


def open_in(partition: Partition, producer_id: int) -> Open:
    producers, part = partition.producers, (partition.topic_id, partition.index)
    offset, epoch = producers.open[producer_id], producers.epoch(producer_id)
    leader_epoch = partition.epoch_at(offset)
    return Open(part, producer_id, epoch, offset, leader_epoch)


def close_here(partitions: Iterable[Partition], state: Transaction) -> dict[Part, Extent]:
    extents = {}
    for partition in partitions:
        partition.producers.admitted.pop(state.producer_id, None)
        if (offset := partition.producers.open.get(state.producer_id)) is not None:
            extent = Extent(offset, partition.end_offset, partition.leader_epoch)
            extents[partition.topic_id, partition.index] = extent
    return extents
