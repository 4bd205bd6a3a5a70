"""The routes that report, reset and delete consumer groups."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.admin import groups as group_admin
from headrace_broker.admin.groups import GroupDescription, GroupPartition
from headrace_broker.admin.reports import PartitionUsage, extents
from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.web.calls import Count, HttpCall, ListQuery


class Reset(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request to reset offsets. Exactly one of `to` and `time_ms` must be given."""

    to: Literal["earliest", "latest"] | Count | None = None
    time_ms: Count | None = None
    topic: str | None = None
    partition: Count | None = None
    dry_run: bool = False


async def list_groups(call: HttpCall) -> web.StreamResponse:
    groups = await group_admin.all_groups(call.feed)
    shown = [each for each in groups if call.caller.may(Op.DESCRIBE, Resource.GROUP, each.name)]
    found = await reports(call, shown)
    return await call.json(list(map(_summary, found)) if call.query(ListQuery).summary else found)


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    offsets = report["offsets"]
    return {name: report[name] for name in ("name", "protocol", "state")} | {
        "member_count": len(report["members"]),
        "topics": sorted({each["topic"] for each in offsets}),
        "lag": sum(each["lag"] or 0 for each in offsets),
    }


async def describe(call: HttpCall) -> web.StreamResponse:
    name = _named(call, Op.DESCRIBE)
    if (group := await group_admin.find(call.feed, name)) is None:
        raise group_admin.no_group(name)
    [report] = await reports(call, [group])
    return await call.json(report)


async def delete(call: HttpCall) -> web.StreamResponse:
    await group_admin.delete(call.feed, _named(call, Op.DELETE))
    return await call.json({})


def _named(call: HttpCall, operation: Op) -> str:
    call.caller.require(operation, Resource.GROUP, name := call.path["name"])
    return name


async def reports(call: HttpCall, groups: list[GroupDescription]) -> list[dict[str, Any]]:
    """Return groups' reports, with their lag, leaving out topics that the caller may not see."""
    for group in groups:
        group.offsets = [each for each in group.offsets if call.caller.sees(each.topic)]
    found = await extents(call.feed, (each.part for group in groups for each in group.offsets))
    return [
        msgspec.structs.asdict(group) | {"offsets": _offset_reports(group.offsets, found)}
        for group in groups
    ]


def _offset_reports(
    places: Iterable[GroupPartition], found: Mapping[TopicIdPartition, PartitionUsage]
) -> list[dict[str, Any]]:
    reports = []
    for place in places:
        end_offset = lag = None
        if extent := found.get(place.part):
            end_offset = extent.end_offset
            lag = max(end_offset - max(place.offset or 0, extent.start_offset), 0)
        where = {"topic": place.topic, "partition": place.part[1], "offset": place.offset}
        reports.append(where | {"end_offset": end_offset, "lag": lag, "member_id": place.member_id})
    return reports


async def reset(call: HttpCall) -> web.StreamResponse:
    feed, name = call.feed, _named(call, Op.READ)
    wanted = msgspec.json.decode(call.body, type=Reset)
    if (wanted.to is None) == (wanted.time_ms is None):
        raise ApiError(Code.INVALID_REQUEST, 'give either "to" or "time_ms"')
    group = await group_admin.find(feed, name, must_be_empty=True)
    if wanted.topic is not None:
        keys = [(wanted.topic, each.index) for each in call.topic(Op.READ, wanted.topic).partitions]
    elif group:
        keys = [(p.topic, p.part[1]) for p in group.offsets if call.caller.sees(p.topic)]
    else:
        raise group_admin.no_group(name)
    if not (keys := [key for key in keys if wanted.partition in (None, key[1])]):
        raise ApiError(Code.INVALID_REQUEST, "that leaves no partition to reset; name its topic")
    places = [
        GroupPartition(topic, call.topic(Op.READ, topic).part(index)) for topic, index in keys
    ]
    await group_admin.resolve_reset_offsets(feed, places, wanted.to, wanted.time_ms)
    found = await extents(feed, (each.part for each in places))
    if not wanted.dry_run:
        await group_admin.commit(feed, name, places)
    return await call.json(_offset_reports(places, found))
