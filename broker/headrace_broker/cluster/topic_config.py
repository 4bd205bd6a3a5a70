"""Topic settings, under Kafka's names. One that cannot be honoured is refused."""

from collections.abc import Mapping

from headrace.errors import did_you_mean
from headrace_broker.errors import Code, Refused
from headrace_broker.log.retention import UNLIMITED, LogConfig
from headrace_broker.settings import MAX_SEGMENT_BYTES, MIN_SEGMENT_BYTES, Settings

_RANGES = {
    "max.message.bytes": range(2**31),
    "retention.bytes": range(UNLIMITED, 2**63),
    "retention.ms": range(UNLIMITED, 2**63),
    "segment.bytes": range(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES + 1),
    "segment.ms": range(1, 2**63),
}
_FIXED = {
    "cleanup.policy": "delete",
    "compression.type": "producer",
    "message.timestamp.type": "CreateTime",
    "min.insync.replicas": "1",
}


def defaults(settings: Settings) -> dict[str, str]:
    numbers = {
        "max.message.bytes": settings.max_message_size,
        "retention.bytes": settings.retention_size,
        "retention.ms": settings.retention_time,
        "segment.bytes": settings.segment_size,
        "segment.ms": 7 * 24 * 60 * 60 * 1000,
    }
    return _FIXED | {name: str(UNLIMITED if n is None else n) for name, n in numbers.items()}


def checked(config: Mapping[str, str | None]) -> dict[str, str]:
    """Raises `Refused`."""
    return {name: _checked(name, (value or "").strip()) for name, value in config.items()}


def _checked(name: str, value: str) -> str:
    if name in _FIXED:
        if value != _FIXED[name]:
            raise Refused(Code.INVALID_CONFIG, f"{name} can only be {_FIXED[name]}, not {value!r}")
        return value
    if name not in _RANGES:
        fix = did_you_mean(name, [*_RANGES, *_FIXED], cutoff=0.8) or f"use {', '.join(_RANGES)}"
        raise Refused(Code.INVALID_CONFIG, f"{name!r} is not a supported topic setting; {fix}")
    allowed = _RANGES[name]
    try:
        if int(value) in allowed:
            return str(int(value))
    except ValueError:
        pass
    raise Refused(
        Code.INVALID_CONFIG,
        f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}, not {value!r}",
    )


def log_config(config: Mapping[str, str]) -> LogConfig:
    return LogConfig(**{name.replace(".", "_"): int(config[name]) for name in _RANGES})
