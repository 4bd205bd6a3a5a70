"""DescribeProducers 0. `last_timestamp` is accurate to about ten minutes."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    asked = ((t.name, index) for t in request.body.topics for index in t.partition_indexes)
    topics = [
        {
            "name": name,
            "partitions": [_describe(node, request, name, index) for index in indexes],
        }
        for name, indexes in by_topic(asked).items()
    ]
    return request.respond(topics=topics)


def _describe(node: Node, request: Request, name: str, index: int) -> Fields:
    try:
        request.caller.require(Op.READ, Resource.TOPIC, name)
        producers = node.topics.named(name).partition(index).producers
    except ApiError as refusal:
        return {"partition_index": index, **failure(refusal), "active_producers": []}
    active = [
        {
            "producer_id": id,
            "producer_epoch": epoch,
            "last_sequence": sequence,
            "last_timestamp": seen_ms,
            "coordinator_epoch": 0,
            "current_txn_start_offset": producers.open.get(id, -1),
        }
        for id, epoch, sequence, seen_ms in producers.describe(now_ms())
    ]
    return {"partition_index": index, "error_code": Code.NONE, "active_producers": active}


API = Api(61, range(1), handle)
