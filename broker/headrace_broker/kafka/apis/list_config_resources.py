"""ListConfigResources 1, by which Kafka's configs tool finds what exists."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from headrace_broker.kafka.apis.describe_configs import BROKER, BROKER_LOGGER, TOPIC
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    if code := request.caller.refusal(Op.DESCRIBE_CONFIGS, Resource.CLUSTER):
        return request.respond(error_code=code, config_resources=[])
    brokers = list(map(str, sorted(node.cluster.cache.live)))
    names = {TOPIC: list(node.topics.by_name), BROKER: brokers, BROKER_LOGGER: brokers}
    resources = [
        {"resource_name": name, "resource_type": kind}
        for kind in dict.fromkeys(request.body.resource_types) or names
        for name in names.get(kind, ())
    ]
    return request.respond(error_code=Code.NONE, config_resources=resources)


API = Api(74, range(1, 2), handle)
