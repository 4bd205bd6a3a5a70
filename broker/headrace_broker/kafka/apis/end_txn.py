"""EndTxn 0-3. The response is sent once the transaction's markers are written."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.kafka.answers import code_of, fenced_as_known
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    producer = ProducerIdAndEpoch(body.producer_id, body.producer_epoch)

    async def end() -> None:
        request.caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, body.transactional_id)
        await node.transactions.end(body.transactional_id, producer, commit=body.committed)

    code = await code_of(end())
    return request.respond(error_code=fenced_as_known(code, request.version >= 2))


API = Api(26, range(4), handle)
