"""Runs as JSON documents, which the commands print and the API serves."""

from typing import Any

import msgspec

from headrace.errors import InvalidArgument
from headrace_flow.definition.graph import StepNode, expand
from headrace_flow.definition.model import FILE, LAST, TOPIC, Flow, TopicSnapshot, unknown
from headrace_flow.engine.ranking import best, ranked
from headrace_flow.errors import NotFound
from headrace_flow.store.runs import DONE, Run
from headrace_flow.store.store import Store

Report = dict[str, Any]


def _plain(struct: msgspec.Struct) -> Report:
    return {k: msgspec.to_builtins(v) for k, v in msgspec.structs.asdict(struct).items()}


def summary(store: Store, run: Run) -> Report:
    return _plain(run) | {"counts": store.runs.counts(run.id)}


def parameters(flow: Flow) -> Report:
    """Return the parameters that a user can override, by `STEP.PARAM`."""
    return {
        f"{name}.{param}": {"value": value, "grid": step.grid.get(param)}
        for name, step in flow.steps.items()
        for param, value in step.params.items()
    }


class RunView:
    """A run's records as read at one moment, and reports on them. Raises `NotFound`."""

    def __init__(self, store: Store, id: int) -> None:
        self.store = store
        self.run = store.runs.get(id)
        self.flow = store.runs.flow(id)
        self.nodes = expand(self.flow)
        self.records = store.runs.steps(id)
        self._original = (
            store.runs.steps(self.run.parent)
            if self.run.kind == "reproduction" and self.run.parent
            else {}
        )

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

    def report(self) -> Report:
        return summary(self.store, self.run) | {
            "steps": {name: self._step(node) for name, node in self.nodes.items()},
            "rankings": self._rankings(),
            "parameters": parameters(self.flow),
            "topics": {name: _rows(rows) for name, rows in self.flow.topics.items()},
            "files": msgspec.to_builtins(self.flow.files),
        }

    def _step(self, node: StepNode) -> Report:
        report = _plain(self.records[node.name])
        if self.run.kind == "reproduction":
            report["differs"] = self._differences(node.name)
        return report | {"step": node.family, "params": node.params, "after": node.upstream}

    def _differences(self, name: str) -> list[str] | None:
        """Return the outputs that differ from the original run's, or None unless both are done."""
        new, old = self.records[name], self._original.get(name)
        if not (old and old.status in DONE and new.status in DONE):
            return None
        return [output for output, each in new.outputs.items() if old.outputs[output] != each]

    def _rankings(self) -> Report:
        families: dict[str, list[str]] = {}
        for node in self.nodes.values():
            families.setdefault(node.family, []).append(node.name)
        return {
            family: _plain(objective) | {"steps": ranked(names, objective, self.records)}
            for family, names in families.items()
            if (objective := self.flow.steps[family].objective)
        }

    def log(self, name: str, position: int = 0) -> tuple[bytes, int]:
        """Read a step's log as `Logs.read` does. A cached step shows the log of its original."""
        maker = self.records[name := self.node(name).name].made_by
        run, step = (maker.run, maker.step) if maker else (self.run.id, name)
        return self.store.logs.read(run, step, position)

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
            return RunView(self.store, run)._own_lineage(step)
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
        step, record = node.step, self.records[node.name]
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
                facts = {
                    "steps": [record.chosen[name]] if name in record.chosen else node.feeds[name]
                }
            inputs[name] = {"from": str(link), **facts}
        return self._step(node) | {
            "command": step.run,
            "env": step.env,
            "operation": step.operation,
            "code": {file.path: file.digest for file in self.flow.code[step.code].files},
            "inputs": inputs,
        }


def _rows(rows: TopicSnapshot) -> Report:
    snapshot = rows.snapshot
    bounds = {"start_offsets": snapshot.starts, "end_offsets": snapshot.ends}
    times = {"times": shown} if (shown := str(snapshot.times or "")) else {}
    return {"snapshot": rows.name, "topic_id": str(snapshot.topic_id), **bounds, **times}
