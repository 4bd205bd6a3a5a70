"""How far a run has come: which steps are done, and which that lets go on."""

from collections import deque
from collections.abc import Mapping

from headrace_flow.definition.graph import StepNode
from headrace_flow.store.runs import DONE, StepRecord


class ProgressPrinter:
    def __init__(self, nodes: Mapping[str, StepNode], records: Mapping[str, StepRecord]) -> None:
        self.records = dict(records)
        self.unblocked = deque[StepNode]()
        """All that these need has ended, well or not."""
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
        del self._awaited[name]
        for dependant in self._dependants[name]:
            self._awaited[dependant] -= 1
            if not self._awaited[dependant]:
                self.unblocked.append(self._nodes[dependant])

    def hindrance(self, node: StepNode) -> str | None:
        """Return why a step is to be skipped, by the failure at the root of it."""
        for name in node.upstream:
            if (record := self.records[name]).status not in DONE:
                return record.reason if record.status == "skipped" else f"{name} failed"
        return None
