"""The partitions of transactions in a cluster, as their coordinator reaches them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from headrace_broker.cluster.placement import NOBODY, Part
from headrace_broker.cluster.service import Cluster
from headrace_broker.peers.service import Method, all_of
from headrace_broker.transactions.orders import CLOSE, MARK, Order
from headrace_broker.transactions.participants import Torn
from headrace_broker.transactions.state import Extent, Phase, Transaction

T = TypeVar("T")


class RemoteParticipants:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def loss_epochs(self, parts: Iterable[Part]) -> dict[Part, int]:
        placements = ((part, self._cluster.view.placement(part)) for part in parts)
        return {part: found.loss.leader_epoch for part, found in placements if found}

    def admit(self, state: Transaction) -> None:
        """Leaders ask."""

    def dismiss(self, state: Transaction) -> None:
        """Leaders hear of it with the markers, so one that is down delays no other's."""

    async def close(self, state: Transaction, *, commit: bool) -> dict[Part, Extent]:
        answers = await self._order(CLOSE, state, set(state.partitions), commit)
        if None in answers:
            raise Torn
        return {part: extent for each in answers if each for part, extent in each.items()}

    async def mark(self, state: Transaction, unmarked: set[Part]) -> None:
        await self._order(MARK, state, unmarked, state.phase is Phase.COMMITTED)

    async def _order(
        self, method: Method[Order, T], state: Transaction, left: set[Part], commit: bool
    ) -> list[T]:
        by_leader = defaultdict(list)
        for part in list(left):
            if placement := self._cluster.view.placement(part):
                by_leader[placement.leader].append(part)
            else:
                left.remove(part)  # Its topic has been deleted.

        async def order(leader: int, parts: list[Part]) -> T:
            if leader == NOBODY:
                leader = self._cluster.leader_of(parts[0])
            answer = await self._cluster.peers.call(leader, method, Order(state, parts, commit))
            left.difference_update(parts)
            return answer

        return await all_of(order(*each) for each in by_leader.items())
