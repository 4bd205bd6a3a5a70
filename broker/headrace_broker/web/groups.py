"""The routes that report, reset and delete consumer groups."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code, Refused
from headrace_broker.groups.classic import ClassicGroup
from headrace_broker.groups.coordinator import Committer, Group
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.node import Node
from headrace_broker.web.calls import Call

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Reset(msgspec.Struct, forbid_unknown_fields=True):
    to: Literal["earliest", "latest"] | _Count | None = None
    time_ms: _Count | None = None
    topic: str | None = None
    partition: _Count | None = None
    dry_run: bool = False


async def list_groups(call: Call) -> web.StreamResponse:
    names = sorted(call.node.groups.coordinator.groups)
    shown = [name for name in names if call.caller.may(Op.DESCRIBE, Resource.GROUP, name)]
    return await call.json([_report(call, name) for name in shown])


async def describe(call: Call) -> web.StreamResponse:
    return await call.json(_report(call, _named(call, Op.DESCRIBE)))


async def delete(call: Call) -> web.StreamResponse:
    await call.node.groups.delete(_named(call, Op.DELETE))
    return await call.json({})


def _named(call: Call, operation: Op) -> str:
    call.caller.require(operation, Resource.GROUP, name := call.path["name"])
    return name


def _report(call: Call, name: str) -> dict[str, Any]:
    node = call.node
    group = node.groups.coordinator.named(name)
    offsets, catalog = node.groups.offsets(name), node.topics.catalog
    owners = {
        (topic, index): member_id
        for member_id, (topic, index) in _assigned(group)
        if topic in catalog and 0 <= index < catalog[topic][1]
    }
    facts = ("id", "instance_id", "client_id", "client_host")
    return {
        "name": name,
        "protocol": group.kind,
        "state": group.state,
        "members": [{fact: getattr(m, fact) for fact in facts} for m in group.members.values()],
        "offsets": [
            _offset_report(
                node, key, offsets[key].offset if key in offsets else None, owners.get(key)
            )
            for key in sorted({*offsets, *owners})
            if call.caller.sees(key[0])
        ],
    }


def _assigned(group: Group) -> Iterator[tuple[str, Key]]:
    if isinstance(group, ClassicGroup):
        yield from group.assigned_partitions()
        return
    names = {id: name for name, (id, _) in group.facts.topics.items()}
    for member in group.members.values():
        yield from ((member.id, (names.get(id, ""), index)) for id, index in member.assigned)


def _offset_report(node: Node, key: Key, offset: int | None, owner: str | None) -> dict[str, Any]:
    partition = node.topics.named(key[0]).partition(key[1])
    end_offset = partition.high_watermark
    lag = max(end_offset - max(offset or 0, partition.start_offset), 0)
    place = {"topic": key[0], "partition": key[1], "offset": offset}
    return place | {"end_offset": end_offset, "lag": lag, "member_id": owner}


async def reset(call: Call) -> web.StreamResponse:
    node, name = call.node, _named(call, Op.READ)
    wanted, coordinator = msgspec.json.decode(call.body, type=Reset), node.groups.coordinator
    if (wanted.to is None) == (wanted.time_ms is None):
        raise Refused(Code.INVALID_REQUEST, 'give either "to" or "time_ms"')
    if name in coordinator.groups or wanted.topic is None:
        coordinator.require_empty(name)
    keys = sorted(key for key in node.groups.offsets(name) if call.caller.sees(key[0]))
    if wanted.topic is not None:
        keys = [(wanted.topic, each.index) for each in call.topic(Op.READ, wanted.topic).partitions]
    if not (keys := [key for key in keys if wanted.partition in (None, key[1])]):
        raise Refused(Code.INVALID_REQUEST, "that leaves no partition to reset; name its topic")
    offsets = {}
    for key in keys:
        partition = call.topic(Op.READ, key[0]).partition(key[1])
        offsets[key] = Committed(
            await _find(partition, wanted), -1, "", now_ms(), partition.topic_id
        )
    if not wanted.dry_run:
        await node.groups.commit(name, Committer(), offsets)
    return await call.json(
        [_offset_report(node, key, to.offset, None) for key, to in offsets.items()]
    )


async def _find(partition: Partition, wanted: Reset) -> int:
    start, end = partition.start_offset, partition.high_watermark
    if wanted.time_ms is not None:
        found = await partition.find_time(wanted.time_ms)
        return found[0] if found else end
    if isinstance(wanted.to, int):
        return min(max(wanted.to, start), end)
    return start if wanted.to == "earliest" else end
