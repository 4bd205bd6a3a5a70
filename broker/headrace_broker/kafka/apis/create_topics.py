"""CreateTopics 2-7."""

from collections import Counter
from typing import Any

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.apis.describe_configs import describe_topic_config
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.metadata.assignment import Replicas
from headrace_broker.node import Node

_DEFAULT = -1


async def handle(node: Node, request: Request) -> Body:
    mentions = Counter(topic.name for topic in request.body.topics)
    answers = []
    for name, wanted in {topic.name: topic for topic in request.body.topics}.items():
        answer: dict[str, Any] = {
            "name": name,
            "topic_id": None,
            "error_message": None,
            "configs": [],
        }
        try:
            if mentions[name] > 1:
                raise ApiError(Code.INVALID_REQUEST, f"the request names {name!r} more than once")
            request.caller.require_over_topic(Op.CREATE, name)
            answer |= await _create(node, wanted, request.body.validate_only)
            if not request.caller.may(Op.DESCRIBE_CONFIGS, Resource.TOPIC, name):
                answer |= {
                    "configs": [],
                    "topic_config_error_code": Code.TOPIC_AUTHORIZATION_FAILED,
                }
        except ApiError as refusal:
            answer |= failure(refusal)
        answers.append(answer)
    return request.respond(topics=answers)


async def _create(node: Node, wanted: Any, validate_only: bool) -> Fields:
    partitions, factor, assigned = _shape(node, wanted)
    config = {entry.name: entry.value for entry in wanted.configs}
    overrides, topic = node.topic_admin.check_new(wanted.name, partitions, config), None
    if not validate_only:
        chosen = None if wanted.replication_factor == _DEFAULT else factor
        topic = await node.topic_admin.create(
            wanted.name, partitions, config, factor=chosen, assigned=assigned
        )
    return {
        "error_code": Code.NONE,
        "topic_id": topic.id if topic else None,
        "num_partitions": partitions,
        "replication_factor": factor,
        "configs": describe_topic_config(
            node, node.topics.defaults_for(wanted.name, factor), overrides
        ),
    }


def _shape(node: Node, wanted: Any) -> tuple[int, int, list[Replicas] | None]:
    """Return the partition count, the replication factor, and any explicit replica assignment."""
    partitions, factor = wanted.num_partitions, wanted.replication_factor
    if not wanted.assignments:
        factor = node.topic_admin.check_factor(None if factor == _DEFAULT else factor)
        return node.settings.num_partitions if partitions == _DEFAULT else partitions, factor, None
    if (partitions, factor) != (_DEFAULT, _DEFAULT):
        raise ApiError(Code.INVALID_REQUEST, "give either counts or assignments, not both")
    placed = sorted((entry.partition_index, entry.broker_ids) for entry in wanted.assignments)
    if [index for index, _ in placed] != list(range(len(placed))):
        raise ApiError(Code.INVALID_REPLICA_ASSIGNMENT, "partitions must be numbered from 0")
    node.topic_admin.check_replicas(assigned := [replicas for _, replicas in placed])
    return len(assigned), len(assigned[0]), assigned


API = Api(19, range(2, 8), handle)
