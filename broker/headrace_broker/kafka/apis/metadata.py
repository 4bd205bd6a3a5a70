"""Metadata 0-12. It is also where topics are created on first use."""

from functools import lru_cache
from typing import Any
from uuid import UUID

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.cluster.topics import INTERNAL, Topic, check_name
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.answers import operations
from headrace_broker.kafka.apis.create_topics import require_creation
from headrace_broker.kafka.messages import Api, Body, Fields, Request, encode_response
from headrace_broker.node import Node

_Missing = tuple[Code, str | None, UUID | None]


async def handle(node: Node, request: Request) -> Body:
    wanted, caller = request.body.topics, request.caller
    topics: list[Topic | _Missing]
    if wanted is None or (request.version == 0 and not wanted):
        topics = [topic for topic in node.topics.by_name.values() if caller.sees(topic.name)]
    else:
        create = node.settings.auto_create_topics
        create &= getattr(request.body, "allow_auto_topic_creation", True)
        topics = list(dict.fromkeys([await _find(node, caller, each, create) for each in wanted]))
    broker = (node.id, *request.peer.advertised)
    of_cluster, of_topics = (
        getattr(request.body, f"include_{of}_authorized_operations", False)
        for of in ("cluster", "topic")
    )
    names = (topic.name if isinstance(topic, Topic) else topic[1] or "" for topic in topics)
    allowed = (
        operations(caller, of_cluster, Resource.CLUSTER),
        *(operations(caller, of_topics, Resource.TOPIC, name) for name in names),
    )
    # Clients ask again and again, and a partition takes 15 µs to encode.
    encode = _encode_cached if all(isinstance(topic, Topic) for topic in topics) else _encode
    return [encode(request.version, node.cluster_id, broker, tuple(topics), allowed)]


async def _find(node: Node, caller: Caller, wanted: Any, create: bool) -> Topic | _Missing:
    name, id = wanted.name, getattr(wanted, "topic_id", None)
    try:
        if id or name is None:
            caller.require(Op.DESCRIBE, Resource.TOPIC, (topic := node.topics.with_id(id)).name)
            return topic
        caller.require(Op.DESCRIBE, Resource.TOPIC, name)
        check_name(name)
        if create and name not in node.topics.by_name:
            require_creation(caller, name)
            return await node.topics.on_first_use(name)
        return node.topics.named(name)
    except Refused as refusal:
        return refusal.code, name, id


def _encode(
    version: int,
    cluster_id: str,
    broker: tuple[int, str, int],
    topics: tuple[Topic | _Missing, ...],
    allowed: tuple[int, ...],
) -> bytes:
    """`allowed` has the operations on the cluster, and then those on each topic."""
    node_id, host, port = broker
    fields = {
        "brokers": [{"node_id": node_id, "host": host, "port": port}],
        "cluster_id": cluster_id,
        "controller_id": node_id,
        "topics": [
            {**_describe(topic, node_id, version), "topic_authorized_operations": bits}
            for topic, bits in zip(topics, allowed[1:], strict=True)
        ],
        "cluster_authorized_operations": allowed[0],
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
