"""Topic configs, under Kafka's names: their defaults, their validation, and `LogConfig`.

A config is either honoured (`HONOURED`), or accepted and ignored (`WITHOUT_EFFECT`). Any other name
is refused.
"""

import re
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from headrace.errors import did_you_mean
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.config import NEVER, UNLIMITED, LogConfig
from headrace_broker.settings import MAX_SEGMENT_BYTES, MIN_SEGMENT_BYTES, Settings
from headrace_broker.tiers.pool import EvictionPolicy

_DAY_MS = 86_400_000
_WEEK_MS = 7 * _DAY_MS
_MAX_INT = 2**31 - 1
_AS_RETENTION = -2


class ConfigType(IntEnum):
    """The types of config value, numbered as in DescribeConfigs."""

    BOOLEAN = 1
    STRING = 2
    INT = 3
    LONG = 5
    DOUBLE = 6
    LIST = 7


class ConfigDef(NamedTuple):
    """The definition of one config. `expected` describes its valid values, for error messages."""

    kind: ConfigType
    default: object
    expected: str
    is_valid: Callable[[str], bool]


def whole(default: int | None, low: int, high: int = NEVER) -> ConfigDef:
    def is_valid(text: str) -> bool:
        return bool(re.fullmatch(r"[+-]?[0-9]{1,19}", text)) and low <= int(text) <= high

    kind = ConfigType.INT if high <= _MAX_INT else ConfigType.LONG
    return ConfigDef(kind, default, f"a whole number from {low} to {high}", is_valid)


def choice(*choices: str) -> ConfigDef:
    return ConfigDef(ConfigType.STRING, choices[0], " or ".join(choices), choices.__contains__)


def flag(*choices: str) -> ConfigDef:
    return ConfigDef(
        ConfigType.BOOLEAN, "false", " or ".join(choices), lambda t: t.lower() in choices
    )


def _list(default: str, expected: str, item: str) -> ConfigDef:
    def is_valid(text: str) -> bool:
        return all(re.fullmatch(item, each) for each in split_list(text))

    return ConfigDef(ConfigType.LIST, default, expected, is_valid)


def _is_share(text: str) -> bool:
    try:
        return 0 <= float(text) <= 1
    except ValueError:
        return False


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")] if text.strip() else []


_REPLICAS = _list("", "a list like 0:1,2:1, or *", r"[0-9]+:[0-9]+|\*")

HONOURED = {
    "cleanup.policy": _list("delete", "delete, compact or both", "delete|compact"),
    "delete.retention.ms": whole(_DAY_MS, 0),
    "durability": choice("hot", "disk"),
    "flush.messages": whole(NEVER, 1),
    "flush.ms": whole(NEVER, 0),
    "follower.replication.throttled.replicas": _REPLICAS,
    "hot.policy": choice(*EvictionPolicy),
    "leader.replication.throttled.replicas": _REPLICAS,
    "local.retention.bytes": whole(_AS_RETENTION, _AS_RETENTION),
    "local.retention.ms": whole(_AS_RETENTION, _AS_RETENTION),
    "max.compaction.lag.ms": whole(NEVER, 1),
    "max.message.bytes": whole(None, 0, _MAX_INT),
    "message.timestamp.after.max.ms": whole(3_600_000, 0),
    "message.timestamp.before.max.ms": whole(NEVER, 0),
    "message.timestamp.type": choice("CreateTime", "LogAppendTime"),
    "min.cleanable.dirty.ratio": ConfigDef(
        ConfigType.DOUBLE, 0.5, "a number from 0 to 1", _is_share
    ),
    "min.compaction.lag.ms": whole(0, 0),
    "min.insync.replicas": whole(None, 1, _MAX_INT),
    "remote.log.copy.disable": flag("true", "false"),
    "remote.storage.enable": flag("true", "false"),
    "retention.bytes": whole(None, -NEVER),
    "retention.ms": whole(None, UNLIMITED),
    "segment.bytes": whole(None, MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES),
    "segment.ms": whole(_WEEK_MS, 1),
    "unclean.leader.election.enable": flag("true", "false"),
}
WITHOUT_EFFECT = {
    "compression.gzip.level": whole(-1, -1, 9),
    "compression.lz4.level": whole(9, 1, 17),
    "compression.type": choice("producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"),
    "compression.zstd.level": whole(3, -131_072, 22),
    "errors.deadletterqueue.group.enable": flag("true", "false"),
    "file.delete.delay.ms": whole(60_000, 0),
    "index.interval.bytes": whole(4096, 0, _MAX_INT),
    "max.decompressed.message.bytes": whole(2**31 - 9, 1, _MAX_INT),
    "preallocate": flag("true", "false"),
    "remote.copy.lag.bytes": whole(-1, -1),
    "remote.copy.lag.ms": whole(0, -1),
    "remote.log.delete.on.disable": flag("true", "false"),
    "segment.index.bytes": whole(10_485_760, 4, _MAX_INT),
    "segment.jitter.ms": whole(0, 0),
}
SETTINGS = HONOURED | WITHOUT_EFFECT


def auto_min_in_sync(factor: int) -> int:
    """Return the default minimum ISR: 2 if that still lets one replica be down, or else 1."""
    return 2 if factor >= 3 else 1


def defaults(settings: Settings) -> dict[str, str]:
    """Return the defaults of a topic with one replica. See `TopicCatalog.defaults_for` for more."""
    values = {name: setting.default for name, setting in SETTINGS.items()} | {
        "durability": settings.durability,
        "max.message.bytes": settings.max_message_size,
        "min.insync.replicas": settings.min_insync_replicas or auto_min_in_sync(1),
        "remote.storage.enable": str(settings.remote_storage).lower(),
        "retention.bytes": None if settings.retention_size == "auto" else settings.retention_size,
        "retention.ms": _WEEK_MS if settings.retention_time == "auto" else settings.retention_time,
        "segment.bytes": settings.segment_size,
    }
    local = {"bytes": settings.local_retention_size, "ms": settings.local_retention_time}
    values |= {f"local.retention.{unit}": n for unit, n in local.items() if n is not None}
    return {name: str(UNLIMITED if value is None else value) for name, value in values.items()}


def for_tables(settings: Settings) -> dict[str, str]:
    """Return a new table topic's overrides: unlimited retention, unless the broker sets a limit."""
    is_left_open = settings.retention_time == settings.retention_size == "auto"
    return {"retention.ms": str(UNLIMITED)} if is_left_open else {}


def checked(config: Mapping[str, str | None], *, has_objects: bool = True) -> dict[str, str]:
    """Validate config overrides, and return them normalised for storage. Raises `ApiError`."""
    values = {name: _checked(name, value) for name, value in config.items()}
    lags = (values.get("min.compaction.lag.ms", 0), values.get("max.compaction.lag.ms", NEVER))
    if int(lags[0]) > int(lags[1]):
        raise ApiError(Code.INVALID_CONFIG, "min.compaction.lag.ms is over max.compaction.lag.ms")
    if values.get("remote.storage.enable") == "true":
        _check_remote(values, has_objects)
    return values


def _check_remote(values: Mapping[str, str], has_objects: bool) -> None:
    if not has_objects:
        raise ApiError(Code.INVALID_CONFIG, "remote.storage.enable needs the broker's object_store")
    if "compact" in split_list(values.get("cleanup.policy", "")):
        raise ApiError(Code.INVALID_CONFIG, "remote.storage.enable is not for compacted topics")
    for name in ("retention.bytes", "retention.ms"):
        local = int(values.get(f"local.{name}", _AS_RETENTION))
        if 0 <= int(values.get(name, UNLIMITED)) < (NEVER if local == UNLIMITED else local):
            raise ApiError(Code.INVALID_CONFIG, f"local.{name} is over {name}")


def _checked(name: str, value: str | None) -> str:
    if (setting := SETTINGS.get(name)) is None:
        fix = did_you_mean(name, SETTINGS, cutoff=0.8) or "see `headrace topic describe`"
        raise ApiError(Code.INVALID_CONFIG, f"{name!r} is not a topic setting; {fix}")
    return normalised(name, value, setting)


def normalised(name: str, value: str | None, setting: ConfigDef) -> str:
    """Return a value in the form in which it is stored. Raises `ApiError` if it is invalid."""
    if value is None or not setting.is_valid(text := value.strip()):
        raise ApiError(Code.INVALID_CONFIG, f"{name} must be {setting.expected}, not {value!r}")
    match setting.kind:
        case ConfigType.INT | ConfigType.LONG:
            return str(int(text))
        case ConfigType.DOUBLE:
            return str(float(text))
        case ConfigType.LIST:
            return ",".join(dict.fromkeys(split_list(text)))
    return text.lower() if setting.kind is ConfigType.BOOLEAN else text


def log_config(config: Mapping[str, str]) -> LogConfig:
    """Convert a complete set of topic configs into the settings of its partitions' logs."""

    def number(name: str) -> int:
        return int(config[name])

    policies = split_list(config["cleanup.policy"])
    # Any finite `flush.messages` or `flush.ms` gets the stronger guarantee: a sync for every write.
    flushes = min(number("flush.messages"), number("flush.ms")) < NEVER
    deletes = "delete" in policies
    is_remote = config["remote.storage.enable"] == "true" and "compact" not in policies

    def local(name: str) -> int:
        """Return a local retention limit. A value of -2 (same as retention) adds no limit."""
        return max(number(name), UNLIMITED) if is_remote else UNLIMITED

    return LogConfig(
        max_message_bytes=number("max.message.bytes"),
        segment_bytes=number("segment.bytes"),
        segment_ms=number("segment.ms"),
        retention_bytes=max(number("retention.bytes"), UNLIMITED) if deletes else UNLIMITED,
        retention_ms=number("retention.ms") if deletes else UNLIMITED,
        acks_hot=config["durability"] == "hot" and not flushes,
        hot_policy=EvictionPolicy(config["hot.policy"]),
        append_time=config["message.timestamp.type"] == "LogAppendTime",
        max_past_ms=number("message.timestamp.before.max.ms"),
        max_future_ms=number("message.timestamp.after.max.ms"),
        compact="compact" in policies,
        delete_retention_ms=number("delete.retention.ms"),
        min_compaction_lag_ms=number("min.compaction.lag.ms"),
        max_compaction_lag_ms=number("max.compaction.lag.ms"),
        min_dirty_ratio=float(config["min.cleanable.dirty.ratio"]),
        is_remote=is_remote,
        uploads=config["remote.log.copy.disable"] == "false",
        local_retention_bytes=local("local.retention.bytes"),
        local_retention_ms=local("local.retention.ms"),
    )
