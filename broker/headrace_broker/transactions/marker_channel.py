"""Sends a coordinator's CLOSE and MARK requests to the leaders of a transaction's partitions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import NO_LEADER, TopicIdPartition
from headrace_broker.net.peer_rpc import PeerMethod
from headrace_broker.tasks import all_of
from headrace_broker.transactions.messages import CLOSE, MARK, TxnMarkerRequest
from headrace_broker.transactions.partition_leader import TxnPartitionLeader
from headrace_broker.transactions.state import Phase, Transaction, TxnOffsetRange

T = TypeVar("T")


class TransactionDataLost(Exception):
    """A partition may have lost some of a transaction's records."""


class MarkerChannel:
    """The coordinator's client for partition leaders, like Kafka's TransactionMarkerChannelManager.

    Each async method may raise `ApiError`, and is then safe to call again.
    """

    def __init__(self, cluster: Cluster, local: TxnPartitionLeader) -> None:
        self._cluster = cluster
        self._local = local

    def loss_epochs(self, parts: Iterable[TopicIdPartition]) -> dict[TopicIdPartition, int]:
        """Return the leader epoch of each partition's last unclean election."""
        partition_states = ((part, self._cluster.cache.partition_state(part)) for part in parts)
        return {part: found.loss.leader_epoch for part, found in partition_states if found}

    async def close(
        self, state: Transaction, *, commit: bool
    ) -> dict[TopicIdPartition, TxnOffsetRange]:
        """Stop a transaction's writes and, for a commit, make them durable.

        Returns the transaction's offset range in each partition where it has records. Raises
        `TransactionDataLost`.
        """
        answers = await all_of(
            self._call(leader, CLOSE, TxnMarkerRequest(state, parts, commit))
            for leader, parts in self._by_leader(state.partitions).items()
        )
        if None in answers:
            raise TransactionDataLost
        return {
            part: offset_range for each in answers if each for part, offset_range in each.items()
        }

    async def mark(
        self, state: Transaction, unmarked: set[TopicIdPartition], unsynced: set[TopicIdPartition]
    ) -> None:
        """Write the markers of a decided transaction, removing each partition from `unmarked`.

        Commit markers on this broker are replicated but not synced, so their partitions are added
        to `unsynced`.
        """
        commit = state.phase is Phase.COMMITTED

        async def mark(leader: int, parts: list[TopicIdPartition]) -> None:
            if commit and leader == self._cluster.node_id:
                unsynced.update(parts)
                await self._local.mark_without_sync(state, parts)
            else:
                await self._call(leader, MARK, TxnMarkerRequest(state, parts, commit))
                unsynced.difference_update(parts if commit else ())
            unmarked.difference_update(parts)

        await all_of(mark(*each) for each in self._by_leader(unmarked).items())

    async def sync_markers(self, state: Transaction, unsynced: set[TopicIdPartition]) -> None:
        """Make the last commit's markers durable, and write again any that have been lost."""
        await all_of(
            self._call(leader, MARK, TxnMarkerRequest(state, parts, True))
            for leader, parts in self._by_leader(unsynced).items()
        )
        unsynced.clear()

    def _by_leader(self, parts: Iterable[TopicIdPartition]) -> dict[int, list[TopicIdPartition]]:
        """Group partitions by their leader, leaving out those of deleted topics."""
        found = defaultdict(list)
        for part in parts:
            if partition_state := self._cluster.cache.partition_state(part):
                found[partition_state.leader].append(part)
        return found

    async def _call(
        self, leader: int, method: PeerMethod[TxnMarkerRequest, T], request: TxnMarkerRequest
    ) -> T:
        if leader == NO_LEADER:
            leader = self._cluster.leader_of(request.parts[0])
        return await self._cluster.peers.call(leader, method, request)
