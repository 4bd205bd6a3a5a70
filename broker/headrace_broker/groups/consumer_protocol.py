"""Parses the subscriptions and assignments of classic consumers (Kafka's ConsumerProtocol).

The classic group protocol itself treats both as opaque bytes.
"""

import struct
from contextlib import suppress

from headrace_broker.groups.offsets import Key

_COUNT_AT = 2
"""The position of the topic array's length. Both messages start with a version, then that array."""


def subscribed_topics(metadata: bytes) -> list[str] | None:
    """Return the topics in a member's subscription, or None if it cannot be parsed."""
    with suppress(struct.error):
        return [topic for topic, _ in _topics(metadata, with_partitions=False)]
    return None


def assigned_partitions(assignment: bytes) -> list[Key]:
    """Return the partitions in a member's assignment, or none if it cannot be parsed."""
    with suppress(struct.error):
        topics = _topics(assignment, with_partitions=True)
        return [(topic, index) for topic, indexes in topics for index in indexes]
    return []


def _topics(data: bytes, *, with_partitions: bool) -> list[tuple[str, list[int]]]:
    found, at = [], _COUNT_AT + 4
    for _ in range(struct.unpack_from(">i", data, _COUNT_AT)[0]):
        [size] = struct.unpack_from(">H", data, at)
        count = struct.unpack_from(">I", data, at + 2 + size)[0] if with_partitions else 0
        layout = f">2x{size}s{4 * with_partitions}x{count}i"
        name, *indexes = struct.unpack_from(layout, data, at)
        found.append((name.decode(errors="replace"), indexes))
        at += struct.calcsize(layout)
    return found
