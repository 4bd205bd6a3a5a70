"""OffsetFetch 1-9."""

from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.consumer import ConsumerGroup
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node

_GROUPS_FROM = 8


async def handle(node: Node, request: Request) -> Body:
    stable = getattr(request.body, "require_stable", False)
    if request.version < _GROUPS_FROM:
        return request.respond(**_of_group(node, request, request.body, stable))
    return request.respond(
        groups=[
            _of_group(node, request, wanted, stable)
            for wanted in dict.fromkeys(request.body.groups)
        ]
    )


def _of_group(node: Node, request: Request, wanted: Any, stable: bool) -> Fields:
    coordinator, group_id = node.groups.coordinator, wanted.group_id
    try:
        request.caller.require(Op.DESCRIBE, Resource.GROUP, group_id)
        node.groups.log.require(group_id)
        if isinstance(group := coordinator.groups.get(group_id), ConsumerGroup):
            group.check_fetch(
                getattr(wanted, "member_id", None), getattr(wanted, "member_epoch", -1)
            )
    except ApiError as refusal:
        # Version 1 has no place for a group's error, so each partition is given it.
        topics = [
            {"name": t.name, "partitions": [_answer(n, refusal.code) for n in t.partition_indexes]}
            for t in (wanted.topics if request.version < 2 else ())
        ]
        return {"group_id": group_id, "error_code": refusal.code, "topics": topics}
    offsets = node.groups.offsets(group_id)
    pending = coordinator.offsets.pending(group_id) if stable else set()

    def answer(key: Key) -> Fields:
        if code := request.caller.refusal(Op.DESCRIBE, Resource.TOPIC, key[0]):
            return _answer(key[1], code)
        if key in pending:
            return _answer(key[1], Code.UNSTABLE_OFFSET_COMMIT)
        return _answer(key[1], Code.NONE, offsets.get(key))

    asked = (
        by_topic(key for key in offsets if request.caller.sees(key[0])).items()
        if wanted.topics is None
        else [(topic.name, topic.partition_indexes) for topic in wanted.topics]
    )
    topics = [
        {"name": name, "partitions": [answer((name, index)) for index in indexes]}
        for name, indexes in asked
    ]
    return {"group_id": group_id, "error_code": Code.NONE, "topics": topics}


def _answer(index: int, code: Code, value: Committed | None = None) -> Fields:
    return {
        "partition_index": index,
        "committed_offset": value.offset if value else -1,
        "committed_leader_epoch": value.leader_epoch if value else -1,
        "metadata": value.metadata if value else "",
        "error_code": code,
    }


API = Api(9, range(1, 10), handle)
