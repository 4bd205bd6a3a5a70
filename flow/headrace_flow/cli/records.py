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
    Maximize,
    Minimize,
    RunId,
    Sets,
    StepName,
    StoreDir,
    changes_of,
)
from headrace_flow.cli.output import print_comparison, print_lineage, print_run, print_runs, say
from headrace_flow.contents import Scanner
from headrace_flow.definition.changes import Changes, changed
from headrace_flow.definition.files import read_flow
from headrace_flow.definition.graph import expand
from headrace_flow.definition.model import Operation
from headrace_flow.engine import artifacts, comparison
from headrace_flow.engine.catalog import Catalog
from headrace_flow.engine.reports import RunView
from headrace_flow.engine.traces import Trace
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
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this project's runs.")
    ] = None,
    flow: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this flow's runs, by the name that is listed."),
    ] = None,
    limit: Annotated[
        int, typer.Option(metavar="N", min=1, max=10**9, help="How many runs to list.")
    ] = 20,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """List the latest runs, with the parameters that differ and their first metrics."""
    with Store(folder) as store:
        catalog = Catalog(store)
        runs = comparison.listing(store, catalog, catalog.runs(project, flow, limit=limit))
    (print_json if as_json else print_runs)(runs)


@app.command()
def show(
    id: RunId,
    minimize: Minimize = None,
    maximize: Maximize = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Show a run's steps, metrics and rankings."""
    ranking = Changes(minimize=minimize, maximize=maximize)
    with Store(folder) as store:
        (print_json if as_json else print_run)(RunView(store, id).report(ranking=ranking))


@app.command()
def compare(
    ids: Annotated[
        list[int],
        typer.Argument(
            metavar="RUN RUN...",
            show_default=False,
            help=f"The numbers of 2 to {comparison.MAX_COMPARED} runs, of any flows.",
        ),
    ],
    everything: Annotated[
        bool,
        typer.Option("--all", help="Also show what is the same in all of the runs."),
    ] = False,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Show runs side by side: metrics, and the parameters, outputs, data and code that differ.

    A ranked sweep has the metrics of its best point. Each failed step or point has a row.
    A reproduction has its verdict.
    """
    with Store(folder) as store:
        compared = comparison.compare(store, Catalog(store), ids)
    print_json(compared) if as_json else print_comparison(compared, everything=everything)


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
            trace = Trace(RunView(store, id), step)
            data, position = trace.log(position)
            if data:
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            if not (follow and trace.record.status in ("waiting", "running")):
                break
            time.sleep(0.2)
        if reason := trace.why_no_log():
            say(reason)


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
