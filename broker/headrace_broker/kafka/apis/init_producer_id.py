"""InitProducerId 0-4, for idempotent producers. A transactional id is refused."""

from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Request


async def handle(node: Node, request: Request) -> Body:
    try:
        if request.body.transactional_id is not None:
            raise Refused(Code.INVALID_REQUEST, "this broker has no transactions")
        producer_id = await node.producer_ids.next()
    except Refused as refusal:
        return request.respond(error_code=refusal.code, producer_id=-1, producer_epoch=-1)
    return request.respond(error_code=Code.NONE, producer_id=producer_id, producer_epoch=0)


API = Api(22, range(5), handle)
