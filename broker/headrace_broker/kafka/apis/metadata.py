"""Metadata 0-12. As in Kafka, asking for an unknown topic can create it."""

from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import operations
from headrace_broker.kafka.broker_list import (
    BrokerEndpoint,
    BrokerList,
    departed_brokers,
    require_informed,
    running_brokers,
)
from headrace_broker.kafka.messages import Api, Body, Fields, Request, encode_response
from headrace_broker.metadata.partition_state import NO_LEADER
from headrace_broker.metadata.topic_admin import check_name
from headrace_broker.metadata.topics import INTERNAL, Topic, TopicCatalog
from headrace_broker.node import Node

_Missing = tuple[Code, str | None, UUID | None]
"""A topic that cannot be described: (error code, name, id)."""


class _Cluster(NamedTuple):
    """The cluster's state, as part of the key of the response cache. `revision` invalidates it."""

    id: str
    running: BrokerList
    departed: tuple[BrokerEndpoint, ...]
    topics: TopicCatalog
    revision: int


async def handle(node: Node, request: Request) -> Body:
    require_informed(node)
    wanted, caller = request.body.topics, request.caller
    topics: list[Topic | _Missing]
    if wanted is None or (request.version == 0 and not wanted):
        topics = [topic for topic in node.topics.by_name.values() if caller.sees(topic.name)]
    else:
        create = node.settings.auto_create_topics
        create &= getattr(request.body, "allow_auto_topic_creation", True)
        topics = list(dict.fromkeys([await _find(node, request, each, create) for each in wanted]))
    of_cluster, of_topics = (
        getattr(request.body, f"include_{of}_authorized_operations", False)
        for of in ("cluster", "topic")
    )
    names = (topic.name if isinstance(topic, Topic) else topic[1] or "" for topic in topics)
    allowed = (
        operations(caller, of_cluster, Resource.CLUSTER),
        *(operations(caller, of_topics, Resource.TOPIC, name) for name in names),
    )
    # Cache the response: clients repeat this request, and a partition takes 15 µs to encode.
    encode = _encode_cached if all(isinstance(topic, Topic) for topic in topics) else _encode
    running = running_brokers(node, request.peer)
    departed = departed_brokers(node, request.peer, running)
    cluster = _Cluster(node.cluster.id, running, departed, node.topics, node.cluster.cache.revision)
    return [encode(request.version, cluster, tuple(topics), allowed)]


async def _find(node: Node, request: Request, wanted: Any, create: bool) -> Topic | _Missing:
    caller, name, id = request.caller, wanted.name, getattr(wanted, "topic_id", None)
    try:
        if id or name is None:
            caller.require(Op.DESCRIBE, Resource.TOPIC, (topic := node.topics.with_id(id)).name)
            return topic
        caller.require(Op.DESCRIBE, Resource.TOPIC, name)
        check_name(name)
        if create and name not in node.topics.by_name:
            return await node.create_on_first_use(caller, request.peer.address, name)
        return node.topics.named(name)
    except ApiError as refusal:
        is_late = refusal.code in (Code.REQUEST_TIMED_OUT, Code.TOPIC_ALREADY_EXISTS)
        return Code.LEADER_NOT_AVAILABLE if is_late else refusal.code, name, id


def _encode(
    version: int,
    cluster: _Cluster,
    topics: tuple[Topic | _Missing, ...],
    allowed: tuple[int, ...],
) -> bytes:
    """Encode a response. `allowed` has the cluster's authorised operations, then each topic's."""
    fields = {
        "brokers": [each._asdict() for each in cluster.running.brokers + cluster.departed],
        "cluster_id": cluster.id,
        "controller_id": cluster.running.controller_id,
        "topics": [
            {**_describe(topic, cluster, version), "topic_authorized_operations": bits}
            for topic, bits in zip(topics, allowed[1:], strict=True)
        ],
        "cluster_authorized_operations": allowed[0],
    }
    return encode_response(API.key, version, fields)


_encode_cached = lru_cache(maxsize=16)(_encode)


def _describe(topic: Topic | _Missing, cluster: _Cluster, version: int) -> Fields:
    if not isinstance(topic, Topic):
        code, name, id = topic
        name = name if version >= 12 else name or ""
        return {"error_code": code, "name": name, "topic_id": id, "partitions": []}
    live = {each.node_id for each in cluster.running.brokers}
    partition_states = (
        cluster.topics.partition_state(topic, each.index) for each in topic.partitions
    )
    partitions = [
        {
            "error_code": Code.NONE if each.leader in live else Code.LEADER_NOT_AVAILABLE,
            "partition_index": index,
            "leader_id": each.leader if each.leader in live else NO_LEADER,
            "leader_epoch": each.leader_epoch,
            "replica_nodes": each.all_replicas,
            "isr_nodes": each.isr,
            "offline_replicas": tuple(id for id in each.all_replicas if id not in live),
        }
        for index, each in enumerate(partition_states)
    ]
    return {
        "error_code": Code.NONE,
        "name": topic.name,
        "topic_id": topic.id,
        "is_internal": topic.name in INTERNAL,
        "partitions": partitions,
    }


API = Api(3, range(13), handle)
