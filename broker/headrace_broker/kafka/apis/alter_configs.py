"""AlterConfigs 0-2. A topic's settings can be changed, but a broker's need a restart.

A request that only deletes broker settings succeeds and does nothing, since Kafka's reassignment
tool ends by clearing throttles.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from headrace_broker.access.acls import Op
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.apis.describe_configs import BROKER, TOPIC, require_right
from headrace_broker.kafka.messages import Api, Body, Request, failure, outcome
from headrace_broker.node import Node

Edit = Callable[[Any, Mapping[str, str]], Mapping[str, str | None]]
"""Maps a resource in a request, and the topic's current overrides, to its new overrides."""


async def handle(node: Node, request: Request) -> Body:
    return await alter(
        node,
        request,
        lambda wanted, _: {
            each.name: each.value for each in wanted.configs if each.value is not None
        },
    )


async def alter(node: Node, request: Request, edit: Edit) -> Body:
    """Serve AlterConfigs or IncrementalAlterConfigs, which differ only in `edit`."""
    resources = request.body.resources
    mentions = Counter((each.resource_type, each.resource_name) for each in resources)
    responses = []
    for wanted in resources:
        kind, name = wanted.resource_type, wanted.resource_name
        answer = {"resource_type": kind, "resource_name": name, **outcome(None)}
        try:
            require_right(request.caller, Op.ALTER_CONFIGS, kind, name)
            if mentions[kind, name] > 1 or len({each.name for each in wanted.configs}) < len(
                wanted.configs
            ):
                raise ApiError(Code.INVALID_REQUEST, "the request names something more than once")
            if kind == TOPIC:
                await node.topic_admin.alter(
                    name, partial(edit, wanted), validate_only=request.body.validate_only
                )
            elif not (kind == BROKER and wanted.configs and not edit(wanted, {})):
                raise ApiError(
                    Code.INVALID_REQUEST, "only a topic's settings can change while the broker runs"
                )
        except ApiError as refusal:
            answer |= failure(refusal)
        responses.append(answer)
    return request.respond(responses=responses)


API = Api(33, range(3), handle)
