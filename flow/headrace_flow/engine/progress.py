"""Dependency tracking for a run: which steps have ended, and which can be considered next."""

from collections import deque
from collections.abc import Mapping

from headrace_flow.definition.graph import StepNode
from headrace_flow.store.runs import DONE, StepRecord


class DependencyTracker:
    """A tracker of each step's record and of its unfinished upstream steps. It prints nothing.

    `unblocked` queues the steps whose upstream steps have all ended, successfully or not.
    """

    def __init__(self, nodes: Mapping[str, StepNode], records: Mapping[str, StepRecord]) -> None:
        self.records = dict(records)
        self.unblocked = deque[StepNode]()
        self._nodes = nodes
        self._dependants: dict[str, list[str]] = {name: [] for name in nodes}
        self._awaited: dict[str, int] = {}
        for name, node in nodes.items():
            if records[name].status not in DONE:
                awaited = [each for each in node.upstream if records[each].status not in DONE]
                self._awaited[name] = len(awaited)
                for each in awaited:
                    self._dependants[each].append(name)
                if not awaited:
                    self.unblocked.append(node)

    @property
    def is_over(self) -> bool:
        return not self._awaited

    @property
    def is_success(self) -> bool:
        return all(record.status in DONE for record in self.records.values())

    def end(self, name: str) -> None:
        """Mark a step as ended, and unblock the steps that were waiting only for it."""
        del self._awaited[name]
        for dependant in self._dependants[name]:
            self._awaited[dependant] -= 1
            if not self._awaited[dependant]:
                self.unblocked.append(self._nodes[dependant])

    def hindrance(self, node: StepNode) -> str | None:
        """Return why a step must be skipped, naming the failure that first caused it, or None."""
        for name in node.upstream:
            if (record := self.records[name]).status not in DONE:
                return record.reason if record.status == "skipped" else f"{name} failed"
        return None
