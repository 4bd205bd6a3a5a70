"""A fast parser for Fetch requests.

An idle consumer lists all of its partitions twice a second, and kio takes twenty times as long to
parse each.
"""

import struct
from functools import cache
from typing import Any, Final, NamedTuple
from uuid import UUID

from headrace_broker.kafka.bounds import BoundedReader, Malformed

FLEXIBLE_FROM: Final = 12
_IDS_FROM: Final = 13
_LIMITS: Final = struct.Struct(">iiib")
_SESSION: Final = struct.Struct(">ii")

Wanted = tuple[int, int, int, int]
"""One requested partition: (index, current leader epoch, fetch offset, max bytes)."""


class Fetch(NamedTuple):
    """The fields of a Fetch request that the broker uses."""

    max_wait_ms: int
    min_bytes: int
    max_bytes: int
    read_committed: bool
    session_id: int
    session_epoch: int
    """0 asks for a new fetch session, and -1 for none."""
    topics: list[tuple[str | UUID, list[Wanted]]]
    forgotten: list[tuple[str | UUID, tuple[int, ...]]]
    """The partitions to take out of the session."""
    rack: str = ""

    @property
    def is_incremental(self) -> bool:
        return self.session_epoch not in (0, -1)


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
    session_id, epoch = _SESSION.unpack(cursor.take(_SESSION.size)) if version >= 7 else (0, -1)
    topics = []
    for _ in cursor.array(flexible):
        topics.append((_topic(cursor, version), _partitions(cursor, version)))
        if flexible:
            cursor.skip_tags()
    forgotten = []
    for _ in cursor.array(flexible) if version >= 7 else ():
        topic, count = _topic(cursor, version), len(cursor.array(flexible))
        forgotten.append((topic, struct.unpack(f">{count}i", cursor.take(4 * count))))
        if flexible:
            cursor.skip_tags()
    rack = str(cursor.string(flexible), "utf-8", "replace") if version >= 11 else ""
    if flexible:
        cursor.skip_tags()
    limits = max_wait_ms, min_bytes, max_bytes
    return Fetch(*limits, isolation == 1, session_id, epoch, topics, forgotten, rack)


def _partitions(cursor: BoundedReader, version: int) -> list[Wanted]:
    flexible, layout = version >= FLEXIBLE_FROM, _partition_layout(version)
    count = len(cursor.array(flexible))
    entries = cursor.data[cursor.position : cursor.position + count * layout.size]
    found: list[Any] = []
    if flexible and bytes(entries[layout.size - 1 :: layout.size]) != bytes(count):
        for _ in range(count):  # Some entry has tagged fields, so their sizes differ.
            found.append(layout.unpack_from(cursor.data, cursor.position))
            cursor.skip(layout.size - 1)
            cursor.skip_tags()
    else:
        found += layout.iter_unpack(cursor.take(count * layout.size))
    return found if version >= 9 else [(index, -1, at, limit) for index, at, limit in found]


@cache
def _partition_layout(version: int) -> struct.Struct:
    """Return an entry's layout if it has no tagged fields, skipping those that followers use."""
    flexible = version >= FLEXIBLE_FROM
    followers_bytes = 8 * (version >= 5) + 4 * flexible
    return struct.Struct(f">i{'i' * (version >= 9)}q{followers_bytes}xi{'x' * flexible}")


def _topic(cursor: BoundedReader, version: int) -> str | UUID:
    if version >= _IDS_FROM:
        return UUID(bytes=bytes(cursor.take(16)))
    return str(cursor.string(version >= FLEXIBLE_FROM), "utf-8")
