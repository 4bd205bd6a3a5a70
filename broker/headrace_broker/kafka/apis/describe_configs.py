"""DescribeConfigs 1-4, without synonyms or documentation.

The broker's own entries include its HTTP port, which is how a client that knows only the Kafka
address finds the feed.
"""

from collections.abc import Mapping
from typing import Any

from headrace.formats.feed import HTTP_PORT_CONFIG
from headrace_broker.cluster.node import Node
from headrace_broker.cluster.topics import check_name
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Fields, Request

_TOPIC, _BROKER = 2, 4
_FROM_TOPIC, _FROM_BROKER, _FROM_DEFAULT = 1, 4, 5


async def handle(node: Node, request: Request) -> Body:
    distinct = {(each.resource_type, each.resource_name): each for each in request.body.resources}
    return request.respond(results=[_result(node, wanted) for wanted in distinct.values()])


def describe_topic_config(
    defaults: Mapping[str, str], overrides: Mapping[str, str]
) -> list[Fields]:
    return [
        _entry(name, value, _FROM_TOPIC if name in overrides else _FROM_DEFAULT)
        for name, value in sorted({**defaults, **overrides}.items())
    ]


def _result(node: Node, wanted: Any) -> Fields:
    result = {"resource_type": wanted.resource_type, "resource_name": wanted.resource_name}
    try:
        entries = _entries(node, wanted.resource_type, wanted.resource_name)
    except Refused as refusal:
        return result | {"error_code": refusal.code, "error_message": str(refusal), "configs": []}
    if wanted.configuration_keys:
        entries = [entry for entry in entries if entry["name"] in wanted.configuration_keys]
    return result | {"error_code": Code.NONE, "error_message": None, "configs": entries}


def _entries(node: Node, resource_type: int, name: str) -> list[Fields]:
    defaults = node.topics.defaults
    if resource_type == _TOPIC:
        check_name(name)
        return describe_topic_config(defaults, node.topics.named(name).overrides)
    if resource_type != _BROKER or name not in ("", str(node.id)):
        raise Refused(Code.INVALID_REQUEST, f"only topics and broker {node.id} have settings")
    values = {
        HTTP_PORT_CONFIG: node.settings.http_port,
        "auto.create.topics.enable": str(node.settings.auto_create_topics).lower(),
        "default.replication.factor": 1,
        "log.retention.bytes": defaults["retention.bytes"],
        "log.retention.ms": defaults["retention.ms"],
        "log.segment.bytes": defaults["segment.bytes"],
        "message.max.bytes": defaults["max.message.bytes"],
        "node.id": node.id,
        "num.partitions": node.settings.num_partitions,
        "socket.request.max.bytes": node.settings.max_request_size,
    }
    return [_entry(name, str(value), _FROM_BROKER) for name, value in values.items()]


def _entry(name: str, value: str, source: int) -> Fields:
    return {
        "name": name,
        "value": value,
        "read_only": source == _FROM_BROKER,
        "config_source": source,
        "is_sensitive": False,
        "synonyms": [],
        "documentation": None,
    }


API = Api(32, range(1, 5), handle)
