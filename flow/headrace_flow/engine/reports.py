"""Runs as JSON documents, which the commands print and the API serves."""

from functools import cached_property
from typing import Any

import msgspec

from headrace.errors import InvalidArgument
from headrace_flow.definition.changes import Changes, changed
from headrace_flow.definition.graph import StepNode, expand, families_of
from headrace_flow.definition.model import FILE, LAST, TOPIC, Flow, TopicSnapshot, unknown
from headrace_flow.engine.catalog import Catalog
from headrace_flow.engine.notation import VALUES, Notation
from headrace_flow.engine.ranking import best, ranked
from headrace_flow.engine.reproduction import differences, verdict
from headrace_flow.errors import NotFound
from headrace_flow.store.runs import DONE, Run, StepRecord
from headrace_flow.store.store import Store

Report = dict[str, Any]


def _plain(struct: msgspec.Struct) -> Report:
    return {k: msgspec.to_builtins(v) for k, v in msgspec.structs.asdict(struct).items()}


def summary(store: Store, catalog: Catalog, run: Run) -> Report:
    judged = None
    if run.kind == "reproduction":
        judged = _plain(verdict(run, store.runs.steps(run.id), store.runs.original_steps(run)))
    return _plain(run) | {
        "flow_label": catalog.label(run),
        "counts": store.runs.counts(run.id),
        "parent_deleted": bool(run.parent and not store.runs.has(run.parent)),
        "verdict": judged,
    }


def parameters(flow: Flow, notation: Notation = VALUES) -> Report:
    """Return the parameters that a user can override, by `STEP.PARAM`."""
    return {
        f"{name}.{param}": {
            "value": notation.param(value),
            "grid": notation.param(step.grid[param]) if param in step.grid else None,
        }
        for name, step in flow.steps.items()
        for param, value in step.params.items()
    }


class RunView:
    """A run's records as read at one moment, and reports on them. Raises `NotFound`."""

    def __init__(self, store: Store, id: int, notation: Notation = VALUES) -> None:
        self.store = store
        self.run = store.runs.get(id)
        self.flow = store.runs.flow(id)
        self.nodes = expand(self.flow)
        self.records = store.runs.steps(id)
        self._notation = notation

    @cached_property
    def _originals(self) -> dict[str, StepRecord]:
        return self.store.runs.original_steps(self.run)

    def node(self, name: str) -> StepNode:
        """Find a node by name. Raises `InvalidArgument`.

        The plain name of a swept step means its only node, or else its best one.
        """
        if name in self.nodes:
            return self.nodes[name]
        if not (family := [each.name for each in self.nodes.values() if each.family == name]):
            raise unknown(f"run {self.run.id}", "step", name, self.nodes)
        if len(family) == 1:
            return self.nodes[family[0]]
        objective = self.flow.steps[name].objective
        if objective and (winner := best(family, objective, self.records)):
            return self.nodes[winner]
        why = f"gave no number for {objective.metric!r}" if objective else "ranks nothing"
        raise InvalidArgument(f"{name!r} {why}, so it has no best; name one, as in {family[0]!r}")

    def report(self, catalog: Catalog | None = None, ranking: Changes | None = None) -> Report:
        """Return the whole run. The objectives in `ranking` replace the flow's in `rankings`."""
        return summary(self.store, catalog or Catalog(self.store), self.run) | {
            "steps": {name: self._step(node) for name, node in self.nodes.items()},
            "rankings": self._rankings(changed(self.flow, ranking or Changes())),
            "parameters": parameters(self.flow, self._notation),
            "topics": {name: _rows(rows) for name, rows in self.flow.topics.items()},
            "files": msgspec.to_builtins(self.flow.files),
        }

    def _step(self, node: StepNode) -> Report:
        report = _plain(record := self.records[node.name])
        if self.run.kind == "reproduction":
            report["differs"] = differences(record, self._originals.get(node.name))
        return report | {
            "metrics": {k: self._notation.metric(v) for k, v in record.metrics.items()},
            "step": node.family,
            "params": {k: self._notation.param(v) for k, v in node.params.items()},
            "point": node.settings,
            "after": node.upstream,
        }

    def _rankings(self, flow: Flow) -> Report:
        return {
            family: _plain(objective) | {"steps": ranked(names, objective, self.records)}
            for family, names in families_of(self.nodes).items()
            if (objective := flow.steps[family].objective)
        }

    def lineage(self, name: str) -> Report:
        """Return the provenance of a step and of all the steps whose outputs went into it.

        `earlier` has the same for each step of an earlier run that went into it through a `last:`
        input, newest first. A run that has been deleted has no `steps` there.
        """
        lineage, seen = self._own_lineage(name), set[tuple[int, str]]()
        for each in (todo := [lineage]):
            for step, made in each["steps"].items():
                for run in filter(None, (link.get("run") for link in made["inputs"].values())):
                    if (run, step) not in seen:
                        seen.add((run, step))
                        todo.append(self._lineage_in(run, step))
        return lineage | {"earlier": sorted(todo[1:], key=lambda each: -each["run"])}

    def _lineage_in(self, run: int, step: str) -> Report:
        try:
            return RunView(self.store, run, self._notation)._own_lineage(step)
        except NotFound:
            return {"run": run, "flow": self.flow.name, "steps": {}}

    def _own_lineage(self, name: str) -> Report:
        steps: Report = {}
        for node in (todo := [self.node(name)]):
            if node.name not in steps:
                steps[node.name] = self.making_of(node)
                inputs = steps[node.name]["inputs"].values()
                todo += [self.nodes[step] for each in inputs for step in each.get("steps", ())]
        return {"run": self.run.id, "flow": self.flow.name, "steps": steps}

    def making_of(self, node: StepNode) -> Report:
        """Return one step's provenance: its record, command, environment, code and inputs."""
        step = node.step
        inputs: Report = {}
        for name, link in step.inputs.items():
            if link.kind == TOPIC:
                facts = _rows(self.flow.rows_of(node.name, link))
            elif link.kind == FILE:
                facts = _plain(self.flow.files[link.source])
            elif link.kind == LAST:
                last = self.flow.last_results[node.name]
                facts = (
                    {"run": last.run, **_plain(last.outputs[link.source])}
                    if last
                    else {"run": None}
                )
            else:
                facts = {"steps": self._suppliers(node, name)}
            inputs[name] = {"from": str(link), **facts}
        return self._step(node) | {
            "command": step.run,
            "env": step.env,
            "operation": step.operation,
            "code": {file.path: file.digest for file in self.flow.code[step.code].files},
            "inputs": inputs,
        }

    def _suppliers(self, node: StepNode, input: str) -> list[str]:
        """Return the steps that an input came from, or may come from if it is not yet known."""
        record = self.records[node.name]
        if input in record.chosen:
            return [record.chosen[input]]
        return [n for n in node.feeds[input] if not record.key or self.records[n].status in DONE]


def _rows(rows: TopicSnapshot) -> Report:
    snapshot = rows.snapshot
    bounds = {"start_offsets": snapshot.starts, "end_offsets": snapshot.ends}
    times = {"times": shown} if (shown := str(snapshot.times or "")) else {}
    counts = {"rows": rows.rows, "records": rows.records}
    return {"snapshot": rows.name, "topic_id": str(snapshot.topic_id), **counts, **bounds, **times}
