"""What several APIs' answers have in common."""

from collections import defaultdict
from collections.abc import Awaitable, Iterable
from typing import TypeVar
from uuid import UUID

from headrace_broker.errors import Code, Refused

T = TypeVar("T", str, UUID)

# Kafka's numbers for the operations on each kind of resource. With no access control, all may.
GROUP_OPERATIONS = (3, 6, 8, 10, 11)
TOPIC_OPERATIONS = (3, 4, 5, 6, 7, 8, 10, 11)
CLUSTER_OPERATIONS = (5, 7, 8, 9, 10, 11, 12)
_NOT_ASKED = -(2**31)


def operations(numbers: Iterable[int], asked: bool) -> int:
    return sum(1 << number for number in numbers) if asked else _NOT_ASKED


def by_topic(partitions: Iterable[tuple[T, int]]) -> dict[T, tuple[int, ...]]:
    grouped = defaultdict(list)
    for topic, index in partitions:
        grouped[topic].append(index)
    return {topic: tuple(sorted(set(indexes))) for topic, indexes in grouped.items()}


async def code_of(work: Awaitable[object]) -> Code:
    try:
        await work
    except Refused as refusal:
        return refusal.code
    return Code.NONE


def fenced_as_known(code: Code, knows_fenced: bool) -> Code:
    older = code == Code.PRODUCER_FENCED and not knows_fenced
    return Code.INVALID_PRODUCER_EPOCH if older else code
