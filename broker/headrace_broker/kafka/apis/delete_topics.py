"""DeleteTopics 1-6. The response is sent once the topic's files are gone."""

from uuid import UUID

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    if request.version >= 6:
        wanted = [(topic.name, topic.topic_id) for topic in request.body.topics]
    else:
        wanted = [(name, None) for name in request.body.topic_names]
    return request.respond(
        responses=[await _delete(node, request.caller, *key) for key in dict.fromkeys(wanted)]
    )


async def _delete(node: Node, caller: Caller, name: str | None, id: UUID | None) -> Fields:
    try:
        if (name is None) == (id is None):
            raise ApiError(Code.INVALID_REQUEST, "give either a topic's name or its id")
        named = node.topics.with_id(id).name if name is None else name
        if not caller.may(Op.DELETE, Resource.CLUSTER):
            if name is None:
                caller.require_by_id(Op.DELETE, named)
            caller.require(Op.DELETE, Resource.TOPIC, named)
        topic = node.topics.named(named)
        await node.topic_admin.delete(topic)
    except ApiError as error:
        return {"name": name, "topic_id": id, **failure(error)}
    return {"name": topic.name, "topic_id": topic.id, "error_code": Code.NONE}


API = Api(20, range(1, 7), handle)
