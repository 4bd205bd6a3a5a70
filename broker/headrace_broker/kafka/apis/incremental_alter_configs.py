"""IncrementalAlterConfigs 0-1."""

from collections.abc import Mapping
from typing import Any

from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.apis.alter_configs import alter
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.metadata.topic_config import SETTINGS, ConfigType, split_list
from headrace_broker.node import Node

_SET, _DELETE, _APPEND, _SUBTRACT = range(4)


async def handle(node: Node, request: Request) -> Body:
    return await alter(node, request, _edited)


def _edited(wanted: Any, own: Mapping[str, str]) -> dict[str, str | None]:
    config: dict[str, str | None] = dict(own)
    for each in wanted.configs:
        name, operation = each.name, each.config_operation
        if operation == _DELETE:
            config.pop(name, None)
        elif each.value is None or operation not in (_SET, _APPEND, _SUBTRACT):
            raise ApiError(Code.INVALID_REQUEST, f"{name} needs a value and a known operation")
        elif operation == _SET:
            config[name] = each.value
        elif name not in SETTINGS or SETTINGS[name].kind is not ConfigType.LIST:
            raise ApiError(Code.INVALID_CONFIG, f"{name!r} is not a list")
        else:
            old, given = (
                split_list(own.get(name, str(SETTINGS[name].default))),
                split_list(each.value),
            )
            config[name] = ",".join(
                old + given if operation == _APPEND else [item for item in old if item not in given]
            )
    return config


API = Api(44, range(2), handle)
