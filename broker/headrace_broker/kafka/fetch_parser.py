"""A fast parser for Fetch requests.

An idle consumer lists all of its partitions twice a second, and kio takes twenty times as long to
parse each.
"""

import struct
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

from headrace_broker.kafka.bounds import BoundedReader, Malformed

FLEXIBLE_FROM = 12
_IDS_FROM = 13
_LIMITS = struct.Struct(">iiib")

Wanted = tuple[int, int, int, int]
"""One requested partition: (index, current leader epoch, fetch offset, max bytes)."""


class Fetch(NamedTuple):
    """The fields of a Fetch request that the broker uses."""

    max_wait_ms: int
    min_bytes: int
    max_bytes: int
    read_committed: bool
    session_epoch: int
    topics: list[tuple[str | UUID, list[Wanted]]]


def parse_fetch(body: memoryview, version: int) -> Fetch:
    """Parse the body of a Fetch request. Raises `Malformed`."""
    try:
        # Before version 15 the body starts with a replica id, which is skipped.
        return _parse(BoundedReader(body, 4 * (version < 15)), version)
    except (struct.error, IndexError, ValueError):
        raise Malformed("a Fetch request is cut short or garbled") from None


def _parse(cursor: BoundedReader, version: int) -> Fetch:
    data, flexible = cursor.data, version >= FLEXIBLE_FROM
    max_wait_ms, min_bytes, max_bytes, isolation = _LIMITS.unpack_from(data, cursor.position)
    cursor.skip(_LIMITS.size)
    session_epoch = int.from_bytes(cursor.take(8)[4:], signed=True) if version >= 7 else -1
    layout = _partition_layout(version)
    topics: list[tuple[str | UUID, list[Wanted]]] = []
    for _ in cursor.array(flexible):
        topic = _topic(cursor, version)
        partitions: list[Any] = []
        for _ in cursor.array(flexible):
            fields = layout.unpack_from(data, cursor.position)
            partitions.append(fields if version >= 9 else (fields[0], -1, *fields[1:]))
            cursor.position += layout.size
            if flexible and data[cursor.position]:
                cursor.skip_tags()
            else:
                cursor.position += flexible
        if flexible:
            cursor.skip_tags()
        topics.append((topic, partitions))
    _skip_ending(cursor, version)
    return Fetch(max_wait_ms, min_bytes, max_bytes, isolation == 1, session_epoch, topics)


@cache
def _partition_layout(version: int) -> struct.Struct:
    """Return a partition entry's layout, skipping last fetched epoch and log start offset."""
    followers_bytes = 8 * (version >= 5) + 4 * (version >= FLEXIBLE_FROM)
    return struct.Struct(f">i{'i' * (version >= 9)}q{followers_bytes}xi")


def _topic(cursor: BoundedReader, version: int) -> str | UUID:
    if version >= _IDS_FROM:
        return UUID(bytes=bytes(cursor.take(16)))
    return str(cursor.string(version >= FLEXIBLE_FROM), "utf-8")


def _skip_ending(cursor: BoundedReader, version: int) -> None:
    """Check the lengths of the unused last fields: the forgotten topics and the rack id."""
    flexible = version >= FLEXIBLE_FROM
    for _ in cursor.array(flexible) if version >= 7 else ():
        _topic(cursor, version)
        cursor.skip(4 * len(cursor.array(flexible)))
        if flexible:
            cursor.skip_tags()
    if version >= 11:
        cursor.string(flexible)
    if flexible:
        cursor.skip_tags()
