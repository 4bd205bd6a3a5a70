"""DeleteGroups 0-2."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.kafka.answers import code_of
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    async def delete(id: str) -> None:
        request.caller.require(Op.DELETE, Resource.GROUP, id)
        await node.groups.delete(id)

    return request.respond(
        results=[
            {"group_id": id, "error_code": await code_of(delete(id))}
            for id in dict.fromkeys(request.body.groups_names)
        ]
    )


API = Api(42, range(3), handle)
