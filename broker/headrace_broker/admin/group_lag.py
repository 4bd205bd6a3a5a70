"""Measures how many offsets a consumer group has yet to read in each partition of its topics.

Lag is measured from the first of these that applies:

1. The group's committed offset.
2. In a partition that is assigned to a member, where that member began. If the leader cannot tell
   (see `groups/start_offsets.py`), the lag is unknown.
3. The start of the log.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from headrace_broker.admin.groups import GroupDescription, GroupPartition
from headrace_broker.admin.reports import PartitionUsage, extents
from headrace_broker.errors import ApiError
from headrace_broker.feed.service import Feed
from headrace_broker.groups.start_offsets import Client
from headrace_broker.metadata.leader_router import LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topics import TopicCatalog
from headrace_broker.node import Node

_Reader = tuple[TopicIdPartition, Client]
_FIND_STARTS = LeaderRpc[list[_Reader], list[tuple[Client, int]]](
    "find-start-offsets", list[_Reader], list[tuple[Client, int]]
)


class PartitionLag(msgspec.Struct, gc=False):
    """The client's `OffsetInfo`, as a struct, since one report can have millions of them."""

    topic: str
    partition: int
    offset: int | None
    end_offset: int | None
    lag: int | None
    member_id: str | None


def all_partitions(topics: TopicCatalog, places: Sequence[GroupPartition]) -> list[GroupPartition]:
    """Return `places`, and the other partitions of their topics, in order."""
    known = {each.part: each for each in places}
    names = sorted({each.topic for each in places} & topics.by_name.keys())
    return [
        known.get(part) or GroupPartition(name, part)
        for name in names
        for part in parts_of(topics.by_name[name])
    ]


async def measure(feed: Feed, groups: Sequence[GroupDescription]) -> list[list[PartitionLag]]:
    """Return each group's lag in the partitions of its `offsets`. Raises `ApiError`."""
    parts, readers = set[TopicIdPartition](), list[dict[TopicIdPartition, Client]]()
    for group in groups:
        parts.update(each.part for each in group.offsets)
        readers.append(_uncommitted_readers(group))
        await asyncio.sleep(0)
    usage = await extents(feed, parts)
    starts = await _starts(feed, {r for each in readers for r in each.items() if r[0] in usage})
    lags = []
    for group, clients in zip(groups, readers, strict=True):
        began = {part: starts.get((part, client)) for part, client in clients.items()}
        lags.append([_lag(each, usage.get(each.part), began) for each in group.offsets])
        await asyncio.sleep(0)
    return lags


def _uncommitted_readers(group: GroupDescription) -> dict[TopicIdPartition, Client]:
    clients = {m["id"]: (m["client_host"] or "", m["client_id"] or "") for m in group.members}
    uncommitted = (each for each in group.offsets if each.offset is None)
    return {each.part: clients[each.member_id] for each in uncommitted if each.member_id in clients}


async def _starts(feed: Feed, readers: set[_Reader]) -> dict[_Reader, int]:
    parts = list({part for part, _ in readers})
    with suppress(ApiError):  # A leader of the last release cannot tell.
        found = zip(parts, await feed.leaders.ask(_FIND_STARTS, parts, list(readers)), strict=True)
        return {(part, client): offset for part, some in found for client, offset in some}
    return {}


def _lag(
    place: GroupPartition,
    usage: PartitionUsage | None,
    began: Mapping[TopicIdPartition, int | None],
) -> PartitionLag:
    offset = began.get(place.part, 0) if place.offset is None else place.offset
    lag = None
    if usage and offset is not None:
        lag = max(usage.end_offset - max(offset, usage.start_offset), 0)
    end_offset = usage.end_offset if usage else None
    return PartitionLag(place.topic, place.part[1], place.offset, end_offset, lag, place.member_id)


def register_handlers(feed: Feed) -> None:
    feed.leaders.register_handler(_FIND_STARTS, partial(_find_starts, feed.node))


async def _find_starts(
    node: Node, led: LedPartitions, readers: list[_Reader]
) -> list[list[tuple[Client, int]]]:
    found: dict[TopicIdPartition, list[tuple[Client, int]]] = {
        (topic.id, partition.index): [] for topic, partition in led
    }
    for part, client in readers:
        offset = node.start_offsets.find(part, client, connected=node.quotas.connections)
        if offset is not None and part in found:
            found[part].append((client, offset))
    return list(found.values())
