"""FindCoordinator 0-4. A key's coordinator is the leader of its internal topic's partition."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.broker_list import require_informed, running_brokers
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.metadata.internal_topics import as_coordinator
from headrace_broker.node import Node

_KINDS = {0: Resource.GROUP, 1: Resource.TRANSACTIONAL_ID}


async def handle(node: Node, request: Request) -> Body:
    require_informed(node)
    if hasattr(request.body, "key"):
        return request.respond(**await _find(node, request, request.body.key))
    keys = request.body.coordinator_keys
    return request.respond(coordinators=[await _find(node, request, key) for key in keys])


async def _find(node: Node, request: Request, key: str) -> Fields:
    try:
        if (kind := _KINDS.get(getattr(request.body, "key_type", 0))) is None:
            raise ApiError(Code.INVALID_REQUEST, "only groups and transactions have coordinators")
        request.caller.require(Op.DESCRIBE, kind, key)
        log = node.groups.log if kind is Resource.GROUP else node.transactions.log
        with as_coordinator():
            node_id = node.cluster.leader_of(await log.part(key))
        brokers = running_brokers(node, request.peer).brokers
        if (found := next((each for each in brokers if each.node_id == node_id), None)) is None:
            raise ApiError(Code.COORDINATOR_NOT_AVAILABLE, f"broker {node_id} is not running")
    except ApiError as refusal:
        return {"key": key, **failure(refusal), "node_id": -1, "host": "", "port": -1}
    return {"key": key, **outcome(None), **found._asdict()}


API = Api(10, range(5), handle)
