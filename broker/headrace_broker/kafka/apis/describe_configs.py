"""DescribeConfigs 1-4. The `documentation` field is always null.

A broker's entries include its HTTP port, which is how a client that knows only the Kafka address
finds the feed. Asking for that entry alone needs no ACL.
"""

from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Any

from msgspec.structs import astuple

from headrace.connection.address import Endpoint
from headrace.connection.feed import HTTP_PORT_CONFIG
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.login import offered_mechanisms
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.metadata.broker_config import CLUSTER, CONFIGS, MIN_ISR
from headrace_broker.metadata.topic_admin import check_name
from headrace_broker.metadata.topic_config import SETTINGS, ConfigType, auto_min_in_sync
from headrace_broker.node import Node
from headrace_broker.transactions.state import MAX_TIMEOUT_MS

TOPIC, BROKER, BROKER_LOGGER = 2, 4, 8
ROOT_LOGGER = "root"
LOGGER_LEVELS = {"debug": "DEBUG", "info": "INFO", "warning": "WARN", "error": "ERROR"}
_GROUP = 32
_FROM_TOPIC, _FOR_BROKER, _FOR_CLUSTER, _FROM_START, _FROM_DEFAULT, _FOR_LOGGER = range(1, 7)
"""Kafka's sources of a value, in order of precedence."""
_Layers = list[tuple[str | None, int]]


async def handle(node: Node, request: Request) -> Body:
    distinct = {(each.resource_type, each.resource_name): each for each in request.body.resources}
    synonyms = request.body.include_synonyms
    return request.respond(
        results=[_result(node, request, each, synonyms) for each in distinct.values()]
    )


def describe_topic_config(
    node: Node, defaults: Mapping[str, str], overrides: Mapping[str, str]
) -> list[Fields]:
    entries = []
    stored = {CONFIGS[name].topic_config: layers for name, layers in _stored(node).items()}
    for name, default in sorted(defaults.items()):
        own: _Layers = [(overrides[name], _FROM_TOPIC)] if name in overrides else []
        inherited = stored.get(name, [(default, _FROM_DEFAULT)])
        entries.append(_entry(name, SETTINGS[name].kind, [*own, *inherited]))
    return entries


def require_right(caller: Caller, operation: Op, resource_type: int, name: str) -> None:
    if resource := {TOPIC: Resource.TOPIC, _GROUP: Resource.GROUP}.get(resource_type):
        caller.require(operation, resource, name)
    else:
        caller.require(operation, Resource.CLUSTER)


def _result(node: Node, request: Request, wanted: Any, synonyms: bool) -> Fields:
    result = {"resource_type": wanted.resource_type, "resource_name": wanted.resource_name}
    try:
        if (wanted.resource_type, wanted.configuration_keys) != (BROKER, (HTTP_PORT_CONFIG,)):
            require_right(
                request.caller, Op.DESCRIBE_CONFIGS, wanted.resource_type, wanted.resource_name
            )
            entries = _entries(node, request, wanted.resource_type, wanted.resource_name)
        else:
            entries = [_fixed_entry(HTTP_PORT_CONFIG, node.settings.http_port)]
    except ApiError as refusal:
        return result | failure(refusal) | {"configs": []}
    if wanted.configuration_keys:
        entries = [entry for entry in entries if entry["name"] in wanted.configuration_keys]
    if not synonyms:
        entries = [{**entry, "synonyms": []} for entry in entries]
    return result | outcome(None) | {"configs": entries}


def _entries(node: Node, request: Request, resource_type: int, name: str) -> list[Fields]:
    if resource_type == TOPIC:
        check_name(name)
        topic = node.topics.named(name)
        return describe_topic_config(node, node.topics.defaults_of(topic), topic.overrides)
    if resource_type == _GROUP:
        return []
    if (resource_type, name) == (BROKER, CLUSTER):
        return [
            _entry(key, CONFIGS[key].definition.kind, [(value, _FOR_CLUSTER)])
            for key, value in node.config.stored(CLUSTER).items()
        ]
    if resource_type not in (BROKER, BROKER_LOGGER) or name != str(node.id):
        raise ApiError(Code.INVALID_REQUEST, f"only topics and broker {node.id} have settings")
    if resource_type == BROKER_LOGGER:
        level = LOGGER_LEVELS[node.settings.log_level]
        return [_entry(ROOT_LOGGER, ConfigType.STRING, [(level, _FOR_LOGGER)])]
    fixed = starmap(_fixed_entry, _fixed_values(node, request).items())
    return sorted([*_dynamic_entries(node), *fixed], key=lambda entry: entry["name"])


def _stored(node: Node) -> dict[str, _Layers]:
    """Return the stored values of this broker's configs, its own before the cluster's."""
    found: dict[str, _Layers] = {}
    for scope, source in ((str(node.id), _FOR_BROKER), (CLUSTER, _FOR_CLUSTER)):
        for name, value in node.config.stored(scope).items():
            found.setdefault(name, []).append((value, source))
    return found


def _dynamic_entries(node: Node) -> Iterator[Fields]:
    stored = _stored(node)
    for name, config in CONFIGS.items():
        static = node.config.static_value(name)
        if name == MIN_ISR and not node.config.static.min_insync_replicas:
            static = str(auto_min_in_sync(node.topic_admin.default_factor))
        layers: _Layers = [(static, _FROM_DEFAULT if static is None else _FROM_START)]
        yield _entry(name, config.definition.kind, stored.get(name, []) + layers)


def _fixed_values(node: Node, request: Request) -> dict[str, int | str]:
    """Return the settings that tools read, and that only a restart changes."""
    settings, mechanisms = node.settings, offered_mechanisms(node.access)
    protocol = "SASL_" * bool(mechanisms) + ("SSL" if settings.tls_cert else "PLAINTEXT")
    bound = [Endpoint(settings.host, settings.port)]
    if second := settings.second_listener:
        bound.append(Endpoint(second.host, second.port or 0))
    own = node.cluster.cache.live.get(node.id)
    advertised = [
        Endpoint(host or request.peer.advertised[0], port)
        for host, port in map(astuple, own.listeners if own else ())
    ]
    names = (protocol, "SECOND")[: len(bound)]
    return {
        HTTP_PORT_CONFIG: settings.http_port,
        "advertised.listeners": ",".join(map("{}://{}".format, names, advertised)),
        "broker.id": node.id,
        "broker.rack": settings.rack or "",
        "default.replication.factor": node.topic_admin.default_factor,
        "delete.topic.enable": "true",
        "group.consumer.session.timeout.ms": settings.group_session_timeout,
        "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name in names),
        "listeners": ",".join(map("{}://{}".format, names, bound)),
        "log.dirs": ",".join(map(str, settings.data_dirs)),
        "log.retention.check.interval.ms": settings.retention_check_interval,
        "node.id": node.id,
        "offsets.retention.minutes": settings.offset_retention // 60_000,
        "replica.lag.time.max.ms": settings.replica_lag_time,
        "sasl.enabled.mechanisms": ",".join(mechanisms),
        "transaction.max.timeout.ms": MAX_TIMEOUT_MS,
    }


def _fixed_entry(name: str, value: int | str) -> Fields:
    kind = ConfigType.LONG if isinstance(value, int) else ConfigType.STRING
    return {**_entry(name, kind, [(str(value), _FROM_START)]), "read_only": True}


def _entry(name: str, kind: ConfigType, layers: _Layers) -> Fields:
    """Build a config entry. `layers` are (value, source) pairs, the one in effect first."""
    value, source = layers[0]
    return {
        "name": name,
        "value": value,
        "read_only": False,
        "config_source": source,
        "config_type": kind,
        "is_sensitive": False,
        "synonyms": [{"name": name, "value": each, "source": its} for each, its in layers],
        "documentation": None,
    }


API = Api(32, range(1, 5), handle)
