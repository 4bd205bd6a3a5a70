"""ConsumerGroupDescribe 0-1. For a classic group, clients fall back to DescribeGroups."""

from collections.abc import Iterable

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.consumer import ConsumerGroup
from headrace_broker.kafka.answers import by_topic, operations
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.node import Node

_SPEAKS_CONSUMER_PROTOCOL = 1


async def handle(node: Node, request: Request) -> Body:
    ids = dict.fromkeys(request.body.group_ids)
    return request.respond(groups=[_answer(node, id, request) for id in ids])


def _answer(node: Node, group_id: str, request: Request) -> Fields:
    try:
        request.caller.require(Op.DESCRIBE, Resource.GROUP, group_id)
        node.groups.log.require(group_id)
        if not isinstance(group := node.groups.coordinator.groups.get(group_id), ConsumerGroup):
            code = Code.GROUP_ID_NOT_FOUND if group_id else Code.INVALID_GROUP_ID
            raise ApiError(code, f"there is no consumer group {group_id!r}")
        for topic in group.metadata.topics:
            request.caller.require_by_id(Op.DESCRIBE, topic)
    except ApiError as refusal:
        blank = {"group_state": "", "group_epoch": 0, "assignment_epoch": 0, "assignor_name": ""}
        return {"group_id": group_id, **blank, "members": [], **failure(refusal)}
    return _describe(group, group_id, request)


def _describe(group: ConsumerGroup, group_id: str, request: Request) -> Fields:
    names = {id: name for name, (id, _) in group.metadata.topics.items()}

    def listed(parts: Iterable[TopicIdPartition]) -> Fields:
        topics = [
            {"topic_id": id, "topic_name": names[id], "partitions": each}
            for id, each in by_topic(parts).items()
            if id in names
        ]
        return {"topic_partitions": topics}

    members = [
        {
            "member_id": member.id,
            "instance_id": member.instance_id,
            "rack_id": member.rack_id,
            "member_epoch": member.epoch,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "subscribed_topic_names": tuple(sorted(member.topic_names)),
            "subscribed_topic_regex": member.topic_regex,
            "assignment": listed([*member.assigned, *member.revoking]),
            "target_assignment": listed(member.target),
            "member_type": _SPEAKS_CONSUMER_PROTOCOL,
        }
        for member in group.members.values()
    ]
    return {
        "error_code": Code.NONE,
        "group_id": group_id,
        "group_state": group.state,
        "group_epoch": group.metadata.epoch,
        "assignment_epoch": group.metadata.epoch,
        "assignor_name": group.metadata.assignor,
        "members": members,
        "authorized_operations": operations(
            request.caller, request.body.include_authorized_operations, Resource.GROUP, group_id
        ),
    }


API = Api(69, range(2), handle)
