"""ListConfigResources 1, by which Kafka's configs tool finds what exists."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from headrace_broker.kafka.apis.describe_configs import BROKER, TOPIC
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    if not request.caller.may(Op.DESCRIBE_CONFIGS, Resource.CLUSTER):
        return request.respond(error_code=Code.CLUSTER_AUTHORIZATION_FAILED, config_resources=[])
    names = {TOPIC: list(node.topics.by_name), BROKER: [str(node.id)]}
    resources = [
        {"resource_name": name, "resource_type": kind}
        for kind in dict.fromkeys(request.body.resource_types) or names
        for name in names.get(kind, ())
    ]
    return request.respond(error_code=Code.NONE, config_resources=resources)


API = Api(74, range(1, 2), handle)
