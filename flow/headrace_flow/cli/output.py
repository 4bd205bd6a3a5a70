"""Formatting runs, their progress and their lineage for a terminal."""

import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from headrace.cli.output import print_table, printable
from headrace.units import format_size
from headrace_flow.engine.reports import Report, RunView
from headrace_flow.store.runs import StepRecord

_LAST_LINES = 15
_SHORT_ID = 12


def say(text: str) -> None:
    """Print progress to stderr. Write errors are ignored, so a closed pipe cannot stop a run."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def say_step(name: str, record: StepRecord) -> None:
    say(f"{record.status:<8} {name}" + f": {record.reason}" * bool(record.reason))


def say_failures(view: RunView) -> None:
    """Print the last lines of each failed step's log."""
    for name, record in view.records.items():
        if record.status == "failed" and (text := view.log(name)[0].decode(errors="replace")):
            say(f"The end of the log of {name}:")
            for line in text.splitlines()[-_LAST_LINES:]:
                say(f"  {line.expandtabs()}")


def print_run(report: Report) -> None:
    steps = report["steps"]
    rows = [
        (printable(name), step["status"], lasted(step), printable(_remarks(step)))
        for name, step in steps.items()
    ]
    print_table(["step", "status", "took", ""], rows, text_columns=4)
    for ranking in report["rankings"].values():
        if len(names := ranking["steps"]) > 1:
            metrics = list(
                dict.fromkeys([ranking["metric"], *(m for n in names for m in steps[n]["metrics"])])
            )
            print()
            print_table(
                ["rank", "step", *map(printable, metrics)],
                [
                    (
                        "-" if steps[name]["metrics"].get(metrics[0]) is None else str(rank),
                        printable(name),
                        *(_figure(steps[name]["metrics"].get(m)) for m in metrics),
                    )
                    for rank, name in enumerate(names, start=1)
                ],
                text_columns=2,
            )
    cause = f" ({report['error']})" * bool(report["error"])
    line = f"Run {report['id']} of {report['flow']}, {report['status']}{cause}: {tally(report)}."
    print("\n" + printable(line))


def _remarks(step: Report) -> str:
    remarks = [f"{name} = {_figure(value)}" for name, value in list(step["metrics"].items())[:3]]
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
        facts += [("code", f"{path} {id[:_SHORT_ID]}") for path, id in step["code"].items()]
        facts += [("in", f"{key} = {_source(each)}") for key, each in step["inputs"].items()]
        facts += [("out", f"{key} {_artifact(each)}") for key, each in step["outputs"].items()]
        lines += [f"  {what:<10}{text}" for what, text in facts if text]
    return "\n".join(map(printable, lines))


def _source(input: Report) -> str:
    if "snapshot" in input:
        bounds = zip(input["start_offsets"], input["end_offsets"], strict=True)
        offsets = ", ".join(f"{start} to {end}" for start, end in bounds)
        times = f", {input['times']}" if "times" in input else ""
        return f"{input['from']}, snapshot {input['snapshot']}, offsets {offsets}{times}"
    if "run" in input:
        made = f"of run {input['run']}, {_artifact(input)}" if input["run"] else "none yet"
        return f"{input['from']}, {made}"
    if "steps" in input:
        return f"{input['from']}, of {', '.join(input['steps'])}"
    return f"{input['from']} {_artifact(input)}"


def _artifact(artifact: Report) -> str:
    return f"{artifact['id'][:_SHORT_ID]} ({format_size(artifact['size_bytes'])})"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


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
