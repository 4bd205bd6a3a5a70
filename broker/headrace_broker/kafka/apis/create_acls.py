"""CreateAcls 1-3."""

from typing import Any

from headrace_broker.access.acls import Acl, Op
from headrace_broker.errors import ApiError
from headrace_broker.kafka.apis.describe_acls import require_acls
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    acls = list(map(_acl, request.body.creations))
    results = list(map(_check, acls))
    try:
        require_acls(node, request, Op.ALTER)
        good = [acl for acl, result in zip(acls, results, strict=True) if not result["error_code"]]
        await node.access.change_acls(good, present=True)
    except ApiError as refusal:
        results = [failure(refusal)] * len(acls)
    return request.respond(results=results)


def _acl(wanted: Any) -> Acl:
    where = (wanted.resource_type, wanted.resource_name, wanted.resource_pattern_type)
    return Acl(*where, wanted.principal, wanted.host, wanted.operation, wanted.permission_type)


def _check(acl: Acl) -> Fields:
    try:
        acl.check()
    except ApiError as refusal:
        return failure(refusal)
    return outcome(None)


API = Api(30, range(1, 4), handle)
