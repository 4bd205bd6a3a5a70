"""Setting runs beside each other: briefly in a list, and in full in a comparison.

A parameter or a metric is named `STEP.NAME`. The value of a swept parameter is its grid, and a
ranked sweep has the metrics of its best point.
"""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from headrace.errors import InvalidArgument
from headrace_flow.contents import SHORT_ID
from headrace_flow.definition.graph import families_of
from headrace_flow.definition.model import Flow, TopicSnapshot
from headrace_flow.definition.placeholders import as_text
from headrace_flow.engine.catalog import Catalog
from headrace_flow.engine.notation import VALUES, Notation, amount, contents, figure
from headrace_flow.engine.ranking import best
from headrace_flow.engine.reports import Report, summary
from headrace_flow.engine.reproduction import differences
from headrace_flow.processors.metrics import COUNTERS
from headrace_flow.store.runs import Maker, Metrics, Run, StepRecord
from headrace_flow.store.store import Store

MAX_COMPARED = 50
_LISTED_METRICS = 4


class Headline(NamedTuple):
    """What a list of runs needs of one: all of its parameters, and its first few metrics."""

    params: dict[str, Any]
    metrics: Metrics


def headline(store: Store, run: Run) -> Headline:
    flow, records = store.runs.flow(run.id), store.runs.steps(run.id)
    leading = {name: records[name] for name in _leaders(flow, records).values()}
    metrics = _metrics(flow, leading).items()
    results = (each for each in metrics if each[0].rpartition(".")[2] not in COUNTERS)
    return Headline(_params(flow), dict(islice(results, _LISTED_METRICS)))


def listing(
    store: Store,
    catalog: Catalog,
    runs: Sequence[Run],
    notation: Notation = VALUES,
    headline_of: Callable[[Store, Run], Headline] = headline,
) -> list[Report]:
    """Return the runs' summaries, with their first metrics and the parameters that vary.

    A parameter varies if it is not the same in all of these runs that are of one flow.
    """
    headlines = {run.id: headline_of(store, run) for run in runs}
    flows: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in runs:
        flows.setdefault((run.project, catalog.label(run)), []).append(headlines[run.id].params)
    varying = {
        flow: {row["name"] for row in _rows(params) if row["differs"]}
        for flow, params in flows.items()
    }
    reports = []
    for run in runs:
        (params, metrics), names = headlines[run.id], varying[run.project, catalog.label(run)]
        shown = {
            "differing_params": {k: notation.param(v) for k, v in params.items() if k in names},
            "metrics": {name: notation.metric(value) for name, value in metrics.items()},
        }
        reports.append(summary(store, catalog, run) | shown)
    return reports


def compare(store: Store, catalog: Catalog, ids: Sequence[int]) -> Report:
    """Return runs side by side. Raises `InvalidArgument` or `NotFound`.

    Each section is a list of rows. A row has a `name`, one of `values` and of `texts` for each run,
    which is None if that run lacks it, and whether it `differs` between the runs. A run's
    `plotted` names the node that stands for each step, where that node has curves. `failures` has
    a row for each node that has failed in any of the runs, with how it fared in each. `outputs`
    has the hashes of what each step made, and of whatever a reproduction made differently.
    """
    if not 2 <= len(ids := list(dict.fromkeys(ids))) <= MAX_COMPARED:
        raise InvalidArgument(f"give from 2 to {MAX_COMPARED} different runs to compare")
    flows, steps = {id: store.runs.flow(id) for id in ids}, {id: store.runs.steps(id) for id in ids}
    failed = {name for each in steps.values() for name in each if each[name].status == "failed"}
    leaders = {id: _leaders(flows[id], steps[id]) for id in ids}
    outputs = _outputs(store, steps, {name for each in leaders.values() for name in each.values()})
    extents = _extents(rows for flow in flows.values() for rows in flow.topics.values())
    runs, columns = [], []
    for id in ids:
        flow, records = flows[id], steps[id]
        plotted = {
            step: name
            for step, name in leaders[id].items()
            if _has_curves(store, id, name, records[name])
        }
        runs.append(summary(store, catalog, store.runs.get(id)) | {"plotted": plotted})
        columns.append(
            {
                "parameters": _params(flow),
                "best": {step: name for step, name in leaders[id].items() if step != name},
                "failures": {name: _outcome(records[name]) for name in records if name in failed},
                "metrics": _metrics(flow, records),
                "outputs": outputs[id],
                "data": _data(flow, extents),
                "code": _code(flow),
            }
        )
    sections = {
        name: _rows([each[name] for each in columns], figure if name == "metrics" else as_text)
        for name in columns[0]
    }
    return {"runs": runs, **sections}


def _outcome(record: StepRecord) -> str:
    return f"{record.status}: {record.reason}" if record.reason else record.status


def _has_curves(store: Store, id: int, name: str, record: StepRecord) -> bool:
    maker = record.made_by or Maker(id, name)
    return bool(store.curves.metrics(maker.run, maker.step))


def _rows(
    columns: Sequence[Mapping[str, Any]], word: Callable[[Any], str] = as_text
) -> list[Report]:
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name) for column in columns]
        exact = [None if value is None else as_text(value) for value in values]
        texts = [None if value is None else word(value) for value in values]
        if len(set(texts)) < len(set(exact)):  # Rounding would hide a difference.
            texts = exact
        differs = len(set(exact)) > 1
        rows.append({"name": name, "values": values, "texts": texts, "differs": differs})
    return rows


def _params(flow: Flow) -> dict[str, Any]:
    return {
        f"{name}.{param}": value
        for name, step in flow.steps.items()
        for param, value in (step.params | step.grid).items()
    }


def _leaders(flow: Flow, records: Mapping[str, StepRecord]) -> dict[str, str]:
    """Return the node that stands for each step: its only one, or else its best if it has one."""
    leaders = {}
    for step, names in families_of(records).items():
        objective = flow.steps[step].objective
        if leader := names[0] if len(names) == 1 else objective and best(names, objective, records):
            leaders[step] = leader
    return leaders


def _metrics(flow: Flow, records: Mapping[str, StepRecord]) -> Metrics:
    """Return a run's metrics: those that rank a step first, and then those of the last steps."""
    leaders, objectives, others = _leaders(flow, records), Metrics(), Metrics()
    for step, names in reversed(families_of(records).items()):
        objective = flow.steps[step].objective
        nodes = {step: leaders[step]} if step in leaders else {name: name for name in names}
        for shown, name in nodes.items():
            for metric, value in records[name].metrics.items():
                is_objective = objective and metric == objective.metric
                (objectives if is_objective else others)[f"{shown}.{metric}"] = value
    return objectives | others


def _outputs(
    store: Store, steps: Mapping[int, Mapping[str, StepRecord]], leaders: set[str]
) -> dict[int, dict[str, str]]:
    """Return, by run, the output hashes of the leaders and of the nodes that did not reproduce.

    A sweep's other points are left out, since it may have thousands.
    """
    remarks: dict[tuple[int, str, str], str] = {}
    for id, records in steps.items():
        if (run := store.runs.get(id)).kind == "reproduction":
            originals = store.runs.original_steps(run)
            for name, record in records.items():
                for output in differences(record, originals.get(name)) or ():
                    remarks[id, name, output] = f" (differs from run {run.parent})"
    shown = leaders | {name for _, name, _ in remarks}
    return {
        id: {
            f"{name}.{output}": made.id[:SHORT_ID] + remarks.get((id, name, output), "")
            for name, record in records.items()
            if name in shown
            for output, made in record.outputs.items()
        }
        for id, records in steps.items()
    }


def _data(flow: Flow, extents: Mapping[str, str]) -> dict[str, str]:
    topics = {f"topic:{key}": extents[rows.id] for key, rows in flow.topics.items()}
    files = {f"file:{path}": file.id[:SHORT_ID] for path, file in flow.files.items()}
    lasts = {f"last:{name}": f"run {last.run}" for name, last in flow.last_results.items() if last}
    return topics | files | lasts


def _extents(snapshots: Iterable[TopicSnapshot]) -> dict[str, str]:
    """Describe each snapshot once, by id, so that a run that lacks its count does not differ."""
    counted_last = sorted(snapshots, key=lambda each: each.records is not None)
    return {each.id: _extent(each) for each in counted_last}


def _extent(rows: TopicSnapshot) -> str:
    offsets = sum(rows.snapshot.ends) - sum(rows.snapshot.starts)
    size = contents(rows=rows.rows, records=rows.records) or amount(offsets, "offset")
    return f"{size}, {rows.name}"


def _code(flow: Flow) -> dict[str, Any]:
    code: dict[str, Any] = {}
    for name, step in flow.steps.items():
        code[f"{name}: run"] = shlex.join(step.run)
        code |= {f"{name}: in {input}": str(link) for input, link in step.inputs.items()}
        code |= {f"{name}: env {variable}": value for variable, value in step.env.items()}
        code |= {f"{name}: {f.path}": f.digest[:SHORT_ID] for f in flow.code[step.code].files}
    return code
