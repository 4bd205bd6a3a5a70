"""DescribeCluster 0-2."""

from headrace_broker.access.acls import Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import operations
from headrace_broker.kafka.broker_list import require_informed, running_brokers
from headrace_broker.kafka.messages import Api, Body, Request, failure
from headrace_broker.node import Node

_BROKERS = 1


async def handle(node: Node, request: Request) -> Body:
    if getattr(request.body, "endpoint_type", _BROKERS) != _BROKERS:
        refusal = ApiError(
            Code.MISMATCHED_ENDPOINT_TYPE, "this is a broker, and there is no controller"
        )
        return request.respond(**failure(refusal), cluster_id="", brokers=[])
    require_informed(node)
    brokers, controller_id = running_brokers(node, request.peer)
    return request.respond(
        error_code=Code.NONE,
        cluster_id=node.cluster.id,
        controller_id=controller_id,
        brokers=[
            {"broker_id": each.node_id, "is_fenced": False, **each._asdict()} for each in brokers
        ],
        cluster_authorized_operations=operations(
            request.caller, request.body.include_cluster_authorized_operations, Resource.CLUSTER
        ),
    )


API = Api(60, range(3), handle)
