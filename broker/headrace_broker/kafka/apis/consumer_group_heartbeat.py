"""ConsumerGroupHeartbeat 0-1 (KIP-848). A group cannot mix this with the classic protocol."""

from datetime import timedelta

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import new_id
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.assignors import ASSIGNORS
from headrace_broker.groups.consumer import STEP_OUT, ConsumerGroup, HeartbeatRequest
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Request, failure, in_ms
from headrace_broker.node import Node

_MAX_INTERVAL_MS = 5000
_CATCHING_UP_INTERVAL_MS = 250
"""The interval for a member that awaits partitions, so it gets them soon after they are revoked."""
_HEARTBEATS_PER_SESSION = 3


async def handle(node: Node, request: Request) -> Body:
    groups, group_id = node.groups, request.body.group_id
    try:
        request.caller.require(Op.READ, Resource.GROUP, group_id)
        for name in request.body.subscribed_topic_names or ():
            request.caller.require(Op.DESCRIBE, Resource.TOPIC, name)
        heartbeat_request = _parse_heartbeat(request)
        epoch, assigned = await groups.change(
            group_id,
            lambda now: groups.coordinator.heartbeat(
                group_id, heartbeat_request, groups.catalog, now_ms=now
            ),
        )
    except ApiError as refusal:
        return request.respond(**failure(refusal), member_epoch=0, heartbeat_interval=timedelta())
    interval_ms = min(
        node.settings.group_session_timeout // _HEARTBEATS_PER_SESSION, _MAX_INTERVAL_MS
    )
    group = groups.coordinator.groups.get(group_id)
    if isinstance(group, ConsumerGroup) and group.is_waiting(heartbeat_request.member_id):
        interval_ms = min(interval_ms, _CATCHING_UP_INTERVAL_MS)
    topics = [{"topic_id": id, "partitions": each} for id, each in by_topic(assigned or ()).items()]
    return request.respond(
        error_code=Code.NONE,
        member_id=heartbeat_request.member_id,
        member_epoch=epoch,
        heartbeat_interval=timedelta(milliseconds=interval_ms if epoch >= 0 else 0),
        assignment=None if assigned is None else {"topic_partitions": topics},
    )


def _parse_heartbeat(request: Request) -> HeartbeatRequest:
    """Validate a request, and convert it for the coordinator. Raises `ApiError`."""
    body, epoch = request.body, request.body.member_epoch
    regex, names, owned = (
        getattr(body, "subscribed_topic_regex", None),
        body.subscribed_topic_names,
        body.topic_partitions,
    )
    rebalance_ms = in_ms(body.rebalance_timeout)
    faults = {
        "it has no group id": not body.group_id.strip(),
        "it has no member id": not body.member_id.strip() and (request.version >= 1 or epoch != 0),
        "an instance id or a rack id is empty": any(
            text is not None and not text.strip() for text in (body.instance_id, body.rack_id)
        ),
        "a new member must give its rebalance timeout and its topics, and own nothing": epoch == 0
        and (rebalance_ms == -1 or owned != () or (names is None and regex is None)),
        "only a static member can step out": epoch == STEP_OUT and body.instance_id is None,
        "no epoch is below -2": epoch < STEP_OUT,
    }
    for fault in filter(faults.__getitem__, faults):
        raise ApiError(Code.INVALID_REQUEST, fault)
    if body.server_assignor not in (None, *ASSIGNORS):
        raise ApiError(Code.UNSUPPORTED_ASSIGNOR, f"the assignors are {' and '.join(ASSIGNORS)}")
    return HeartbeatRequest(
        body.member_id or str(new_id()),
        epoch,
        body.instance_id,
        body.rack_id,
        request.client_id,
        request.peer.host,
        None if rebalance_ms == -1 else rebalance_ms,
        None if names is None else frozenset(names),
        regex,
        body.server_assignor,
        None if owned is None else frozenset((t.topic_id, p) for t in owned for p in t.partitions),
        request.caller.name,
    )


API = Api(68, range(2), handle)
