"""The benchmark's measurements, and judging them against Headrace's targets."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace_bench.machine import Machine

OURS, PEER, CONTROL = "Headrace", "Kafka", "Kafka on /dev/shm"
UNITS = {
    "mb_per_s": "MB/s",
    "requests_per_s": "requests/s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "p999_ms": "p99.9 ms",
    "cpu_s_per_gb": "CPU s/GB",
    "cpu_ms": "CPU ms each",
    "cores": "cores of broker CPU",
    "busy_mb": "MB after the loads",
    "slowdown": "times the p99 with no reader",
    "ready_s": "s to ready",
    "idle_mb": "MB idle",
    "disk_share": "of it from disk",
    "resumed_s": "s to a write",
    "moved_s": "s to move",
    "after_lease_s": "s of it after the lease",
}
_RATES = ("mb_per_s", "requests_per_s")
_ABSOLUTE = ("slowdown", "resumed_s", "cpu_ms")
"""The figures whose targets are absolute values, not ratios to another contender."""
_OF_THE_LIMIT = 0.85


class Target(NamedTuple):
    """What Headrace should achieve for one figure of a scenario."""

    figure: str
    ratio: float
    """The bound on the first contender's median divided by the second's.

    It is a minimum for a rate, and a maximum for any other figure. With one contender, or for a
    figure in `_ABSOLUTE`, it bounds the median itself.
    """
    limit: str | None = None
    """A machine limit, such as the disk's, of which `_OF_THE_LIMIT` must be reached as well."""
    within_spread: bool = False
    """Whether to compare the first contender's best run with the second's worst, not medians."""


@dataclass(frozen=True)
class Entry:
    """One contender's measurements in a scenario: for each figure, its value in every run."""

    durability: str = ""
    max_unsynced: str = ""
    runs: dict[str, list[float]] = field(default_factory=dict)
    timeline: list[float] = field(default_factory=list)

    def note(self, figures: dict[str, float]) -> None:
        """Add one run's figures."""
        for name, value in figures.items():
            self.runs.setdefault(name, []).append(value)

    def median(self, figure: str) -> float:
        return statistics.median(self.runs[figure])


@dataclass(frozen=True)
class Scenario:
    """One measured or modelled workload, with an entry for each contender, Headrace's first."""

    group: str
    name: str
    method: str
    entries: dict[str, Entry]
    source: str = "measured"


@dataclass(frozen=True)
class Verdict:
    """Whether a `Target` was met, and the ratio that was measured."""

    scenario: str
    figure: str
    ratio: float
    target: str
    share_of_limit: float | None
    holds: bool
    against: str | None
    """The contender in the ratio's denominator, or None if `ratio` is the figure itself."""

    @property
    def lead(self) -> float:
        """The ratio, inverted if necessary so that above 1 means that Headrace did better."""
        if self.figure in _RATES:
            return self.ratio
        return 1 / self.ratio if self.ratio else math.inf


@dataclass(frozen=True)
class SpeedResults:
    machine: Machine
    versions: dict[str, str]
    hot_tier: str
    hot_bytes: int
    limits: dict[str, float]
    """The machine's own limits, in MB/s."""
    scenarios: list[Scenario] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)

    def add(self, scenario: Scenario, *targets: Target) -> None:
        self.scenarios.append(scenario)
        self.verdicts.extend(_judge(scenario, target, self.limits) for target in targets)

    def leads(self) -> dict[str, float]:
        """Return how many times better Headrace did than Kafka, in each comparison."""
        return {
            f"{verdict.scenario} ({UNITS[verdict.figure]})": verdict.lead
            for verdict in self.verdicts
            if verdict.against == PEER
        }

    def groups(self) -> Iterator[tuple[str, list[Scenario]]]:
        for group in dict.fromkeys(scenario.group for scenario in self.scenarios):
            yield group, [scenario for scenario in self.scenarios if scenario.group == group]


def _judge(scenario: Scenario, target: Target, limits: dict[str, float]) -> Verdict:
    ours, *others = scenario.entries.values()
    figure, is_rate = target.figure, target.figure in _RATES
    theirs = others[0].runs.get(figure) if others and figure not in _ABSOLUTE else None
    ratio = ours.median(figure) / (statistics.median(theirs) if theirs else 1)
    holds = ratio >= target.ratio if is_rate else ratio <= target.ratio
    words = f"{'at least' if is_rate else 'at most'} {target.ratio:.2g}"
    if target.within_spread and theirs:
        best, worst = (max, min) if is_rate else (min, max)
        closest = best(ours.runs[figure]) / worst(theirs)
        holds = closest >= target.ratio if is_rate else closest <= target.ratio
        words += ", within the spread"
    share = ours.median(figure) / limits[target.limit] if target.limit else None
    if share is not None:
        holds &= share >= _OF_THE_LIMIT
        words += f", and {_OF_THE_LIMIT:.0%} of {target.limit}"
    name = f"{scenario.group}: {scenario.name}"
    against = list(scenario.entries)[1] if theirs else None
    return Verdict(name, figure, ratio, words, share, holds, against)
