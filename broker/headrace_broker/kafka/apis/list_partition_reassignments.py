"""ListPartitionReassignments 0. With one broker there are none, but Kafka's topics tool asks."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    allowed = request.caller.may(Op.DESCRIBE, Resource.CLUSTER)
    code = Code.NONE if allowed else Code.CLUSTER_AUTHORIZATION_FAILED
    return request.respond(error_code=code, error_message=None, topics=[])


API = Api(46, range(1), handle)
