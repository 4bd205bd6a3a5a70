"""FindCoordinator 0-4. The answer is always this broker."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.node import Node

_KINDS = {0: Resource.GROUP, 1: Resource.TRANSACTIONAL_ID}


async def handle(node: Node, request: Request) -> Body:
    if hasattr(request.body, "key"):
        return request.respond(**_find(node, request, request.body.key))
    keys = request.body.coordinator_keys
    return request.respond(coordinators=[_find(node, request, key) for key in keys])


def _find(node: Node, request: Request, key: str) -> Fields:
    try:
        if (kind := _KINDS.get(getattr(request.body, "key_type", 0))) is None:
            raise Refused(Code.INVALID_REQUEST, "only groups and transactions have coordinators")
        request.caller.require(Op.DESCRIBE, kind, key)
    except Refused as refusal:
        return {"key": key, **failure(refusal), "node_id": -1, "host": "", "port": -1}
    host, port = request.peer.advertised
    found = {"node_id": node.id, "host": host, "port": port}
    return {"key": key, "error_code": Code.NONE, "error_message": None, **found}


API = Api(10, range(5), handle)
