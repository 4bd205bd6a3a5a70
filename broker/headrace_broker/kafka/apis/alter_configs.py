"""AlterConfigs 0-2, for a topic, a broker or the whole cluster, and a broker's root logger."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from headrace_broker.access.acls import Op
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.apis.describe_configs import (
    BROKER,
    BROKER_LOGGER,
    LOGGER_LEVELS,
    ROOT_LOGGER,
    TOPIC,
    require_right,
)
from headrace_broker.kafka.messages import Api, Body, Request, failure, outcome
from headrace_broker.metadata.broker_config import CLUSTER, LOG_LEVEL
from headrace_broker.node import Node

Edit = Callable[[Any, Mapping[str, str]], Mapping[str, str | None]]
"""Maps a resource in a request, and its current overrides, to its new overrides."""
_OneEdit = Callable[[Mapping[str, str]], Mapping[str, str | None]]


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
            await _alter(node, kind, name, partial(edit, wanted), request.body.validate_only)
        except ApiError as refusal:
            answer |= failure(refusal)
        responses.append(answer)
    return request.respond(responses=responses)


async def _alter(node: Node, kind: int, name: str, edit: _OneEdit, validate_only: bool) -> None:
    if kind == TOPIC:
        await node.topic_admin.alter(name, edit, validate_only=validate_only)
        return
    is_member = name in map(str, node.cluster.cache.members)
    if kind == BROKER_LOGGER and is_member:
        edit = partial(_with_level, edit)
    elif not (kind == BROKER and (is_member or name == CLUSTER)):
        raise ApiError(Code.INVALID_REQUEST, "only topics and this cluster's brokers have settings")
    await node.config.alter(name, edit, validate_only=validate_only)


def _with_level(edit: _OneEdit, own: Mapping[str, str]) -> Mapping[str, str | None]:
    """Apply an edit of a broker's loggers to its configs, where the level is stored."""
    loggers = edit({ROOT_LOGGER: LOGGER_LEVELS[own[LOG_LEVEL]]} if LOG_LEVEL in own else {})
    levels = {theirs: ours for ours, theirs in LOGGER_LEVELS.items()}
    if loggers.keys() - {ROOT_LOGGER} or {*loggers.values()} - levels.keys():
        cause = f"the only logger is {ROOT_LOGGER}, and its levels are {', '.join(levels)}"
        raise ApiError(Code.INVALID_CONFIG, cause)
    others = {name: value for name, value in own.items() if name != LOG_LEVEL}
    return others | {LOG_LEVEL: levels[str(loggers[ROOT_LOGGER])]} if loggers else others


API = Api(33, range(3), handle)
