"""ListGroups 0-5."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        node.groups.log.require_all()
    except ApiError as refusal:
        return request.respond(error_code=refusal.code, groups=[])
    states, kinds = (
        {text.strip().lower() for text in getattr(request.body, name, ())}
        for name in ("states_filter", "types_filter")
    )
    caller = request.caller
    sees_all = caller.may(Op.DESCRIBE, Resource.CLUSTER)
    groups = [
        {
            "group_id": id,
            "protocol_type": group.protocol_type,
            "group_state": group.state,
            "group_type": group.kind,
        }
        for id, group in node.groups.coordinator.groups.items()
        if (not states or group.state.lower() in states)
        and (not kinds or group.kind in kinds)
        and (sees_all or caller.may(Op.DESCRIBE, Resource.GROUP, id))
    ]
    return request.respond(error_code=Code.NONE, groups=groups)


API = Api(16, range(6), handle)
