"""AddOffsetsToTxn 0-3. Adds a group's `__consumer_offsets` partition to a transaction."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.kafka.answers import code_of, fenced_as_known
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body

    async def add() -> None:
        request.caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, body.transactional_id)
        request.caller.require(Op.READ, Resource.GROUP, body.group_id)
        part = await node.groups.log.part(body.group_id)
        await node.transactions.add(
            body.transactional_id, ProducerIdAndEpoch(body.producer_id, body.producer_epoch), [part]
        )

    return request.respond(error_code=fenced_as_known(await code_of(add()), request.version >= 2))


API = Api(25, range(4), handle)
