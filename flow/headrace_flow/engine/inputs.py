"""Fixing a new run's inputs: hashing its files, taking its snapshots, and finding last results.

A step *continues* if it takes its own last output (`last:`), or the rows of a topic that have come
since it last read it (`new:`). Continuing steps of which one feeds another, directly or not, form a
*group*. A group continues from one earlier run, the latest in which all of it had results, so a row
reaches a chain of outputs exactly once however many runs fail in between. These inputs are fixed in
the run's `Flow` like any other, which keeps its lineage and `reproduce` true.
"""

import os
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from headrace.connection.feed import Snapshot
from headrace.connection.times import time_request
from headrace.errors import DataError, Error, InvalidArgument, SnapshotUnavailable
from headrace_flow.contents import Scanner
from headrace_flow.definition.code import is_store
from headrace_flow.definition.graph import StepNode, expand
from headrace_flow.definition.model import FILE, TOPIC, Flow, InputSource, LastResult
from headrace_flow.engine.topics import Topics
from headrace_flow.errors import NotFound
from headrace_flow.store.store import Store

_START_COLD = "start again with `headrace flow run --cold`"


def resolve_inputs(store: Store, flow: Flow, scanner: Scanner, *, cold: bool) -> Flow:
    """Return the flow with every input fixed to what it is now. Raises `headrace.Error`."""
    resolver = _Resolver(store, replace(flow, files={}, topics={}, last_results={}), scanner)
    nodes = expand(flow)
    groups = _continuing_groups(nodes)
    for group in groups:
        resolver.continue_from(None if cold else resolver.last_run(group), group)
    for node in nodes.values():
        for name, link in node.step.inputs.items():
            try:
                resolver.resolve(node, name, link)
            except Error as error:
                kind = InvalidArgument if isinstance(error, DataError) else type(error)
                raise kind(f"input {name!r} of step {node.family!r}: {error}") from error
    for group in groups:
        resolver.repeat_if_idle(group)
    return resolver.flow


def _continuing_groups(nodes: dict[str, StepNode]) -> list[list[StepNode]]:
    """Group the nodes that continue. `nodes` is in topological order."""
    groups: list[set[str]] = []
    sources: dict[str, set[str]] = {}  # The nearest continuing nodes at or above each node.
    for name, node in nodes.items():
        above = set[str]().union(*(sources[each] for each in node.upstream))
        sources[name] = {name} if node.step.continues else above
        if node.step.continues:
            joined = {name}.union(*(group for group in groups if group & above))
            groups = [*(group for group in groups if not group & above), joined]
    return [[nodes[name] for name in sorted(group)] for group in groups]


class _Resolver:
    """Fills in a flow's `files`, `topics` and `last_results`."""

    def __init__(self, store: Store, flow: Flow, scanner: Scanner) -> None:
        self.flow = flow
        self._store = store
        self._scanner = scanner
        self._flow_of = cache(store.runs.flow)
        self._records_of = cache(store.runs.steps)

    def last_run(self, group: list[StepNode]) -> int | None:
        return self._store.runs.last_with_results(self.flow, [node.name for node in group])

    def continue_from(self, run: int | None, group: list[StepNode]) -> None:
        has_new_rows = any(link.is_new for node in group for link in node.step.inputs.values())
        for node in group:
            self.flow.last_results[node.name] = None
            if run and node.name in self._records_of(run):
                self.flow.last_results[node.name] = self._result_in(run, node)
            elif run and has_new_rows and node.upstream:
                raise InvalidArgument(
                    f"step {node.name!r} is new, and would miss the rows that the steps before it "
                    f"read up to run {run}; {_START_COLD}"
                )

    def _result_in(self, run: int, node: StepNode) -> LastResult:
        made, wanted = self._records_of(run)[node.name].outputs, node.step.last_outputs
        for name in wanted:
            if name not in made or not self._store.blobs.has(made[name].id):
                raise NotFound(
                    f"step {node.name!r} takes its output {name!r} from run {run}, which the store "
                    f"does not have; {_START_COLD}"
                )
        return LastResult(run, {name: made[name] for name in wanted})

    def resolve(self, node: StepNode, name: str, link: InputSource) -> None:
        flow = self.flow
        if link.kind == FILE and link.source not in flow.files:
            path = Path(flow.file).parent / os.path.expanduser(link.source)  # noqa: PTH111
            flow.files[link.source] = self._scanner.gather({"": path}, skip=is_store).artifact
        elif link.kind == TOPIC and (key := flow.topic_key(node.name, link)) not in flow.topics:
            read = self._last_read(node, name, link) if link.is_new else None
            times = time_request(link.since or None, link.until or None)
            topics = Topics(flow.broker)
            flow.topics[key] = topics.take(link.source, times, after=read)
            if read and topics.has_lost_rows(link.source, after=read):
                raise SnapshotUnavailable(
                    f"retention has deleted rows of {link.source!r} that the step has not read; "
                    f"{_START_COLD}"
                )

    def _last_read(self, node: StepNode, name: str, link: InputSource) -> Snapshot | None:
        """Return the snapshot that a step's last result read, if its input was of this topic."""
        if (last := self.flow.last_results[node.name]) is None:
            return None
        earlier = self._flow_of(last.run)
        inputs = earlier.steps[node.family].inputs
        candidates = filter(None, [inputs.get(name), *(e for e in inputs.values() if e.is_new)])
        was = next((e for e in candidates if (e.kind, e.source) == (TOPIC, link.source)), None)
        if was is None:
            return None
        if was.until:
            raise InvalidArgument(f"run {last.run} read only part of it, by until; {_START_COLD}")
        return earlier.rows_of(node.name, was).snapshot

    def repeat_if_idle(self, group: list[StepNode]) -> None:
        """If a group has no new row, give it the inputs of its last run, so that it is cached."""
        flow = self.flow
        links = [(n.name, link) for n in group for link in n.step.inputs.values() if link.is_new]
        snapshots = (flow.rows_of(*each).snapshot for each in links)
        results = [last for node in group if (last := flow.last_results[node.name])]
        if not links or len(results) < len(group) or any(s.starts != s.ends for s in snapshots):
            return
        earlier = self._flow_of(results[0].run)
        if any(earlier.steps[node.family].inputs != node.step.inputs for node in group):
            return
        bases = {node.name: earlier.last_results[node.name] for node in group}
        outputs = (each for base in filter(None, bases.values()) for each in base.outputs.values())
        if all(self._store.blobs.has(each.id) for each in outputs):
            flow.last_results.update(bases)
            flow.topics.update({flow.topic_key(*each): earlier.rows_of(*each) for each in links})
