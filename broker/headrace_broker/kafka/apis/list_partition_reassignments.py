"""ListPartitionReassignments 0."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Refused
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.metadata.partition_state import Placement
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        request.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    except Refused as refusal:
        return request.respond(**failure(refusal), topics=[])
    asked, topics = request.body.topics, []
    wanted = {(t.name, index) for t in asked or () for index in t.partition_indexes}
    for name, topic in node.topics.by_name.items():
        placements = enumerate(node.topics.placement(topic, p.index) for p in topic.partitions)
        if moving := [
            _describe(index, placement)
            for index, placement in placements
            if placement.target and (asked is None or (name, index) in wanted)
        ]:
            topics.append({"name": name, "partitions": moving})
    return request.respond(**outcome(None), topics=topics)


def _describe(index: int, placement: Placement) -> Fields:
    holders = placement.holders
    return {
        "partition_index": index,
        "replicas": holders,
        "adding_replicas": tuple(id for id in holders if id not in placement.replicas),
        "removing_replicas": tuple(id for id in holders if id not in placement.target),
    }


API = Api(46, range(1), handle)
