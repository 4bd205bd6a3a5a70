"""Heartbeat 0-4. A heartbeat only extends a deadline, so it writes nothing and sets no timer."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.group_metadata import require_group_id
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    try:
        request.caller.require(Op.READ, Resource.GROUP, body.group_id)
        require_group_id(body.group_id)
        node.groups.log.require(body.group_id)
        group = node.groups.coordinator.classic(body.group_id)
        instance_id = getattr(body, "group_instance_id", None)
        group.heartbeat(body.member_id, instance_id, body.generation_id, now_ms=now_ms())
    except ApiError as refusal:
        return request.respond(error_code=refusal.code)
    return request.respond(error_code=Code.NONE)


API = Api(12, range(5), handle)
