"""Metadata 0-12. It is also where topics are created on first use."""

from functools import lru_cache
from typing import Any
from uuid import UUID

from headrace_broker.cluster.topics import INTERNAL, Topic, check_name
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.answers import CLUSTER_OPERATIONS, TOPIC_OPERATIONS, operations
from headrace_broker.kafka.messages import Api, Body, Fields, Request, encode_response
from headrace_broker.node import Node

_Missing = tuple[Code, str | None, UUID | None]


async def handle(node: Node, request: Request) -> Body:
    wanted = request.body.topics
    topics: list[Topic | _Missing]
    if wanted is None or (request.version == 0 and not wanted):
        topics = list(node.topics.by_name.values())
    else:
        create = node.settings.auto_create_topics
        create &= getattr(request.body, "allow_auto_topic_creation", True)
        topics = [await _find(node, topic, create) for topic in wanted]
    broker = (node.id, *request.peer.advertised)
    asked = tuple(
        getattr(request.body, f"include_{of}_authorized_operations", False)
        for of in ("cluster", "topic")
    )
    # Clients ask again and again, and a partition takes 15 µs to encode.
    encode = _encode_cached if all(isinstance(topic, Topic) for topic in topics) else _encode
    return [encode(request.version, node.cluster_id, broker, tuple(dict.fromkeys(topics)), asked)]


async def _find(node: Node, wanted: Any, create: bool) -> Topic | _Missing:
    name, id = wanted.name, getattr(wanted, "topic_id", None)
    try:
        if id or name is None:
            return node.topics.with_id(id)
        check_name(name)
        return await node.topics.on_first_use(name) if create else node.topics.named(name)
    except Refused as refusal:
        return refusal.code, name, id


def _encode(
    version: int,
    cluster_id: str,
    broker: tuple[int, str, int],
    topics: tuple[Topic | _Missing, ...],
    operations_asked: tuple[bool, ...],
) -> bytes:
    node_id, host, port = broker
    fields = {
        "brokers": [{"node_id": node_id, "host": host, "port": port}],
        "cluster_id": cluster_id,
        "controller_id": node_id,
        "topics": [
            {
                **_describe(topic, node_id, version),
                "topic_authorized_operations": operations(TOPIC_OPERATIONS, operations_asked[1]),
            }
            for topic in topics
        ],
        "cluster_authorized_operations": operations(CLUSTER_OPERATIONS, operations_asked[0]),
    }
    return encode_response(API.key, version, fields)


_encode_cached = lru_cache(maxsize=16)(_encode)


def _describe(topic: Topic | _Missing, node_id: int, version: int) -> Fields:
    if not isinstance(topic, Topic):
        code, name, id = topic
        name = name if version >= 12 else name or ""
        return {"error_code": code, "name": name, "topic_id": id, "partitions": []}
    partitions = [
        {
            "error_code": Code.NONE,
            "partition_index": partition.index,
            "leader_id": node_id,
            "leader_epoch": partition.leader_epoch,
            "replica_nodes": (node_id,),
            "isr_nodes": (node_id,),
        }
        for partition in topic.partitions
    ]
    return {
        "error_code": Code.NONE,
        "name": topic.name,
        "topic_id": topic.id,
        "is_internal": topic.name in INTERNAL,
        "partitions": partitions,
    }


API = Api(3, range(13), handle)
