"""Fixing a new run's inputs: hashing its files, taking its snapshots, and finding last results.

A step *continues* if it takes its own last output (`last:`), or the rows of a topic that have come
since it last read it (`new:`). Both come from one earlier run, the latest in which that step had a
result, so a row reaches a chain of outputs exactly once however many runs fail in between. They are
fixed in the run's `Flow` like any other input, which keeps its lineage and `reproduce` true.
"""

import os
from functools import cache
from itertools import zip_longest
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
    for node in expand(flow).values():
        if node.step.continues:
            resolver.flow.last_results[node.name] = None if cold else resolver.last_result(node)
        for name, link in node.step.inputs.items():
            try:
                resolver.resolve(node, name, link)
            except Error as error:
                kind = InvalidArgument if isinstance(error, DataError) else type(error)
                raise kind(f"input {name!r} of step {node.family!r}: {error}") from error
        if node.step.continues:
            resolver.repeat_if_idle(node)
    return resolver.flow


class _Resolver:
    """Fills in a flow's `files`, `topics` and `last_results`."""

    def __init__(self, store: Store, flow: Flow, scanner: Scanner) -> None:
        self.flow = flow
        self._store = store
        self._scanner = scanner
        self._flow_of = cache(store.runs.flow)
        self._records_of = cache(store.runs.steps)

    def last_result(self, node: StepNode) -> LastResult | None:
        if (run := self._store.runs.last_with_result(self.flow, node.name)) is None:
            return None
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
            flow.topics[key] = rows = Topics(flow.broker).take(link.source, times, after=read)
            if read and not times and _has_gap(read, rows.snapshot):
                raise SnapshotUnavailable(
                    f"retention has deleted rows of {link.source!r} that the step has not read; "
                    f"{_START_COLD}"
                )

    def _last_read(self, node: StepNode, name: str, link: InputSource) -> Snapshot | None:
        """Return the snapshot that a step's last result read, if its input was of this topic."""
        if (last := self.flow.last_results[node.name]) is None:
            return None
        earlier = self._flow_of(last.run)
        was = earlier.steps[node.family].inputs.get(name)
        if was is None or (was.kind, was.source) != (TOPIC, link.source):
            return None
        if was.until:
            raise InvalidArgument(f"run {last.run} read only part of it, by until; {_START_COLD}")
        return earlier.rows_of(node.name, was).snapshot

    def repeat_if_idle(self, node: StepNode) -> None:
        """If a step has no new row, give it the inputs of its last result, so that it is cached."""
        flow, inputs = self.flow, node.step.inputs
        links = [link for link in inputs.values() if link.is_new]
        snapshots = (flow.rows_of(node.name, link).snapshot for link in links)
        if not (last := flow.last_results[node.name]) or not links:
            return
        earlier = self._flow_of(last.run)
        if earlier.steps[node.family].inputs != inputs or any(
            s.starts != s.ends for s in snapshots
        ):
            return
        base = earlier.last_results[node.name]
        if base and not all(self._store.blobs.has(each.id) for each in base.outputs.values()):
            return
        flow.last_results[node.name] = base
        for link in links:
            flow.topics[flow.topic_key(node.name, link)] = earlier.rows_of(node.name, link)


def _has_gap(read: Snapshot, new: Snapshot) -> bool:
    pairs = zip_longest(read.ends, new.starts, fillvalue=0)
    return read.topic_id == new.topic_id and any(end < start for end, start in pairs)
