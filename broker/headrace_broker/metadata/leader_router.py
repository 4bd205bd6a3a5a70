"""Scatter-gather RPC: sends a request about some partitions to each of their leaders."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from headrace_broker.errors import ApiError, Code
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topics import Topic, TopicCatalog
from headrace_broker.net.peer_rpc import PeerMethod
from headrace_broker.tasks import all_of

Q = TypeVar("Q")
A = TypeVar("A")

QUICK_S = 15.0
READING_S = 6 * 3600.0
"""The timeout for a request that may read a whole topic. A leader's death ends the wait at once."""

LedPartitions = Sequence[tuple[Topic, Partition]]
Handler = Callable[[LedPartitions, Q], Awaitable[list[A]]]


class LeaderRpc(NamedTuple, Generic[Q, A]):
    """The definition of an RPC that takes a list of partitions and returns an answer for each."""

    name: str
    detail: Any
    answer: Any
    """`detail` is the type of the request's argument, and `answer` that of one partition's result.
    msgspec must be able to decode both."""
    timeout_s: float = QUICK_S

    @property
    def method(self) -> PeerMethod[tuple[list[TopicIdPartition], Q], list[A]]:
        return PeerMethod(self.name, tuple[list[TopicIdPartition], self.detail], list[self.answer])  # type: ignore[name-defined]


class LeaderRouter:
    """Both sides of a `LeaderRpc`: it calls partitions' leaders, and serves this broker's share."""

    def __init__(self, cluster: Cluster, topics: TopicCatalog) -> None:
        self._cluster = cluster
        self._topics = topics

    def register_handler(self, rpc: LeaderRpc[Q, A], handle: Handler[Q, A]) -> None:
        """Serve an RPC. `handle` is called only if this broker leads every partition named."""

        async def answer(asked: tuple[list[TopicIdPartition], Q]) -> list[A]:
            if not all(map(self._topics.find, asked[0])):
                raise ApiError(Code.LEADER_NOT_AVAILABLE, "a topic is being made or deleted")
            return await handle(self._led(asked[0]), asked[1])

        self._cluster.peers.register_handler(rpc.method, answer)

    def _led(self, parts: Sequence[TopicIdPartition]) -> LedPartitions:
        topics = self._topics
        return [(topic := topics.with_id(id), topic.partition(index)) for id, index in parts]

    async def ask(
        self, rpc: LeaderRpc[Q, A], parts: Sequence[TopicIdPartition], detail: Q
    ) -> list[A]:
        """Call the leaders concurrently, and return the answers in order. Raises `ApiError`."""
        cluster, shares = self._cluster, defaultdict(list)
        for part in parts:
            shares[cluster.leader_of(part)].append(part)
        found: dict[TopicIdPartition, A] = {}

        async def ask_one(leader: int, share: list[TopicIdPartition]) -> None:
            answers = await cluster.peers.call(
                leader, rpc.method, (share, detail), timeout_s=rpc.timeout_s
            )
            found.update(zip(share, answers, strict=True))

        await all_of(ask_one(*each) for each in shares.items())
        return [found[part] for part in parts]


def parts_of(topic: Topic) -> list[TopicIdPartition]:
    return [(topic.id, partition.index) for partition in topic.partitions]
