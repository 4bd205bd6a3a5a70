"""The arithmetic. Rates are in bytes a second, sizes in bytes, and times in seconds."""

from dataclasses import dataclass, field
from math import ceil, inf

from headrace.units import GIB

_MIN_HOT_BYTES = GIB
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Demand:
    rate: float
    retention_s: float
    replicas: int = 1
    burst_s: float | None = None
    """How long `rate` lasts, if not for ever."""
    average: float = 0
    """The rate between bursts."""


@dataclass(frozen=True, kw_only=True)
class System:
    """One server of it."""

    name: str
    server_dollars: float
    disk_rate: float
    disk_size: float
    network: float
    broker_rate: float | None = None
    """Into its hot tier."""
    hot_size: float = 0
    hot_dollars_per_gb: float = 0
    max_unsynced: float | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """Whether each figure is measured, quoted or assumed."""


@dataclass(frozen=True)
class Estimate:
    system: str
    servers: int
    hot_bytes_each: float
    dollars: float
    binds: str
    servers_by_limit: dict[str, int]


def estimate(system: System, load: Demand) -> Estimate:
    peak, between = load.rate * load.replicas, load.average * load.replicas
    # What expires in the hot tier need never reach the disk.
    peak_s = min(load.burst_s or inf, load.retention_s)
    ahead_bytes = min(system.hot_size, system.disk_rate * (system.max_unsynced or inf))
    stored_bytes = peak * peak_s + between * (load.retention_s - peak_s)
    needs = {
        "hot tier": peak / (system.broker_rate or inf),
        "disk drain": stored_bytes / (system.disk_rate * load.retention_s + ahead_bytes),
        "network": peak / system.network,
        "capacity": stored_bytes / system.disk_size,
        "replicas": load.replicas,
    }
    # A peak is shared between the two, and is put down to whichever takes more of it.
    drained_bytes = system.disk_rate * peak_s
    taker = "hot tier" if ahead_bytes > drained_bytes else "disk drain"
    needs[taker] = max(needs[taker], peak * peak_s / (drained_bytes + ahead_bytes))
    counts = {limit: ceil(need - _ROUNDING) for limit, need in needs.items()}
    binds = max(needs, key=lambda limit: (counts[limit], limit != "replicas", needs[limit]))
    servers = counts[binds]
    backlog_bytes = max(
        peak * peak_s / servers - drained_bytes,
        stored_bytes / servers - system.disk_rate * load.retention_s,
    )
    hot_bytes = min(max(backlog_bytes, _MIN_HOT_BYTES), system.hot_size)
    dollars = servers * (system.server_dollars + hot_bytes / 1e9 * system.hot_dollars_per_gb)
    return Estimate(system.name, servers, hot_bytes, dollars, binds, counts)
