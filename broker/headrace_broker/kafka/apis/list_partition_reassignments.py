"""ListPartitionReassignments 0. With one broker there are none, but Kafka's topics tool asks."""

from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    return request.respond(error_code=Code.NONE, error_message=None, topics=[])


API = Api(46, range(1), handle)
