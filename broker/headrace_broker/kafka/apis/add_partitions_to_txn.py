"""AddPartitionsToTxn 0-3. Later versions are used only between Kafka's brokers."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import by_topic, code_of, fenced_as_known
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch
from headrace_broker.metadata.topic_admin import require_external
from headrace_broker.metadata.topics import TRANSACTIONS_TOPIC
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    asked = [
        (topic.name, index) for topic in body.v3_and_below_topics for index in topic.partitions
    ]
    partitions, faults = [], {}
    for name, index in asked:
        try:
            request.caller.require(
                Op.WRITE, Resource.TRANSACTIONAL_ID, body.v3_and_below_transactional_id
            )
            request.caller.require(Op.WRITE, Resource.TOPIC, name)
            if name == TRANSACTIONS_TOPIC:
                require_external(name)
            partitions.append(node.topics.named(name).part(index))
        except ApiError as refusal:
            faults[name, index] = refusal.code
    code = Code.OPERATION_NOT_ATTEMPTED
    if partitions and not faults:
        producer = ProducerIdAndEpoch(
            body.v3_and_below_producer_id, body.v3_and_below_producer_epoch
        )
        code = await code_of(
            node.transactions.add(body.v3_and_below_transactional_id, producer, partitions)
        )
    code = fenced_as_known(code, request.version >= 2)
    topics = [
        {
            "name": name,
            "results_by_partition": [
                {"partition_index": index, "partition_error_code": faults.get((name, index), code)}
                for index in indexes
            ],
        }
        for name, indexes in by_topic(asked).items()
    ]
    return request.respond(results_by_topic_v3_and_below=topics)


API = Api(24, range(4), handle)
