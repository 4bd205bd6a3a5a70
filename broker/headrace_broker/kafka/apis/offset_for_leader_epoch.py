"""OffsetForLeaderEpoch 2-4, by which a consumer detects log truncation (KIP-320)."""

from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    topics = [
        {
            "topic": topic.topic,
            "partitions": [_answer(node, request, topic.topic, each) for each in topic.partitions],
        }
        for topic in request.body.topics
    ]
    return request.respond(topics=topics)


def _answer(node: Node, request: Request, name: str, wanted: Any) -> Fields:
    answer, epoch = {"partition": wanted.partition, "error_code": Code.NONE}, wanted.leader_epoch
    try:
        if not request.caller.may(Op.CLUSTER_ACTION, Resource.CLUSTER):
            request.caller.require(Op.DESCRIBE, Resource.TOPIC, name)
        partition = node.topics.named(name).partition(wanted.partition)
        partition.check_leader_epoch(wanted.current_leader_epoch)
    except ApiError as refusal:
        return answer | {"error_code": refusal.code}
    if not 0 <= epoch <= partition.leader_epoch:
        return answer
    found, end_offset = partition.end_of_epoch(epoch)
    is_unknown = found < 0 or epoch == partition.leader_epoch
    return answer | {"leader_epoch": epoch if is_unknown else found, "end_offset": end_offset}


API = Api(23, range(2, 5), handle)
