"""AlterClientQuotas 0-1. `connection_creation_rate` and `controller_mutation_rate` are refused."""

from dataclasses import asdict
from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.quotas import entity_of
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    return request.respond(entries=[await _alter(node, request, e) for e in request.body.entries])


async def _alter(node: Node, request: Request, wanted: Any) -> Fields:
    answer = {"entity": list(map(asdict, wanted.entity))}
    try:
        request.caller.require(Op.ALTER_CONFIGS, Resource.CLUSTER)
        entity = entity_of((each.entity_type, each.entity_name) for each in wanted.entity)
        changes = {each.key: None if each.remove else each.value for each in wanted.ops}
        if len(changes) < len(wanted.ops):
            raise ApiError(Code.INVALID_REQUEST, "the request names a quota more than once")
        await node.client_quotas.alter(entity, changes, validate_only=request.body.validate_only)
    except ApiError as refusal:
        return answer | failure(refusal)
    return answer | outcome(None)


API = Api(49, range(2), handle)
