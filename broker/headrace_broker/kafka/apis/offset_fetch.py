"""OffsetFetch 1-9."""

from typing import Any

from headrace_broker.errors import Code, Refused
from headrace_broker.groups.consumer import ConsumerGroup
from headrace_broker.groups.offsets import Key
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node

_GROUPS_FROM = 8


async def handle(node: Node, request: Request) -> Body:
    stable = getattr(request.body, "require_stable", False)
    if request.version < _GROUPS_FROM:
        return request.respond(**_of_group(node, request.body, stable))
    return request.respond(
        groups=[_of_group(node, wanted, stable) for wanted in request.body.groups]
    )


def _of_group(node: Node, wanted: Any, stable: bool) -> Fields:
    coordinator, group_id = node.groups.coordinator, wanted.group_id
    try:
        if isinstance(group := coordinator.groups.get(group_id), ConsumerGroup):
            group.check_fetch(
                getattr(wanted, "member_id", None), getattr(wanted, "member_epoch", -1)
            )
    except Refused as refusal:
        return {"group_id": group_id, "error_code": refusal.code, "topics": []}
    offsets = node.groups.offsets(group_id)
    pending = coordinator.offsets.pending(group_id) if stable else set()

    def answer(key: Key) -> Fields:
        value = None if key in pending else offsets.get(key)
        return {
            "partition_index": key[1],
            "committed_offset": value.offset if value else -1,
            "committed_leader_epoch": value.leader_epoch if value else -1,
            "metadata": value.metadata if value else "",
            "error_code": Code.UNSTABLE_OFFSET_COMMIT if key in pending else Code.NONE,
        }

    asked = (
        by_topic(offsets).items()
        if wanted.topics is None
        else [(topic.name, topic.partition_indexes) for topic in wanted.topics]
    )
    topics = [
        {"name": name, "partitions": [answer((name, index)) for index in indexes]}
        for name, indexes in asked
    ]
    return {"group_id": group_id, "error_code": Code.NONE, "topics": topics}


API = Api(9, range(1, 10), handle)
