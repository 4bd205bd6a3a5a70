"""DescribeConfigs 1-4. The `documentation` field is always null.

A broker's entries include its HTTP port, which is how a client that knows only the Kafka address
finds the feed. Asking for that entry alone needs no ACL.
"""

from collections.abc import Mapping
from typing import Any

from headrace.connection.feed import HTTP_PORT_CONFIG
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.metadata.topic_admin import check_name
from headrace_broker.metadata.topic_config import SETTINGS, ConfigType
from headrace_broker.node import Node
from headrace_broker.transactions.state import MAX_TIMEOUT_MS

TOPIC, BROKER = 2, 4
_GROUP = 32
_FROM_TOPIC, _FROM_BROKER, _FROM_DEFAULT = 1, 4, 5


async def handle(node: Node, request: Request) -> Body:
    distinct = {(each.resource_type, each.resource_name): each for each in request.body.resources}
    synonyms = request.body.include_synonyms
    return request.respond(
        results=[_result(node, request.caller, each, synonyms) for each in distinct.values()]
    )


def describe_topic_config(
    defaults: Mapping[str, str], overrides: Mapping[str, str]
) -> list[Fields]:
    entries = []
    for name, default in sorted(defaults.items()):
        own = [(overrides[name], _FROM_TOPIC)] if name in overrides else []
        entries.append(_entry(name, SETTINGS[name].kind, [*own, (default, _FROM_DEFAULT)]))
    return entries


def require_right(caller: Caller, operation: Op, resource_type: int, name: str) -> None:
    if resource := {TOPIC: Resource.TOPIC, _GROUP: Resource.GROUP}.get(resource_type):
        caller.require(operation, resource, name)
    else:
        caller.require(operation, Resource.CLUSTER)


def _result(node: Node, caller: Caller, wanted: Any, synonyms: bool) -> Fields:
    result = {"resource_type": wanted.resource_type, "resource_name": wanted.resource_name}
    try:
        if (wanted.resource_type, wanted.configuration_keys) != (BROKER, (HTTP_PORT_CONFIG,)):
            require_right(caller, Op.DESCRIBE_CONFIGS, wanted.resource_type, wanted.resource_name)
        entries = _entries(node, wanted.resource_type, wanted.resource_name)
    except ApiError as refusal:
        return result | failure(refusal) | {"configs": []}
    if wanted.configuration_keys:
        entries = [entry for entry in entries if entry["name"] in wanted.configuration_keys]
    if not synonyms:
        entries = [{**entry, "synonyms": []} for entry in entries]
    return result | outcome(None) | {"configs": entries}


def _entries(node: Node, resource_type: int, name: str) -> list[Fields]:
    if resource_type == TOPIC:
        check_name(name)
        topic = node.topics.named(name)
        return describe_topic_config(node.topics.defaults_of(topic), topic.overrides)
    if resource_type == _GROUP:
        return []
    # A client that does not know the broker's id yet asks with an empty name.
    if (resource_type, name) == (BROKER, ""):
        return [
            _entry(HTTP_PORT_CONFIG, ConfigType.INT, [(str(node.settings.http_port), _FROM_BROKER)])
        ]
    if (resource_type, name) != (BROKER, str(node.id)):
        raise ApiError(Code.INVALID_REQUEST, f"only topics and broker {node.id} have settings")
    defaults = node.topics.defaults_for("", node.topic_admin.default_factor)
    values = {
        HTTP_PORT_CONFIG: node.settings.http_port,
        "auto.create.topics.enable": str(node.settings.auto_create_topics).lower(),
        "default.replication.factor": node.topic_admin.default_factor,
        "group.initial.rebalance.delay.ms": node.settings.group_initial_delay,
        "log.cleanup.policy": defaults["cleanup.policy"],
        "log.retention.bytes": defaults["retention.bytes"],
        "log.retention.ms": defaults["retention.ms"],
        "log.segment.bytes": defaults["segment.bytes"],
        "message.max.bytes": defaults["max.message.bytes"],
        "min.insync.replicas": int(defaults["min.insync.replicas"]),
        "node.id": node.id,
        "num.partitions": node.settings.num_partitions,
        "offsets.retention.minutes": node.settings.offset_retention // 60_000,
        "socket.request.max.bytes": node.settings.max_request_size,
        "transaction.max.timeout.ms": MAX_TIMEOUT_MS,
    }
    return [
        _entry(
            name,
            ConfigType.LONG if isinstance(value, int) else ConfigType.STRING,
            [(str(value), _FROM_BROKER)],
        )
        for name, value in values.items()
    ]


def _entry(name: str, kind: ConfigType, layers: list[tuple[str, int]]) -> Fields:
    """Build a config entry. `layers` are (value, source) pairs, the one in effect first."""
    value, source = layers[0]
    return {
        "name": name,
        "value": value,
        "read_only": source == _FROM_BROKER,
        "config_source": source,
        "config_type": kind,
        "is_sensitive": False,
        "synonyms": [{"name": name, "value": each, "source": its} for each, its in layers],
        "documentation": None,
    }


API = Api(32, range(1, 5), handle)
