"""What the hot path counts. It is plain integers, which only the event loop changes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace_broker.clock import monotonic

BOUNDS_S = (*(round(m * 10.0**power, 6) for power in range(-5, 1) for m in (1, 2.5, 5)), 10.0)
_RECENT_S = 10.0


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        """Of the values up to each bound and above the one before, and then of the rest."""
        self.total_s = 0.0

    def add(self, value_s: float, times: int) -> None:
        self.counts[bisect_left(BOUNDS_S, value_s)] += times
        self.total_s += value_s * times


def quantile_s(counts: Sequence[int], share: float) -> float | None:
    """It is interpolated within its bucket, as Prometheus does."""
    wanted, low_s = share * sum(counts), 0.0
    for count, high_s in zip(counts, (*BOUNDS_S, BOUNDS_S[-1]), strict=True):
        if count and wanted <= count:
            return low_s + (high_s - low_s) * wanted / count
        wanted, low_s = wanted - count, high_s
    return None


@dataclass(slots=True)
class Reads:
    size_bytes: int = 0
    _offset: int = 0
    _at: float | None = None

    def note(self, offset: int, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self._offset, self._at = offset, monotonic()

    def recent_offset(self, *, now: float) -> int | None:
        return None if self._at is None or now - self._at > _RECENT_S else self._offset


@dataclass(slots=True)
class Traffic:
    """One partition's, with clients. What followers copy is left out."""

    produced_bytes: int = 0
    fetched: Reads = field(default_factory=Reads)
    fed: Reads = field(default_factory=Reads)


@dataclass(frozen=True)
class Meters:
    produce_s: Histogram = field(default_factory=Histogram)
    """From reading a Produce request to writing its answer."""
