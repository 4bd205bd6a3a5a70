"""FindCoordinator 0-4. The answer is always this broker."""

from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Request, failure
from headrace_broker.node import Node

_GROUP, _TRANSACTION = 0, 1


async def handle(node: Node, request: Request) -> Body:
    host, port = request.peer.advertised
    found = {
        "error_code": Code.NONE,
        "error_message": None,
        "node_id": node.id,
        "host": host,
        "port": port,
    }
    if getattr(request.body, "key_type", _GROUP) not in (_GROUP, _TRANSACTION):
        refusal = Refused(Code.INVALID_REQUEST, "only groups and transactions have coordinators")
        found = {**failure(refusal), "node_id": -1, "host": "", "port": -1}
    keys = getattr(request.body, "coordinator_keys", ())
    return request.respond(**found, coordinators=[found | {"key": key} for key in keys])


API = Api(10, range(5), handle)
