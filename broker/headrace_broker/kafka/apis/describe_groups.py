"""DescribeGroups 0-6, for classic groups. Any other group is reported as "Dead"."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.classic import ClassicGroup, State
from headrace_broker.kafka.answers import NOT_ASKED, operations
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.node import Node

_NOT_FOUND_FROM = 6


async def handle(node: Node, request: Request) -> Body:
    asked = getattr(request.body, "include_authorized_operations", False)
    groups = [
        {
            "group_id": id,
            "error_code": Code.NONE,
            "authorized_operations": operations(request.caller, asked, Resource.GROUP, id),
            **_describe(node, id, request),
        }
        for id in dict.fromkeys(request.body.groups)
    ]
    return request.respond(groups=groups)


def _describe(node: Node, group_id: str, request: Request) -> Fields:
    dead = {"group_state": "Dead", "protocol_type": "", "protocol_data": "", "members": []}
    try:
        request.caller.require(Op.DESCRIBE, Resource.GROUP, group_id)
        node.groups.log.require(group_id)
    except ApiError as refusal:
        return {**dead, **failure(refusal), "group_state": "", "authorized_operations": NOT_ASKED}
    if not isinstance(group := node.groups.coordinator.groups.get(group_id), ClassicGroup):
        if request.version < _NOT_FOUND_FROM:
            return dead
        missing = ApiError(Code.GROUP_ID_NOT_FOUND, f"there is no classic group {group_id!r}")
        return {**dead, **failure(missing), "authorized_operations": NOT_ASKED}
    protocol = group.metadata.protocol if group.state is State.STABLE else None
    members = [
        {
            "member_id": member.id,
            "group_instance_id": member.instance_id,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "member_metadata": b"" if protocol is None else member.protocols[protocol],
            "member_assignment": member.assignment,
        }
        for member in group.members.values()
    ]
    return {
        "group_state": group.state,
        "protocol_type": group.protocol_type,
        "protocol_data": protocol or "",
        "members": members,
    }


API = Api(15, range(7), handle)
