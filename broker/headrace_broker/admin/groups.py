"""Consumer group operations for the HTTP routes, each forwarded to the group's coordinator.

A group's coordinator is the leader of its `__consumer_offsets` partition. The routes check ACLs,
and these functions do not. Any of them may raise `ApiError`.
"""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

import msgspec

from headrace_broker.admin.record_search import offset_at_time
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.service import Feed
from headrace_broker.groups.classic import ClassicGroup
from headrace_broker.groups.group_metadata import Committer, Group
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.metadata.leader_router import LeaderRouter, LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topics import OFFSETS_TOPIC
from headrace_broker.node import Node

Q = TypeVar("Q")
A = TypeVar("A")

_MEMBER_FIELDS = ("id", "instance_id", "client_id", "client_host")


class GroupPartition(msgspec.Struct, array_like=True):
    """A partition, with a group's committed offset in it and the member that it is assigned to."""

    topic: str
    part: TopicIdPartition
    offset: int | None = None
    member_id: str | None = None


class GroupDescription(msgspec.Struct):
    """A consumer group of either protocol, as its coordinator describes it."""

    name: str
    protocol: str
    state: str
    members: list[dict[str, str | None]]
    offsets: list[GroupPartition]


_ResetTarget = tuple[str | int | None, int | None]
"""The target of an offset reset: "earliest", "latest" or an offset, or else a timestamp in ms."""
_LIST = LeaderRpc[None, list[GroupDescription]]("list-groups", None, list[GroupDescription])
_FIND = LeaderRpc[tuple[str, bool], GroupDescription | None](
    "find-group", tuple[str, bool], GroupDescription | None
)
_DELETE = LeaderRpc[str, None]("delete-group", str, None)
_COMMIT = LeaderRpc[tuple[str, list[GroupPartition]], None](
    "reset-group", tuple[str, list[GroupPartition]], None
)
_Commit = tuple[str, TopicIdPartition, int]
_COMMITTED = LeaderRpc[list[TopicIdPartition], list[_Commit]](
    "list-commits", list[TopicIdPartition], list[_Commit]
)
"""Only brokers of the last release ask for this."""
_FIND_OFFSETS = LeaderRpc[_ResetTarget, int]("find-offsets", _ResetTarget, int)


def no_group(name: str) -> ApiError:
    return ApiError(Code.GROUP_ID_NOT_FOUND, f"there is no group {name!r}")


async def all_groups(feed: Feed) -> list[GroupDescription]:
    topic = feed.node.topics.by_name.get(OFFSETS_TOPIC)
    found = await feed.leaders.ask(_LIST, parts_of(topic), None) if topic else []
    return sorted((each for some in found for each in some), key=lambda each: each.name)


def coordinated_here(node: Node) -> list[GroupDescription]:
    return [_describe(node, name) for name in sorted(node.groups.coordinator.groups)]


async def find(feed: Feed, name: str, *, must_be_empty: bool = False) -> GroupDescription | None:
    if not feed.node.groups.log.partitions:
        return None
    return await _ask(feed, name, _FIND, (name, must_be_empty))


async def delete(feed: Feed, name: str) -> None:
    if await find(feed, name) is None:
        raise no_group(name)
    await _ask(feed, name, _DELETE, name)


async def resolve_reset_offsets(
    feed: Feed, places: list[GroupPartition], to: str | int | None, time_ms: int | None
) -> None:
    """Set the `offset` of each of `places` to the target of a reset, by asking its leader.

    An explicit offset is clamped to the log. A time after the last record gives the high watermark.
    """
    offsets = await feed.leaders.ask(_FIND_OFFSETS, [each.part for each in places], (to, time_ms))
    for place, offset in zip(places, offsets, strict=True):
        place.offset = offset


async def commit(feed: Feed, name: str, places: list[GroupPartition]) -> None:
    """Commit offsets for a group, from outside the group."""
    await _ask(feed, name, _COMMIT, (name, places))


async def _ask(feed: Feed, name: str, rpc: LeaderRpc[Q, A], detail: Q) -> A:
    [answer] = await feed.leaders.ask(rpc, [await feed.node.groups.log.part(name)], detail)
    return answer


def register_handlers(node: Node, leaders: LeaderRouter) -> None:
    leaders.register_handler(_LIST, partial(_list, node))
    leaders.register_handler(_FIND, partial(_find, node))
    leaders.register_handler(_DELETE, partial(_delete, node))
    leaders.register_handler(_COMMIT, partial(_commit, node))
    leaders.register_handler(_COMMITTED, partial(_committed, node))
    leaders.register_handler(_FIND_OFFSETS, partial(_find_offsets, node))


async def _list(node: Node, led: LedPartitions, _: None) -> list[list[GroupDescription]]:
    node.groups.log.require_all()
    names = node.groups.coordinator.groups
    return [
        [_describe(node, n) for n in names if node.groups.log.index_of(n) == each.index]
        for _, each in led
    ]


async def _committed(
    node: Node, led: LedPartitions, parts: list[TopicIdPartition]
) -> list[list[_Commit]]:
    topic = node.topics.with_id(parts[0][0]).name
    found: dict[int, list[_Commit]] = {each.index: [] for _, each in led}
    for name in node.groups.coordinator.groups:
        offsets = node.groups.offsets(name)
        kept = ((part, offsets.get((topic, part[1]))) for part in parts)
        found.get(node.groups.log.index_of(name), []).extend(
            (name, part, at.offset) for part, at in kept if at
        )
    return list(found.values())


async def _find(
    node: Node, _: LedPartitions, wanted: tuple[str, bool]
) -> list[GroupDescription | None]:
    name, must_be_empty = wanted
    node.groups.log.require(name)
    if name not in node.groups.coordinator.groups:
        return [None]
    if must_be_empty:
        node.groups.coordinator.require_empty(name)
    return [_describe(node, name)]


async def _delete(node: Node, _: LedPartitions, name: str) -> list[None]:
    await node.groups.delete(name)
    return [None]


async def _commit(
    node: Node, _: LedPartitions, wanted: tuple[str, list[GroupPartition]]
) -> list[None]:
    name, places = wanted
    offsets = {
        (each.topic, each.part[1]): Committed(each.offset or 0, -1, "", now_ms(), each.part[0])
        for each in places
    }
    await node.groups.commit(name, Committer(), offsets)
    return [None]


async def _find_offsets(node: Node, led: LedPartitions, wanted: _ResetTarget) -> list[int]:
    (to, time_ms), offsets = wanted, []
    for topic, partition in led:
        partition.require_caught_up()
        start, end = partition.log_start_offset, partition.high_watermark
        if time_ms is not None:
            offsets.append(await offset_at_time(node, topic, partition, time_ms))
        elif isinstance(to, int):
            offsets.append(min(max(to, start), end))
        else:
            offsets.append(start if to == "earliest" else end)
    return offsets


def _describe(node: Node, name: str) -> GroupDescription:
    group = node.groups.coordinator.named(name)
    offsets, catalog = node.groups.offsets(name), node.topics.catalog
    owners = {
        (topic, index): member_id
        for member_id, (topic, index) in _assigned(group)
        if topic in catalog and 0 <= index < catalog[topic][1]
    }
    members = [
        {field: getattr(m, field) for field in _MEMBER_FIELDS} for m in group.members.values()
    ]
    places = [
        GroupPartition(
            key[0],
            (catalog[key[0]][0], key[1]),
            offsets[key].offset if key in offsets else None,
            owners.get(key),
        )
        for key in sorted({*offsets, *owners})
    ]
    return GroupDescription(name, group.kind, group.state, members, places)


def _assigned(group: Group) -> Iterator[tuple[str, Key]]:
    if isinstance(group, ClassicGroup):
        yield from group.assigned_partitions()
        return
    names = {id: name for name, (id, _) in group.metadata.topics.items()}
    for member in group.members.values():
        yield from ((member.id, (names.get(id, ""), index)) for id, index in member.assigned)
