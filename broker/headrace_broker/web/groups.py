"""Consumer groups, as the HTTP routes report and reset them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from headrace_broker.errors import Code, Refused
from headrace_broker.groups.classic import ClassicGroup
from headrace_broker.groups.coordinator import Committer, Group
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.node import Node

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Reset(msgspec.Struct, forbid_unknown_fields=True):
    to: Literal["earliest", "latest"] | _Count | None = None
    time_ms: _Count | None = None
    topic: str | None = None
    partition: _Count | None = None
    dry_run: bool = False


def group_report(node: Node, name: str) -> dict[str, Any]:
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


async def reset_group(node: Node, name: str, wanted: Reset) -> list[dict[str, Any]]:
    coordinator = node.groups.coordinator
    if (wanted.to is None) == (wanted.time_ms is None):
        raise Refused(Code.INVALID_REQUEST, 'give either "to" or "time_ms"')
    if name in coordinator.groups or wanted.topic is None:
        coordinator.require_empty(name)
    keys = sorted(node.groups.offsets(name))
    if wanted.topic is not None:
        keys = [(wanted.topic, each.index) for each in node.topics.named(wanted.topic).partitions]
    if not (keys := [key for key in keys if wanted.partition in (None, key[1])]):
        raise Refused(Code.INVALID_REQUEST, "that leaves no partition to reset; name its topic")
    offsets = {}
    for key in keys:
        partition = node.topics.named(key[0]).partition(key[1])
        offsets[key] = Committed(
            await _find(partition, wanted), -1, "", now_ms(), partition.topic_id
        )
    if not wanted.dry_run:
        await node.groups.commit(name, Committer(), offsets)
    return [_offset_report(node, key, value.offset, None) for key, value in offsets.items()]


async def _find(partition: Partition, wanted: Reset) -> int:
    start, end = partition.start_offset, partition.high_watermark
    if wanted.time_ms is not None:
        found = await partition.find_time(wanted.time_ms)
        return found[0] if found else end
    if isinstance(wanted.to, int):
        return min(max(wanted.to, start), end)
    return start if wanted.to == "earliest" else end
