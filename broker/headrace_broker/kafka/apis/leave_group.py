"""LeaveGroup 0-5. Admin clients also use it to remove members, under either group protocol."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body, groups = request.body, node.groups
    leaving = (
        [(m.member_id, m.group_instance_id) for m in body.members]
        if request.version >= 3
        else [(body.member_id, None)]
    )

    def leave(member_id: str, instance_id: str | None, now: int) -> Fields:
        answer = {"member_id": member_id, "group_instance_id": instance_id}
        try:
            groups.coordinator.leave(
                body.group_id, member_id, instance_id, groups.catalog, now_ms=now
            )
        except ApiError as refusal:
            return answer | {"error_code": refusal.code}
        return answer | {"error_code": Code.NONE}

    if code := request.caller.refusal(Op.READ, Resource.GROUP, body.group_id):
        return request.respond(error_code=code, members=[])
    if not body.group_id:
        return request.respond(error_code=Code.INVALID_GROUP_ID, members=[])
    try:
        members = await groups.change(
            body.group_id, lambda now: [leave(id, instance, now) for id, instance in leaving]
        )
    except ApiError as refusal:
        return request.respond(error_code=refusal.code, members=[])
    code = Code.NONE if request.version >= 3 else members[0]["error_code"]
    return request.respond(error_code=code, members=members)


API = Api(13, range(6), handle)
