"""DescribeTransactions 0."""

from datetime import UTC, datetime, timedelta

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.node import Node
from headrace_broker.transactions.state import Transaction


async def handle(node: Node, request: Request) -> Body:
    return request.respond(
        transaction_states=[
            _describe(node, request.caller, id)
            for id in dict.fromkeys(request.body.transactional_ids)
        ]
    )


def _describe(node: Node, caller: Caller, id: str) -> Fields:
    code, found = Code.TRANSACTIONAL_ID_NOT_FOUND if id else Code.INVALID_REQUEST, None
    try:
        caller.require(Op.DESCRIBE, Resource.TRANSACTIONAL_ID, id)
        node.transactions.log.require(id)
        found = node.transactions.get(id)
    except ApiError as refusal:
        code = refusal.code
    state = found or Transaction(0, 0, started_ms=0)
    catalog = node.topics.catalog.items() if found else ()
    names = {topic_id: name for name, (topic_id, _) in catalog}
    return {
        "error_code": Code.NONE if found else code,
        "transactional_id": id,
        "transaction_state": state.phase if found else "",
        "transaction_timeout": timedelta(milliseconds=state.timeout_ms),
        "transaction_start_time": datetime.fromtimestamp(state.started_ms / 1000, UTC),
        "producer_id": state.producer_id,
        "producer_epoch": state.epoch,
        "topics": [
            {"topic": names[topic_id], "partitions": indexes}
            for topic_id, indexes in by_topic(state.partitions).items()
            if topic_id in names and caller.sees(names[topic_id])
        ],
    }


API = Api(65, range(1), handle)
