"""DeleteRecords 0-2. As with deleting a topic, holds and named snapshots do not prevent it."""

from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node

_HIGH_WATERMARK = -1


async def handle(node: Node, request: Request) -> Body:
    topics = [
        {
            "name": topic.name,
            "partitions": [
                await _delete(node, request, topic.name, each) for each in topic.partitions
            ],
        }
        for topic in request.body.topics
    ]
    return request.respond(topics=topics)


async def _delete(node: Node, request: Request, name: str, wanted: Any) -> Fields:
    answer = {"partition_index": wanted.partition_index}
    try:
        request.caller.require(Op.DELETE, Resource.TOPIC, name)
        topic = node.topics.named(name)
        partition = topic.partition(wanted.partition_index)
        offset = partition.high_watermark if wanted.offset == _HIGH_WATERMARK else wanted.offset
        await node.topic_admin.delete_records(topic, partition, offset)
    except ApiError as refusal:
        return answer | {"error_code": refusal.code, "low_watermark": -1}
    return answer | {"error_code": Code.NONE, "low_watermark": partition.log_start_offset}


API = Api(21, range(3), handle)
