"""OffsetCommit 2-9."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import partial

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.group_metadata import Committer
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.kafka.answers import code_of
from headrace_broker.kafka.messages import Api, Body, Request, in_ms
from headrace_broker.node import Node

_MAX_METADATA = 4096
_AS_CLIENTS_KNOW_IT = {
    Code.MESSAGE_TOO_LARGE: Code.INVALID_COMMIT_OFFSET_SIZE,
    Code.PRODUCER_FENCED: Code.INVALID_PRODUCER_EPOCH,
}


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    who = Committer(
        body.member_id,
        getattr(body, "group_instance_id", None),
        body.generation_id_or_member_epoch,
        request.version >= 9,
    )
    return await commit_offsets(node, request, partial(node.groups.commit, body.group_id, who))


async def commit_offsets(
    node: Node, request: Request, commit: Callable[[Mapping[Key, Committed]], Awaitable[None]]
) -> Body:
    """Commit a request's valid offsets, and respond with an error code for every partition.

    TxnOffsetCommit uses this too.
    """
    now, retention_ms = (
        now_ms(),
        in_ms(getattr(request.body, "retention_time", timedelta(milliseconds=-1))),
    )
    expire_ms = -1 if retention_ms == -1 else min(max(now + retention_ms, 0), 2**62)
    offsets: dict[Key, Committed] = {}
    faults: dict[Key, Code] = {}
    for topic in request.body.topics:
        topic_id, size = node.topics.catalog.get(topic.name, (None, 0))
        for each in topic.partitions:
            key, metadata = (topic.name, each.partition_index), each.committed_metadata or ""
            if denial := _denial(request, topic.name):
                faults[key] = denial
            elif topic_id is None or not 0 <= each.partition_index < size:
                faults[key] = Code.UNKNOWN_TOPIC_OR_PARTITION
            elif len(metadata) > _MAX_METADATA:
                faults[key] = Code.OFFSET_METADATA_TOO_LARGE
            else:
                epoch = getattr(each, "committed_leader_epoch", -1)
                offsets[key] = Committed(
                    each.committed_offset, epoch, metadata, now, topic_id, expire_ms
                )
    too_large = [key for key, code in faults.items() if code == Code.OFFSET_METADATA_TOO_LARGE]
    code = await code_of(commit(offsets)) if offsets or too_large else Code.NONE
    # An error for the whole commit, such as a stale member, takes precedence over
    # OFFSET_METADATA_TOO_LARGE.
    if code:
        faults |= dict.fromkeys(too_large, code := _AS_CLIENTS_KNOW_IT.get(code, code))
    topics = [
        {
            "name": topic.name,
            "partitions": [
                {
                    "partition_index": p.partition_index,
                    "error_code": faults.get((topic.name, p.partition_index), code),
                }
                for p in topic.partitions
            ],
        }
        for topic in request.body.topics
    ]
    return request.respond(topics=topics)


def _denial(request: Request, topic: str) -> Code:
    body, caller = request.body, request.caller
    try:
        if hasattr(body, "transactional_id"):
            caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, body.transactional_id)
        caller.require(Op.READ, Resource.GROUP, body.group_id)
        caller.require(Op.READ, Resource.TOPIC, topic)
    except ApiError as refusal:
        return refusal.code
    return Code.NONE


API = Api(8, range(2, 10), handle)
