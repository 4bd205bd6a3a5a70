"""TxnOffsetCommit 0-3. The offsets take effect once the transaction commits."""

from collections.abc import Mapping

from headrace_broker.groups.group_metadata import Committer
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.kafka.apis.offset_commit import commit_offsets
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch, as_coordinator
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    producer = ProducerIdAndEpoch(body.producer_id, body.producer_epoch)
    who = Committer(transactional=True)
    if request.version >= 3:
        who = Committer(
            body.member_id, body.group_instance_id, body.generation_id, transactional=True
        )

    async def commit(offsets: Mapping[Key, Committed]) -> None:
        with as_coordinator():
            partition = await node.groups.log.partition(body.group_id)
            await node.transactions.verify_transactional_id(
                body.transactional_id, producer, partition
            )
        await node.groups.commit(body.group_id, who, offsets, producer)

    return await commit_offsets(node, request, commit)


API = Api(28, range(4), handle)
