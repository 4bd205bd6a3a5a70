"""One of the benchmark's figures, beside the reference that was measured in the same run."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    case: str
    unit: str
    ours: float
    reference: str = ""
    theirs: float | None = None


def in_turns(measures: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Run each measure once a turn, so that all meet the same noise, and return their medians."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(turns)]
    return {name: statistics.median(each[name] for each in rounds) for name in measures}
