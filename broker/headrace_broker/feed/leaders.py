"""Questions about partitions, each of which goes to its leader."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from headrace.formats.feed import Broker, Routes
from headrace_broker.access.callers import Caller
from headrace_broker.cluster.placement import Part
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import Partition
from headrace_broker.node import Node
from headrace_broker.peers.service import Method, all_of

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
    def __init__(self, node: Node) -> None:
        self._node = node

    def offer(self, question: Question[Q, A], handle: Handler[Q, A]) -> None:
        async def answer(asked: tuple[list[Part], Q]) -> list[A]:
            if not all(map(self._node.topics.find, asked[0])):
                raise Refused(Code.LEADER_NOT_AVAILABLE, "a topic is being made or deleted")
            return await handle(self._led(asked[0]), asked[1])

        self._node.cluster.peers.offer(question.method, answer)

    def _led(self, parts: Sequence[Part]) -> Led:
        topics = self._node.topics
        return [(topic := topics.with_id(id), topic.partition(index)) for id, index in parts]

    async def ask(self, question: Question[Q, A], parts: Sequence[Part], detail: Q) -> list[A]:
        """Return an answer for each partition, in order. Raises `Refused`."""
        cluster, shares = self._node.cluster, defaultdict(list)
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

    def routes(self, topic: Topic, caller: Caller) -> Routes | None:
        """Return where a trainer finds a topic's partitions. Raises `Refused`."""
        node = self._node
        if node.cluster.is_standalone:
            return None  # The trainer keeps the address that it came by, which may be a proxy's.
        if node.cluster.is_cut_off:
            raise Refused(Code.LEADER_NOT_AVAILABLE, "this broker is cut off from its cluster")
        brokers = {
            node_id: Broker(
                each.run_id,
                tuple((listener.host, listener.port) for listener in each.listeners),
                each.http_port,
                each.feed_socket,
            )
            for node_id, each in node.cluster.view.live.items()
        }
        leaders = [node.topics.placement(topic, each.index).leader for each in topic.partitions]
        return Routes(brokers, leaders, node.access.ticket(caller))


def parts_of(topic: Topic) -> list[Part]:
    return [(topic.id, partition.index) for partition in topic.partitions]
