"""DescribeUserScramCredentials 0."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        request.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    except ApiError as refusal:
        return request.respond(**failure(refusal), results=[])
    names = [user.name for user in request.body.users or ()] or sorted(node.access.rules.users)
    results = [_describe(node, name) for name in dict.fromkeys(names)]
    return request.respond(**outcome(None), results=results)


def _describe(node: Node, name: str) -> Fields:
    keys = node.access.rules.users.get(name, ())
    return {
        "user": name,
        "error_code": Code.NONE if keys else Code.RESOURCE_NOT_FOUND,
        "error_message": None if keys else "there is no such user",
        "credential_infos": [{"mechanism": k.mechanism, "iterations": k.iterations} for k in keys],
    }


API = Api(50, range(1), handle)
