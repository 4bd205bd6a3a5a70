"""The commands that inspect flows and runs, and export their outputs and code."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json, print_table, printable
from headrace.errors import InvalidArgument
from headrace_flow.cli.options import (
    DEFAULT_STORE,
    FlowFile,
    Grids,
    RunId,
    Sets,
    StepName,
    StoreDir,
    changes_of,
)
from headrace_flow.cli.output import lasted, print_lineage, print_run, tally, when
from headrace_flow.contents import Scanner
from headrace_flow.definition.changes import changed
from headrace_flow.definition.files import read_flow
from headrace_flow.definition.graph import expand
from headrace_flow.definition.model import Operation
from headrace_flow.engine import artifacts
from headrace_flow.engine.reports import RunView, summary
from headrace_flow.errors import NotFound
from headrace_flow.store.store import Store

app = typer.Typer()

Destination = Annotated[Path, typer.Argument(metavar="TO", show_default=False)]


@app.command()
def check(
    file: FlowFile,
    sets: Sets = None,
    grids: Grids = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Read a flow and show its graph, without running it."""

    def published() -> list[Operation]:
        with suppress(NotFound), Store(folder) as store:
            return store.operations.all()
        return []

    nodes = expand(changed(read_flow(file, Scanner(), published), changes_of(sets, grids, None)))
    if as_json:
        steps = {name: {"params": n.params, "after": n.upstream} for name, n in nodes.items()}
        print_json({"steps": steps})
    else:
        rows = [map(printable, (name, ", ".join(n.upstream))) for name, n in nodes.items()]
        print_table(["step", "after"], rows, text_columns=2)


@app.command("list")
def list_runs(
    project: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    flow: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9)] = 20,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """List the latest runs."""
    with Store(folder) as store:
        latest = store.runs.latest(project=project, flow=flow, limit=limit)
        runs = [summary(store, run) for run in latest]
    if as_json:
        print_json(runs)
        return
    rows = []
    for run in runs:
        notes = [run["status"], *(state for state in ("pinned", "expired") if run[state])]
        notes += [f"{run['kind']} of {run['parent']}"] * bool(run["parent"])
        names = (str(run["id"]), run["project"], printable(run["flow"]))
        rows.append((*names, ", ".join(notes), tally(run), when(run["started_ms"]), lasted(run)))
    headings = ["run", "project", "flow", "status", "steps", "started", "took"]
    print_table(headings, rows, text_columns=6)


@app.command()
def show(id: RunId, folder: StoreDir = DEFAULT_STORE, as_json: Json = False) -> None:
    """Show a run's steps, metrics and rankings."""
    with Store(folder) as store:
        (print_json if as_json else print_run)(RunView(store, id).report())


@app.command()
def logs(
    id: RunId,
    step: StepName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the step ends.")] = False,
    folder: StoreDir = DEFAULT_STORE,
) -> None:
    """Print what a step printed."""
    position = 0
    with Store(folder) as store:
        while True:
            view = RunView(store, id)
            data, position = view.log(step, position)
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
            if not (follow and view.records[view.node(step).name].status in ("waiting", "running")):
                return
            time.sleep(0.2)


@app.command()
def get(
    id: RunId,
    output: Annotated[str, typer.Argument(metavar="STEP.OUTPUT", show_default=False)],
    to: Destination,
    folder: StoreDir = DEFAULT_STORE,
) -> None:
    """Save an output. A swept step's plain name means its best."""
    step, bracket, name = output.rpartition("].")
    if not bracket:
        step, _, name = output.partition(".")
    if not name:
        raise InvalidArgument(f"{output!r} names no output; write it as STEP.OUTPUT")
    with Store(folder) as store:
        content = artifacts.find(RunView(store, id), step + bracket[:1], name)
        artifacts.save(store.blobs, content, to)


@app.command()
def code(id: RunId, step: StepName, to: Destination, folder: StoreDir = DEFAULT_STORE) -> None:
    """Save the folder of code that a step ran with."""
    with Store(folder) as store:
        artifacts.save(store.blobs, artifacts.find(RunView(store, id), step, None), to)


@app.command()
def lineage(
    source: Annotated[str, typer.Argument(metavar="FILE | RUN", show_default=False)],
    step: Annotated[str | None, typer.Argument(metavar="[STEP]", show_default=False)] = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Say which rows, code and parameters made a file, or a step of a run."""
    with Store(folder) as store:
        if step is not None:
            if not source.isdecimal():
                raise InvalidArgument(f"{source!r} is not a run's number; give FILE, or RUN STEP")
            id = int(source)
        elif origin := store.runs.origin(store.blobs.scanner().scan(Path(source)).aliases):
            id, step = origin
        else:
            raise NotFound(f"no run in this store has made {source}")
        (print_json if as_json else print_lineage)(RunView(store, id).lineage(step))
