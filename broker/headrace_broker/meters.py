"""Counters and histograms for the hot path. Only the event loop changes them, so no locks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from headrace_broker.clock import monotonic

BOUNDS_S: Final = (
    *(round(m * 10.0**power, 6) for power in range(-5, 1) for m in (1, 2.5, 5)),
    10.0,
)
_RECENT_S: Final = 10.0


class Histogram:
    """A latency histogram, whose buckets have the upper bounds `BOUNDS_S`."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        """The count in each bucket (not cumulative). The last is for values above all bounds."""
        self.total_s = 0.0

    def add(self, value_s: float, times: int) -> None:
        self.counts[bisect_left(BOUNDS_S, value_s)] += times
        self.total_s += value_s * times


def quantile_s(counts: Sequence[int], share: float) -> float | None:
    """Return a quantile of bucket counts, interpolated as Prometheus does, or None if empty."""
    wanted, low_s = share * sum(counts), 0.0
    for count, high_s in zip(counts, (*BOUNDS_S, BOUNDS_S[-1]), strict=True):
        if count and wanted <= count:
            return low_s + (high_s - low_s) * wanted / count
        wanted, low_s = wanted - count, high_s
    return None


@dataclass(slots=True)
class Reads:
    """The bytes read from a partition by one kind of reader, and the latest offset read."""

    size_bytes: int = 0
    _offset: int = 0
    _at: float | None = None

    def note(self, offset: int, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self._offset, self._at = offset, monotonic()

    def recent_offset(self, *, now: float) -> int | None:
        """Return the latest offset read, or None if nothing was read in the last `_RECENT_S`."""
        return None if self._at is None or now - self._at > _RECENT_S else self._offset


@dataclass(slots=True)
class Traffic:
    """One partition's traffic with clients. Replication is not counted."""

    produced_bytes: int = 0
    fetched: Reads = field(default_factory=Reads)
    """Reads by Kafka consumers."""
    fed: Reads = field(default_factory=Reads)
    """Reads through Headrace's own API, such as trainers' streams."""


@dataclass(frozen=True)
class Meters:
    """The broker-wide metrics."""

    produce_s: Histogram = field(default_factory=Histogram)
    """The time from reading a Produce request to writing its response."""
