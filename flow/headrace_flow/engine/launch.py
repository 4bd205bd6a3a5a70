"""Creating runs: `start`, `clone`, `reproduce` and `resume`.

Each function validates the flow, its inputs and its resource requests, so that mistakes are
reported before any step starts. The caller then executes the run with `Launch.drive`.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace_flow.contents import Scanner
from headrace_flow.definition.changes import Changes, changed
from headrace_flow.definition.files import read_flow
from headrace_flow.definition.graph import expand
from headrace_flow.definition.model import Flow
from headrace_flow.engine.driver import Driver, Listener
from headrace_flow.engine.inputs import resolve_inputs
from headrace_flow.engine.placement import require_possible
from headrace_flow.engine.tasks import within_quota
from headrace_flow.engine.topics import Topics
from headrace_flow.errors import FlowStoreUnavailable
from headrace_flow.processors.interface import Processor, open_processor
from headrace_flow.store.collection import sweep_work
from headrace_flow.store.runs import DONE, Kind, StepRecord
from headrace_flow.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A run that is recorded in the store but has not started executing."""

    id: int
    store: Store
    processor: Processor

    def drive(self, listener: Listener = lambda name, record: None) -> None:
        """Execute the run to its end, close the processor, and collect garbage if that is due."""
        try:
            sweep_work(self.store.index)
            Driver(self.store, self.id, self.processor, listener).run()
        finally:
            self.processor.close()
        try:
            self.store.collect_if_due()
        except FlowStoreUnavailable as error:
            log.warning("headrace: what has expired was not deleted: %s", error)


def read(store: Store, file: Path, changes: Changes, scanner: Scanner | None = None) -> Flow:
    """Parse and validate a flow, without resolving its inputs. Raises `InvalidArgument`."""
    flow = read_flow(file, scanner or store.blobs.scanner(), store.operations.all)
    expand(flow := changed(flow, changes))
    return flow


def start(store: Store, file: Path, changes: Changes, *, processor: str) -> Launch:
    """Create a run of a flow's file, on the current state of its code, files and topics."""
    flow = read(store, file, changes, scanner := store.blobs.scanner())
    return _begin(store, flow, "run", None, processor, scanner, cold=changes.cold)


def clone(store: Store, id: int, changes: Changes, *, fresh: bool, processor: str | None) -> Launch:
    """Create a run with an earlier run's code and inputs. `fresh` reads the inputs anew."""
    flow, scanner = changed(store.runs.flow(id), changes), store.blobs.scanner()
    wanted = processor or store.runs.get(id).processor
    return _begin(store, flow, "clone", id, wanted, scanner if fresh else None, cold=changes.cold)


def reproduce(store: Store, id: int, *, broker: str | None, processor: str | None) -> Launch:
    """Create a run that repeats an earlier one on the same code and inputs, without the cache."""
    flow = changed(store.runs.flow(id), Changes(broker=broker))
    for rows in flow.topics.values():
        Topics(flow.broker).ensure_snapshot(rows)
    return _begin(store, flow, "reproduction", id, processor or store.runs.get(id).processor, None)


def resume(store: Store, id: int, *, processor: str | None) -> Launch:
    """Reopen a run that crashed, failed or was cancelled, under the same id.

    A completed step is not repeated, even with `cache = false`, provided that its outputs are still
    stored and none of its upstream steps has to be repeated.
    """
    flow, runs = store.runs.flow(id), store.runs
    opened = _processor(store, flow, wanted := processor or runs.get(id).processor)
    try:
        with store.index.transaction():
            runs.take_over(id, processor=wanted)
            _use_sources(store, id, flow)
            records = runs.steps(id)
            for name, node in expand(flow).items():
                record = records[name]
                has_outputs = all(store.blobs.has(each.id) for each in record.outputs.values())
                upstream_is_done = all(records[each].status in DONE for each in node.upstream)
                if not (record.status in DONE and has_outputs and upstream_is_done):
                    records[name] = StepRecord("waiting")
                    runs.note(id, name, records[name])
                runs.use(id, (a.id for a in records[name].outputs.values()), node.step.ttl_ms)
    except BaseException:
        opened.close()
        raise
    return Launch(id, store, opened)


def _begin(
    store: Store,
    flow: Flow,
    kind: Kind,
    parent: int | None,
    wanted: str,
    fresh: Scanner | None,
    *,
    cold: bool = False,
) -> Launch:
    """Store a flow's code and input files, and record a new run of it.

    With a scanner in `fresh`, the inputs are resolved now. Otherwise `flow` already names them.
    """
    names, ids = list(nodes := expand(flow)), []
    for name in () if fresh else nodes.keys() - flow.last_results.keys():
        if nodes[name].step.continues:
            raise InvalidArgument(f"run {parent} has no {name!r} to take inputs from; add --fresh")

    def record() -> None:
        ids.append(store.runs.create(flow, names, kind=kind, parent=parent, processor=wanted))
        _use_sources(store, ids[-1], flow)
        if adds_contents:
            within_quota(store, flow.project)

    processor = _processor(store, flow, wanted)
    try:
        scanner = fresh or Scanner()
        flow = resolve_inputs(store, flow, scanner, cold=cold) if fresh else flow
        seen = [scanner.contents[id] for id in _sources(flow) if id in scanner.contents]
        adds_contents = not all(store.blobs.has(each.id) for each in seen)
        store.blobs.upload_and_index(seen, scanner.paths, record)
    except BaseException:
        processor.close()
        raise
    return Launch(ids[-1], store, processor)


def _processor(store: Store, flow: Flow, wanted: str) -> Processor:
    processor = open_processor(wanted, store.index.work / store.index.holder.id)
    try:
        require_possible(flow.steps, processor.hosts(gpus=flow.needs_gpus))
    except BaseException:
        processor.close()
        raise
    return processor


def _sources(flow: Flow) -> dict[str, str]:
    """Return the ids of the contents that a run starts from, each with a description for errors."""
    code = {step.code: f"the code of step {name!r}" for name, step in flow.steps.items()}
    files = {each.id: f"the input file {path!r}" for path, each in flow.files.items()}
    outputs = {
        each.id: f"the output {name!r} of {step!r} in run {last.run}"
        for step, last in flow.last_results.items()
        if last
        for name, each in last.outputs.items()
    }
    return code | files | outputs


def _use_sources(store: Store, id: int, flow: Flow) -> None:
    for content, what in _sources(flow).items():
        store.blobs.require(content, what)
    store.runs.use(id, _sources(flow))
