"""ListTransactions 0-1."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node
from headrace_broker.transactions.state import Phase

_STATES = (*Phase, "PrepareCommit", "PrepareAbort", "PrepareEpochFence", "Dead")


async def handle(node: Node, request: Request) -> Body:
    try:
        node.transactions.log.require_all()
    except ApiError as refusal:
        return request.respond(
            error_code=refusal.code, unknown_state_filters=(), transaction_states=[]
        )
    states, producers = request.body.state_filters, request.body.producer_id_filters
    least_ms = getattr(request.body, "duration_filter", -1)
    found = [
        {"transactional_id": id, "producer_id": state.producer_id, "transaction_state": state.phase}
        for id, state in node.transactions.all().items()
        if (not states or state.phase in states)
        and (not producers or state.producer_id in producers)
        and (least_ms < 0 or now_ms() - state.started_ms > least_ms)
        and request.caller.may(Op.DESCRIBE, Resource.TRANSACTIONAL_ID, id)
    ]
    unknown = tuple(state for state in states if state not in _STATES)
    return request.respond(
        error_code=Code.NONE, unknown_state_filters=unknown, transaction_states=found
    )


API = Api(66, range(2), handle)
