"""The cost model: how many servers a write load needs, and what they cost.

Rates are in bytes a second, sizes in bytes, and times in seconds.
"""

from dataclasses import dataclass, field
from math import ceil, inf

from headrace.units import GIB

_MIN_HOT_BYTES = GIB
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Demand:
    """A write load, with rates before replication."""

    rate: float
    retention_s: float
    replicas: int = 1
    burst_s: float | None = None
    """How long `rate` lasts, if not for ever."""
    average: float = 0
    """The rate between bursts."""


@dataclass(frozen=True, kw_only=True)
class System:
    """The price and capacities of one server of a system that is being compared."""

    name: str
    server_dollars: float
    disk_rate: float
    disk_size: float
    network: float
    broker_rate: float | None = None
    """How fast the broker can write to its hot tier, or None for no limit."""
    hot_size: float = 0
    hot_dollars_per_gb: float = 0
    max_unsynced: float | None = None
    """How many seconds of disk writes may be waiting in the hot tier, or None for no limit."""
    sources: dict[str, str] = field(default_factory=dict)
    """Whether each figure is measured, quoted or assumed."""


@dataclass(frozen=True)
class Estimate:
    """The servers that one system needs for a load, and their total price."""

    system: str
    servers: int
    hot_bytes_each: float
    dollars: float
    binds: str
    """The limit that determines the number of servers, as a key of `servers_by_limit`."""
    servers_by_limit: dict[str, int]


def estimate(system: System, load: Demand) -> Estimate:
    """Count the servers that each limit demands, take the largest count, and price it."""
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
    # The hot tier and the disk absorb a peak together. Attribute the servers that the peak needs to
    # whichever absorbs more.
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
