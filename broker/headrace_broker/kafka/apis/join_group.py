"""JoinGroup 0-9. The response waits until the other members have joined."""

from functools import partial

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import new_id
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.classic import ClassicMember, Joined, MemberIdRequired
from headrace_broker.groups.group_metadata import require_group_id
from headrace_broker.kafka.messages import Api, Body, Request, in_ms
from headrace_broker.node import Node

_MAX_PREFIX = 200


async def handle(node: Node, request: Request) -> Body:
    try:
        request.caller.require(Op.READ, Resource.GROUP, request.body.group_id)
        joined: Joined = await node.groups.await_answer(
            request.body.group_id, partial(_join, node, request)
        )
    except ApiError as refusal:
        member_id = (
            refusal.member_id if isinstance(refusal, MemberIdRequired) else request.body.member_id
        )
        no_protocol = None if request.version >= 7 else ""
        return request.respond(
            error_code=refusal.code,
            protocol_name=no_protocol,
            leader="",
            member_id=member_id,
            members=[],
        )
    return request.respond(
        error_code=Code.NONE,
        generation_id=joined.generation,
        protocol_type=joined.protocol_type,
        protocol_name=joined.protocol,
        leader=joined.leader,
        skip_assignment=joined.skip_assignment,
        member_id=joined.member_id,
        members=[
            {"member_id": id, "group_instance_id": instance_id, "metadata": metadata}
            for id, instance_id, metadata in joined.members
        ],
    )


def _join(node: Node, request: Request, ticket: object, now: int) -> None:
    body, coordinator = request.body, node.groups.coordinator
    require_group_id(body.group_id)
    least, most = node.settings.group_min_session_timeout, node.settings.group_max_session_timeout
    if not least <= (session_ms := in_ms(body.session_timeout)) <= most:
        raise ApiError(Code.INVALID_SESSION_TIMEOUT, f"a session lasts from {least} to {most} ms")
    instance_id = getattr(body, "group_instance_id", None)
    member = ClassicMember(
        body.member_id or f"{(instance_id or request.client_id)[:_MAX_PREFIX]}-{new_id()}",
        instance_id,
        request.client_id,
        request.peer.host,
        session_ms,
        in_ms(getattr(body, "rebalance_timeout", body.session_timeout)),
        {protocol.name: protocol.metadata for protocol in body.protocols},
    )
    delay_ms = node.settings.group_initial_delay
    if body.member_id:
        group = coordinator.classic(body.group_id)
        group.rejoin(member, body.protocol_type, ticket, now_ms=now, delay_ms=delay_ms)
        return
    coordinator.open_to_classic(body.group_id, member, body.protocol_type, now_ms=now).join_anew(
        member,
        body.protocol_type,
        ticket,
        now_ms=now,
        delay_ms=delay_ms,
        must_return=request.version >= 4,
        may_skip=request.version >= 9,
    )


API = Api(11, range(10), handle, may_park=True)
