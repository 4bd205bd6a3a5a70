"""OffsetDelete 0."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.group_metadata import require_group_id
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    asked = [
        (topic.name, each.partition_index) for topic in body.topics for each in topic.partitions
    ]
    known = {key for key in asked if 0 <= key[1] < node.topics.catalog.get(key[0], (None, 0))[1]}
    denied = {key for key in asked if request.caller.refusal(Op.READ, Resource.TOPIC, key[0])}
    try:
        request.caller.require(Op.DELETE, Resource.GROUP, body.group_id)
        require_group_id(body.group_id)
        kept = await node.groups.delete_offsets(body.group_id, known - denied)
    except ApiError as refusal:
        return request.respond(error_code=refusal.code, topics=[])
    codes = dict.fromkeys(known, Code.NONE) | dict.fromkeys(kept, Code.GROUP_SUBSCRIBED_TO_TOPIC)
    codes |= dict.fromkeys(denied, Code.TOPIC_AUTHORIZATION_FAILED)
    topics = [
        {
            "name": name,
            "partitions": [
                {
                    "partition_index": index,
                    "error_code": codes.get((name, index), Code.UNKNOWN_TOPIC_OR_PARTITION),
                }
                for index in indexes
            ],
        }
        for name, indexes in by_topic(asked).items()
    ]
    return request.respond(error_code=Code.NONE, topics=topics)


API = Api(47, range(1), handle)
