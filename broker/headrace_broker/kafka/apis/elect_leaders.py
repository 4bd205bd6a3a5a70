"""ElectLeaders 0-2. An unclean election loses the records that only offline replicas have."""

from headrace_broker.access.acls import Op, Resource
from headrace_broker.controller import reassignment
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.answers import by_topic
from headrace_broker.kafka.messages import Api, Body, Request, outcome
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.node import Node

_PREFERRED, _UNCLEAN = 0, 1
_Key = tuple[str, int]


async def handle(node: Node, request: Request) -> Body:
    asked, code = request.body.topic_partitions, Code.NONE
    keys = [(topic.topic, index) for topic in asked or () for index in topic.partitions]
    try:
        request.caller.require(Op.ALTER, Resource.CLUSTER)
        if (kind := getattr(request.body, "election_type", _PREFERRED)) not in (
            _PREFERRED,
            _UNCLEAN,
        ):
            raise ApiError(Code.INVALID_REQUEST, "an election is either preferred or unclean")
        if asked is None:
            keys = [
                (name, n) for name, (_, size) in node.topics.catalog.items() for n in range(size)
            ]
        refusals = await _elect(node, keys, unclean=kind == _UNCLEAN)
    except ApiError as refusal:
        code, refusals = refusal.code, dict.fromkeys(keys, refusal)
    if asked is None:
        needless = {key for key, each in refusals.items() if each.code == Code.ELECTION_NOT_NEEDED}
        keys = [key for key in keys if key not in needless]
    results = [
        {
            "topic": name,
            "partition_result": [
                {"partition_id": index, **outcome(refusals.get((name, index)))} for index in indexes
            ],
        }
        for name, indexes in by_topic(keys).items()
    ]
    return request.respond(error_code=code, replica_election_results=results)


async def _elect(node: Node, wanted: list[_Key], *, unclean: bool) -> dict[_Key, ApiError]:
    keys: dict[TopicIdPartition, _Key] = {}
    refusals = {}
    for key in wanted:
        try:
            keys[node.topics.named(key[0]).part(key[1])] = key
        except ApiError as refusal:
            refusals[key] = refusal
    late = await reassignment.elect(node.cluster, keys, unclean=unclean)
    return refusals | {keys[part]: refusal for part, refusal in late.items()}


API = Api(43, range(3), handle)
