"""AlterPartitionReassignments 0. A reassignment ends once every new replica is in the ISR."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.controller import reassignment
from headrace_broker.errors import ApiError
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Request, failure, outcome
from headrace_broker.metadata.assignment import Replicas
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    asked = {
        (topic.name, each.partition_index): each.replicas
        for topic in request.body.topics
        for each in topic.partitions
    }
    try:
        request.caller.require(Op.ALTER, Resource.CLUSTER)
        refusals = await _reassign(node, asked)
    except ApiError as refusal:
        return request.respond(**failure(refusal), responses=[])
    responses = [
        {
            "name": name,
            "partitions": [
                {"partition_index": index, **outcome(refusals.get((name, index)))}
                for index in indexes
            ],
        }
        for name, indexes in by_topic(asked).items()
    ]
    return request.respond(**outcome(None), responses=responses)


async def _reassign(
    node: Node, asked: dict[tuple[str, int], Replicas | None]
) -> dict[tuple[str, int], ApiError]:
    keys: dict[TopicIdPartition, tuple[str, int]] = {}
    refusals = {}
    for key, replicas in asked.items():
        try:
            part = node.topics.named(key[0]).part(key[1])
            if replicas is not None:
                node.topic_admin.check_replicas([replicas])
            keys[part] = key
        except ApiError as refusal:
            refusals[key] = refusal
    targets = {part: asked[key] for part, key in keys.items()}
    moves = {part: replicas for part, replicas in targets.items() if replicas}
    await reassignment.keep_as_assigned(node.cluster, moves, node.topic_admin.default_factor)
    for part, late in (await reassignment.reassign(node.cluster, targets)).items():
        refusals[keys[part]] = late
    return refusals


API = Api(45, range(1), handle)
