"""Deciding when `headrace flow watch` runs a flow again.

Time and rows are counted from the flow's last run in the store, so restarting the command does not
reset them.
"""

from dataclasses import dataclass, field

from headrace_flow.definition.model import TOPIC, Flow
from headrace_flow.engine.notation import amount
from headrace_flow.engine.topics import Topics
from headrace_flow.store.store import Store


@dataclass
class Trigger:
    """A condition for running a flow: an interval, a number of new rows, or whichever is first."""

    every_ms: int | None
    after_rows: int | None
    _counts: dict[str, tuple[object, int]] = field(default_factory=dict)
    """By topic, the last count of new rows, after the run and end offsets that it is valid for."""

    def reason(self, store: Store, flow: Flow, *, now_ms: int) -> str | None:
        """Return why the flow is due, if it is. Raises the client's errors."""
        runs = store.runs.latest(
            project=flow.project, flow=flow.name, file=flow.file, kind="run", limit=1
        )
        if self.every_ms and not (runs and now_ms - runs[0].started_ms < self.every_ms):
            return "its time has come"
        if self.after_rows:
            new = self._new_rows(store, flow, runs[0].id if runs else None)
            if new >= self.after_rows:
                return f"{amount(new, 'new row')} arrived"
        return None

    def _new_rows(self, store: Store, flow: Flow, last: int | None) -> int:
        topics, total = Topics(flow.broker), 0
        for name in flow.sources(TOPIC):
            state = (last, topics.ends(name))
            if self._counts.get(name, (None,))[0] != state:
                read = store.runs.flow(last).topics.values() if last else ()
                seen = (each.snapshot for each in read if each.topic == name)
                new = topics.count_since(name, max(seen, key=lambda s: sum(s.ends), default=None))
                self._counts[name] = (state, new)
            total += self._counts[name][1]
        return total
