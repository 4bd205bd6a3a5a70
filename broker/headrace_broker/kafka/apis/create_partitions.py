"""CreatePartitions 0-3."""

from collections import Counter
from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Request, failure
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    mentions = Counter(topic.name for topic in request.body.topics)
    results = []
    for name, wanted in {topic.name: topic for topic in request.body.topics}.items():
        try:
            if mentions[name] > 1:
                raise ApiError(Code.INVALID_REQUEST, f"the request names {name!r} more than once")
            request.caller.require(Op.ALTER, Resource.TOPIC, name)
            await _grow(node, wanted, request.body.validate_only)
            results.append({"name": name, "error_code": Code.NONE})
        except ApiError as refusal:
            results.append({"name": name, **failure(refusal)})
    return request.respond(results=results)


async def _grow(node: Node, wanted: Any, validate_only: bool) -> None:
    added = node.topic_admin.check_growth(wanted.name, wanted.count)
    assigned = None
    if wanted.assignments is not None:
        if len(assigned := [each.broker_ids for each in wanted.assignments]) != added:
            raise ApiError(Code.INVALID_REPLICA_ASSIGNMENT, f"assign {added} partition(s)")
        node.topic_admin.check_replicas(assigned)
    if not validate_only:
        await node.topic_admin.grow(wanted.name, wanted.count, assigned)


API = Api(37, range(4), handle)
