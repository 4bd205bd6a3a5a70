"""DescribeAcls 1-3. It answers as Kafka does with no authorizer, which MirrorMaker 2 looks for."""

from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Request, failure
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    refusal = Refused(Code.SECURITY_DISABLED, "this broker has no access control")
    return request.respond(**failure(refusal), resources=[])


API = Api(29, range(1, 4), handle)
