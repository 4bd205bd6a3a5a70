"""Formatting runs, their progress and their lineage for a terminal."""

import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from headrace.cli.output import print_table, printable
from headrace.units import format_size
from headrace_flow.contents import SHORT_ID
from headrace_flow.definition.graph import families_of
from headrace_flow.definition.placeholders import as_text
from headrace_flow.engine.notation import amount, contents, figure
from headrace_flow.engine.reports import Report, RunView
from headrace_flow.engine.traces import Trace
from headrace_flow.store.runs import StepRecord

_LAST_LINES = 15


def say(text: str) -> None:
    """Print progress to stderr. Write errors are ignored, so a closed pipe cannot stop a run."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def say_step(name: str, record: StepRecord) -> None:
    say(f"{record.status:<8} {name}" + f": {record.reason}" * bool(record.reason))


def say_failures(view: RunView) -> None:
    """Print the last lines of each failed step's log."""
    for name, record in view.records.items():
        if record.status == "failed" and (lines := Trace(view, name).last_lines(_LAST_LINES)[0]):
            say(f"The end of the log of {name}:")
            for line in lines:
                say(f"  {line.expandtabs()}")


def print_run(report: Report) -> None:
    steps = report["steps"]
    rows = [
        (printable(name), step["status"], lasted(step), printable(_remarks(step)))
        for name, step in steps.items()
    ]
    print_table(["step", "status", "took", ""], rows, text_columns=4)
    for family, names in families_of(steps).items():
        if len(names) > 1:
            _print_sweep(report, family, names)
    cause = f" ({report['error']})" * bool(report["error"])
    name = f"Run {report['id']} of {report['flow_label']}"
    print("\n" + printable(f"{name}, {report['status']}{cause}: {tally(report)}."))
    if report["verdict"]:
        print(f"It is a {_origin(report)}.")


def _print_sweep(report: Report, family: str, names: list[str]) -> None:
    """Print the metrics of a sweep's points, best first if the sweep is ranked."""
    ranking = report["rankings"].get(family, {"metric": None, "steps": names})
    points = {name: report["steps"][name]["metrics"] for name in ranking["steps"]}
    found = (metric for values in points.values() for metric in values)
    if not (metrics := list(dict.fromkeys(filter(None, [ranking["metric"], *found])))):
        return
    rows = [
        (
            "-" if values.get(ranking["metric"]) is None else str(rank),
            printable(name),
            *(figure(values.get(metric)) for metric in metrics),
        )
        for rank, (name, values) in enumerate(points.items(), start=1)
    ]
    print()
    print_table(["rank", "step", *map(printable, metrics)], rows, text_columns=2)
    if not ranking["metric"]:
        command = f"headrace flow show {report['id']} --minimize {family}.METRIC"
        print(f"To rank these, run `{command}`, or --maximize.")


def print_runs(runs: list[Report]) -> None:
    rows = []
    for run in runs:
        notes = [run["status"], *(state for state in ("pinned", "expired") if run[state])]
        notes += [_origin(run)] if run["parent"] else []
        params = (f"{name} = {as_text(value)}" for name, value in run["differing_params"].items())
        metrics = (f"{name} = {figure(value)}" for name, value in run["metrics"].items())
        cells = [run["project"], run["flow_label"], ", ".join(notes), tally(run)]
        cells += [when(run["started_ms"]), lasted(run), "; ".join(params), "; ".join(metrics)]
        rows.append((str(run["id"]), *map(printable, cells)))
    usual = ["run", "project", "flow", "status", "steps", "started", "took"]
    headings = [*usual, "parameters", "metrics"]
    kept = [at for at in range(len(headings)) if at < len(usual) or any(row[at] for row in rows)]
    table = [[row[at] for at in kept] for row in (headings, *rows)]
    print_table(table[0], table[1:], text_columns=len(kept))


def _origin(run: Report) -> str:
    origin = f"{run['kind']} of {run['parent']}" + " (deleted)" * run["parent_deleted"]
    return f"{origin}: {run['verdict']['text']}" if run["verdict"] else origin


def print_comparison(comparison: Report, *, everything: bool) -> None:
    """Print a column for each run. Parameters, outputs, data and code that agree are left out."""
    runs, hidden = comparison["runs"], 0
    rows = [
        ["flow", "", *(run["flow_label"] for run in runs)],
        ["status", "", *(run["status"] for run in runs)],
        ["took", "", *map(lasted, runs)],
    ]
    for section in ("parameters", "best", "failures", "metrics", "outputs", "data", "code"):
        is_whole = everything or section in ("best", "failures", "metrics")
        shown = [row for row in comparison[section] if is_whole or row["differs"]]
        hidden += len(comparison[section]) - len(shown)
        for at, row in enumerate(shown):
            texts = ("-" if text is None else text for text in row["texts"])
            rows.append(["" if at else section, row["name"], *texts])
    headings = ["", "", *(f"run {run['id']}" for run in runs)]
    print_table(headings, (map(printable, row) for row in rows), text_columns=len(headings))
    notes = [f"Run {run['id']} is a {_origin(run)}." for run in runs if run["parent"]]
    if hidden:
        notes.append(f"--all shows {amount(hidden, 'more line')}, the same in each run.")
    if notes:
        print("", *notes, sep="\n")


def _remarks(step: Report) -> str:
    remarks = [f"{name} = {figure(value)}" for name, value in list(step["metrics"].items())[:3]]
    remarks += [f"{name} from {winner}" for name, winner in step["chosen"].items()]
    if (differs := step.get("differs")) is not None:
        remarks.append(f"differs in {', '.join(differs)}" if differs else "the same bytes")
    return "; ".join(filter(None, [step["reason"], *remarks]))


def print_lineage(lineage: Report) -> None:
    print("\n\n".join(map(_lineage_text, [lineage, *lineage["earlier"]])))


def _lineage_text(lineage: Report) -> str:
    lines = [f"Run {lineage['run']} of {lineage['flow']}" + ", deleted" * (not lineage["steps"])]
    for name, step in lineage["steps"].items():
        maker = step["made_by"]
        lines += ["", name + (f", as made in run {maker['run']}" if maker else "")]
        facts = [("command", shlex.join(step["command"])), ("operation", step["operation"])]
        facts += [("param", f"{key} = {value!r}") for key, value in step["params"].items()]
        facts += [("env", f"{key} = {value!r}") for key, value in step["env"].items()]
        facts += [("code", f"{path} {id[:SHORT_ID]}") for path, id in step["code"].items()]
        facts += [("in", f"{key} = {_source(each)}") for key, each in step["inputs"].items()]
        facts += [("out", f"{key} {_artifact(each)}") for key, each in step["outputs"].items()]
        lines += [f"  {what:<10}{text}" for what, text in facts if text]
    return "\n".join(map(printable, lines))


def _source(input: Report) -> str:
    if "snapshot" in input:
        bounds = zip(input["start_offsets"], input["end_offsets"], strict=True)
        offsets = ", ".join(f"{start} to {end}" for start, end in bounds)
        size = contents(rows=input["rows"], records=input["records"])
        place = f"snapshot {input['snapshot']}, offsets {offsets}"
        return ", ".join(filter(None, [input["from"], size, place, input.get("times")]))
    if "run" in input:
        made = f"of run {input['run']}, {_artifact(input)}" if input["run"] else "none yet"
        return f"{input['from']}, {made}"
    if "steps" in input:
        return f"{input['from']}, of {', '.join(input['steps'])}"
    return f"{input['from']} {_artifact(input)}"


def _artifact(artifact: Report) -> str:
    return f"{artifact['id'][:SHORT_ID]} ({format_size(artifact['size_bytes'])})"


def tally(run: Report) -> str:
    """Return how many of a run's steps have each status, as in `3 ran, 1 cached`."""
    return ", ".join(f"{count:,} {status}" for status, count in run["counts"].items())


def lasted(timed: Mapping[str, Any]) -> str:
    """Return the duration of a run or a step as text, or nothing if it has none."""
    if timed["started_ms"] is None or timed["ended_ms"] is None:
        return ""
    return f"{(timed['ended_ms'] - timed['started_ms']) / 1000:,.1f} s"


def when(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000).strftime("%Y-%m-%d %H:%M:%S")
