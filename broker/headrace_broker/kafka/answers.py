"""Helpers for the response fields that several Kafka APIs share."""

from collections import defaultdict
from collections.abc import Awaitable, Iterable
from typing import TypeVar
from uuid import UUID

from headrace_broker.access.acls import CLUSTER_NAME, Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code

T = TypeVar("T", str, UUID)

_CONFIGS = (Op.DESCRIBE_CONFIGS, Op.ALTER_CONFIGS)
_OPERATIONS = {
    Resource.GROUP: (Op.READ, Op.DELETE, Op.DESCRIBE, *_CONFIGS),
    Resource.TOPIC: (Op.READ, Op.WRITE, Op.CREATE, Op.DELETE, Op.ALTER, Op.DESCRIBE, *_CONFIGS),
    Resource.CLUSTER: (
        Op.CREATE,
        Op.ALTER,
        Op.DESCRIBE,
        Op.CLUSTER_ACTION,
        Op.IDEMPOTENT_WRITE,
        *_CONFIGS,
    ),
}
NOT_ASKED = -(2**31)
"""The value of an `authorized_operations` field that the client did not request."""


def operations(caller: Caller, asked: bool, resource: Resource, name: str = CLUSTER_NAME) -> int:
    """Return the `authorized_operations` bit field of a resource for a caller (KIP-430)."""
    if not asked:
        return NOT_ASKED
    if not caller.may(Op.DESCRIBE, resource, name):
        return 0
    return sum(1 << each for each in _OPERATIONS[resource] if caller.may(each, resource, name))


def by_topic(partitions: Iterable[tuple[T, int]]) -> dict[T, tuple[int, ...]]:
    """Group (topic, partition index) pairs by topic, with the indexes sorted and distinct."""
    grouped = defaultdict(list)
    for topic, index in partitions:
        grouped[topic].append(index)
    return {topic: tuple(sorted(set(indexes))) for topic, indexes in grouped.items()}


async def code_of(work: Awaitable[object]) -> Code:
    """Await `work`, and return the code of the `ApiError` that it raises, or `Code.NONE`."""
    try:
        await work
    except ApiError as refusal:
        return refusal.code
    return Code.NONE


def fenced_as_known(code: Code, knows_fenced: bool) -> Code:
    """Replace PRODUCER_FENCED with INVALID_PRODUCER_EPOCH for request versions that predate it."""
    older = code == Code.PRODUCER_FENCED and not knows_fenced
    return Code.INVALID_PRODUCER_EPOCH if older else code
