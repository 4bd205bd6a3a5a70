"""InitProducerId 0-4.

If the transactional id has an open transaction, this broker aborts it and then responds, whereas
Kafka returns CONCURRENT_TRANSACTIONS for the client to retry.
"""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import fenced_as_known
from headrace_broker.kafka.messages import Api, Body, Request, in_ms
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    current = ProducerIdAndEpoch(
        getattr(body, "producer_id", -1), getattr(body, "producer_epoch", -1)
    )
    try:
        _require_right(request.caller, body.transactional_id)
        if current.count(-1) == 1:
            raise ApiError(Code.INVALID_REQUEST, "give both a producer id and an epoch, or neither")
        if body.transactional_id is None:
            producer = ProducerIdAndEpoch(await node.producer_ids.next(), 0)
        else:
            known = None if current.id == -1 else current
            producer = await node.transactions.init(
                body.transactional_id, in_ms(body.transaction_timeout), known
            )
    except ApiError as refusal:
        code = fenced_as_known(refusal.code, request.version >= 4)
        return request.respond(error_code=code, producer_id=-1, producer_epoch=-1)
    return request.respond(
        error_code=Code.NONE, producer_id=producer.id, producer_epoch=producer.epoch
    )


def _require_right(caller: Caller, transactional_id: str | None) -> None:
    if transactional_id is not None:
        caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, transactional_id)
    elif not caller.may_on_some(Op.WRITE, Resource.TOPIC):
        caller.require(Op.IDEMPOTENT_WRITE, Resource.CLUSTER)


API = Api(22, range(5), handle)
