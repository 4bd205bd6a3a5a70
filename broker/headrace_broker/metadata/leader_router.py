"""Questions about partitions, each of which goes to its leader."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import Part
from headrace_broker.metadata.topics import Topic, Topics
from headrace_broker.net.peer_rpc import Method
from headrace_broker.tasks import all_of

Q = TypeVar("Q")
A = TypeVar("A")

QUICK_S = 15.0
READING_S = 6 * 3600.0
"""For an answer that can mean reading a whole topic. A leader's death ends the wait at once."""

Led = Sequence[tuple[Topic, Partition]]
Handler = Callable[[Led, Q], Awaitable[list[A]]]


class Question(NamedTuple, Generic[Q, A]):
    name: str
    detail: Any
    answer: Any
    """Types that msgspec can decode. There is an answer for each partition."""
    timeout_s: float = QUICK_S

    @property
    def method(self) -> Method[tuple[list[Part], Q], list[A]]:
        return Method(self.name, tuple[list[Part], self.detail], list[self.answer])  # type: ignore[name-defined]


class Leaders:
    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._cluster = cluster
        self._topics = topics

    def offer(self, question: Question[Q, A], handle: Handler[Q, A]) -> None:
        async def answer(asked: tuple[list[Part], Q]) -> list[A]:
            if not all(map(self._topics.find, asked[0])):
                raise Refused(Code.LEADER_NOT_AVAILABLE, "a topic is being made or deleted")
            return await handle(self._led(asked[0]), asked[1])

        self._cluster.peers.offer(question.method, answer)

    def _led(self, parts: Sequence[Part]) -> Led:
        topics = self._topics
        return [(topic := topics.with_id(id), topic.partition(index)) for id, index in parts]

    async def ask(self, question: Question[Q, A], parts: Sequence[Part], detail: Q) -> list[A]:
        """Return an answer for each partition, in order. Raises `Refused`."""
        cluster, shares = self._cluster, defaultdict(list)
        for part in parts:
            shares[cluster.leader_of(part)].append(part)
        found: dict[Part, A] = {}

        async def ask_one(leader: int, share: list[Part]) -> None:
            answers = await cluster.peers.call(
                leader, question.method, (share, detail), timeout_s=question.timeout_s
            )
            found.update(zip(share, answers, strict=True))

        await all_of(ask_one(*each) for each in shares.items())
        return [found[part] for part in parts]


def parts_of(topic: Topic) -> list[Part]:
    return [(topic.id, partition.index) for partition in topic.partitions]
