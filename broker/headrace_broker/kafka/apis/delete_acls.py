"""DeleteAcls 1-3."""

from typing import Any

from headrace_broker.access.acls import Op
from headrace_broker.errors import ApiError
from headrace_broker.kafka.apis.describe_acls import described, matching, require_acls
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    results = [await _delete(node, request, wanted) for wanted in request.body.filters]
    return request.respond(filter_results=results)


async def _delete(node: Node, request: Request, wanted: Any) -> Fields:
    try:
        require_acls(node, request, Op.ALTER)
        await node.access.change_acls(acls := matching(node, wanted), present=False)
    except ApiError as refusal:
        return {**failure(refusal), "matching_acls": []}
    done = outcome(None)
    return {**done, "matching_acls": [{**done, **described(acl)} for acl in acls]}


API = Api(31, range(1, 4), handle)
