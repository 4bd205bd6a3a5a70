"""SyncGroup 0-5. A member's response waits for the group leader's assignment."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.group_metadata import require_group_id
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body

    def sync(ticket: object, now: int) -> None:
        if request.version >= 5 and None in (body.protocol_type, body.protocol_name):
            raise ApiError(Code.INCONSISTENT_GROUP_PROTOCOL, "this version must name the protocol")
        require_group_id(body.group_id)
        node.groups.coordinator.classic(body.group_id).sync(
            body.member_id,
            getattr(body, "group_instance_id", None),
            body.generation_id,
            (getattr(body, "protocol_type", None), getattr(body, "protocol_name", None)),
            {each.member_id: each.assignment for each in body.assignments},
            ticket,
            now_ms=now,
        )

    try:
        request.caller.require(Op.READ, Resource.GROUP, body.group_id)
        protocol_type, protocol, assignment = await node.groups.await_answer(body.group_id, sync)
    except ApiError as refusal:
        return request.respond(error_code=refusal.code, assignment=b"")
    return request.respond(
        error_code=Code.NONE,
        protocol_type=protocol_type,
        protocol_name=protocol,
        assignment=assignment,
    )


API = Api(14, range(6), handle, may_park=True)
