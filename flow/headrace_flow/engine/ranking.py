"""Ranking the steps of a sweep by a metric."""

from collections.abc import Iterable, Mapping

from headrace_flow.definition.model import Objective
from headrace_flow.store.runs import StepRecord


def ranked(
    names: Iterable[str], objective: Objective, records: Mapping[str, StepRecord]
) -> list[str]:
    """Sort steps best first. Steps without the metric come last, and ties keep their order."""

    def place(name: str) -> tuple[bool, float]:
        value = records[name].metrics.get(objective.metric)
        return value is None, (value or 0) * (-1 if objective.maximize else 1)

    return sorted(names, key=place)


def best(
    names: Iterable[str], objective: Objective, records: Mapping[str, StepRecord]
) -> str | None:
    """Return the best step, or None if no step reported the metric."""
    first = ranked(names, objective, records)[0]
    return None if records[first].metrics.get(objective.metric) is None else first
