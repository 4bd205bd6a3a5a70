"""DescribeClientQuotas 0-1. No quota is for an IP address, so a filter on one matches nothing."""

from collections.abc import Sequence
from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.quotas import CLIENT_ID, USER, Entity
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Request, failure, outcome
from headrace_broker.node import Node

_EXACT, _DEFAULT, _ANY = range(3)
_IP = "ip"


async def handle(node: Node, request: Request) -> Body:
    components, is_strict = request.body.components, request.body.strict
    try:
        request.caller.require(Op.DESCRIBE_CONFIGS, Resource.CLUSTER)
        _check(components)
    except ApiError as refusal:
        return request.respond(**failure(refusal), entries=None)
    entries = [
        {
            "entity": [{"entity_type": kind, "entity_name": name} for kind, name in entity],
            "values": [{"key": key, "value": value} for key, value in values.items()],
        }
        for entity, values in node.client_quotas.by_entity.items()
        if _matches(entity, components) and not (is_strict and len(entity) > len(components))
    ]
    return request.respond(**outcome(None), entries=entries)


def _check(components: Sequence[Any]) -> None:
    kinds = {each.entity_type for each in components}
    if "" in kinds or len(kinds) < len(components) or (_IP in kinds and len(kinds) > 1):
        raise ApiError(Code.INVALID_REQUEST, "a filter has a user, a client-id, both, or an ip")
    if not kinds <= {USER, CLIENT_ID, _IP}:
        raise ApiError(Code.UNSUPPORTED_VERSION, "the entity types are user, client-id and ip")
    for each in components:
        is_known = each.match_type in (_EXACT, _DEFAULT, _ANY)
        if not is_known or (each.match_type == _EXACT) == (each.match is None):
            raise ApiError(Code.INVALID_REQUEST, "an exact match takes a name, and no other does")


def _matches(entity: Entity, components: Sequence[Any]) -> bool:
    names = dict(entity)
    return all(
        each.entity_type in names
        and (each.match_type == _ANY or each.match == names[each.entity_type])
        for each in components
    )


API = Api(48, range(2), handle)
