"""ListPartitionReassignments 0."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.metadata.partition_state import PartitionState
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        request.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    except ApiError as refusal:
        return request.respond(**failure(refusal), topics=[])
    asked, topics = request.body.topics, []
    wanted = {(t.name, index) for t in asked or () for index in t.partition_indexes}
    for name, topic in node.topics.by_name.items():
        partition_states = enumerate(
            node.topics.partition_state(topic, p.index) for p in topic.partitions
        )
        if moving := [
            _describe(index, partition_state)
            for index, partition_state in partition_states
            if partition_state.target and (asked is None or (name, index) in wanted)
        ]:
            topics.append({"name": name, "partitions": moving})
    return request.respond(**outcome(None), topics=topics)


def _describe(index: int, partition_state: PartitionState) -> Fields:
    all_replicas = partition_state.all_replicas
    return {
        "partition_index": index,
        "replicas": all_replicas,
        "adding_replicas": tuple(id for id in all_replicas if id not in partition_state.replicas),
        "removing_replicas": tuple(id for id in all_replicas if id not in partition_state.target),
    }


API = Api(46, range(1), handle)
