"""The commands that start and stop runs."""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json
from headrace.errors import Error, InvalidArgument
from headrace.units import parse_duration_ms
from headrace_flow.cli.options import (
    DEFAULT_STORE,
    Broker,
    Engine,
    FlowFile,
    Grids,
    Maximize,
    Minimize,
    RunId,
    Sets,
    StoreDir,
    changes_of,
)
from headrace_flow.cli.output import print_run, say, say_failures, say_step
from headrace_flow.definition.changes import Changes
from headrace_flow.definition.model import TOPIC
from headrace_flow.engine import launch
from headrace_flow.engine.reports import Report, RunView
from headrace_flow.engine.triggers import Trigger
from headrace_flow.processors.interface import DEFAULT_PROCESSOR
from headrace_flow.store.index import now_ms
from headrace_flow.store.store import Store

app = typer.Typer()

_WATCH_EVERY_S = 0.5
_AFTER_ERROR_S = 5.0


@app.command()
def run(
    file: FlowFile,
    sets: Sets = None,
    grids: Grids = None,
    minimize: Minimize = None,
    maximize: Maximize = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Give steps no last output, and all of their rows.")
    ] = False,
    broker: Broker = None,
    processor: Engine = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Run a flow on its topics and files as they are now. What is cached does not run."""
    changes = changes_of(sets, grids, broker, minimize=minimize, maximize=maximize, cold=cold)
    with Store(folder, create=True) as store:
        begun = launch.start(store, file, changes, processor=processor or DEFAULT_PROCESSOR)
        _finish(_drive(begun), as_json)


app.command("sweep", help="Run a flow over a --grid, and rank the results. It is `run`.")(run)


@app.command()
def clone(
    id: RunId,
    sets: Sets = None,
    grids: Grids = None,
    minimize: Minimize = None,
    maximize: Maximize = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Take its topics and files as they are now.")
    ] = False,
    broker: Broker = None,
    processor: Engine = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Run a run's code again, with other parameters or on fresh data."""
    changes = changes_of(sets, grids, broker, minimize=minimize, maximize=maximize)
    with Store(folder) as store:
        _finish(_drive(launch.clone(store, id, changes, fresh=fresh, processor=processor)), as_json)


@app.command()
def reproduce(
    id: RunId,
    broker: Broker = None,
    processor: Engine = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Run every step again on the same code and rows, and compare the outputs.

    If an output differs the exit code is 1, though the run is recorded as succeeded.
    """
    with Store(folder) as store:
        _finish(_drive(launch.reproduce(store, id, broker=broker, processor=processor)), as_json)


@app.command()
def resume(
    id: RunId, processor: Engine = None, folder: StoreDir = DEFAULT_STORE, as_json: Json = False
) -> None:
    """Finish a run that crashed, failed or was cancelled."""
    with Store(folder) as store:
        _finish(_drive(launch.resume(store, id, processor=processor)), as_json)


@app.command()
def cancel(id: RunId, folder: StoreDir = DEFAULT_STORE) -> None:
    """Stop a run, and wait until it has."""
    with Store(folder) as store:
        store.runs.cancel(id)
        while store.runs.is_cancelling(id) and store.runs.get(id).status == "running":
            time.sleep(0.05)
        print(f"Run {id} has ended: {store.runs.get(id).status}.")


@app.command()
def watch(
    file: FlowFile,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="From one run's start to the next's.")
    ] = None,
    after_rows: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="New in its topics since the last run.")
    ] = None,
    runs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after these.")] = None,
    sets: Sets = None,
    grids: Grids = None,
    broker: Broker = None,
    processor: Engine = None,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line for each run.")] = False,
) -> None:
    """Run a flow again and again: on a timer, after new rows, or at whichever comes first."""
    trigger = Trigger(parse_duration_ms(every) if every else None, after_rows)
    if not (trigger.every_ms or after_rows):
        raise InvalidArgument("say when to run, as in --every 1h or --after-rows 10000")
    changes, wanted = changes_of(sets, grids, broker), processor or DEFAULT_PROCESSOR
    for report in itertools.islice(_repeat(folder, file, changes, wanted, trigger), runs):
        print(json.dumps(report)) if as_json else print_run(report)
        sys.stdout.flush()
    sys.exit(not _is_good(report))


def _repeat(
    folder: Path, file: Path, changes: Changes, processor: str, trigger: Trigger
) -> Iterator[Report]:
    """Run a flow whenever it is due, and yield each run's report.

    Once the flow's file has been read, errors are printed and retried. The exception is an
    `InvalidArgument` before the first run, which is the user's mistake and is raised.
    """
    with Store(folder, create=True) as store:
        flow = launch.read(store, file, changes)
    if trigger.after_rows and not flow.sources(TOPIC):
        raise InvalidArgument(f"--after-rows needs a topic, and no step of {file} reads one")
    has_run, last_cause = False, None
    while True:
        try:
            with Store(folder) as store:
                while not (reason := trigger.reason(store, flow, now_ms=now_ms())):
                    time.sleep(_WATCH_EVERY_S)
                begun = launch.start(store, file, changes, processor=processor)
                say(f"{flow.name} is due: {reason}")
                flow, has_run, last_cause = store.runs.flow(begun.id), True, None
                report = _drive(begun)
            yield report
        except Error as error:
            if isinstance(error, InvalidArgument) and not has_run:
                raise
            if str(error) != last_cause:
                say(f"headrace: {(last_cause := str(error))}; trying again")
            time.sleep(_AFTER_ERROR_S)


def _drive(begun: launch.Launch) -> Report:
    say(f"Run {begun.id} has started.")
    try:
        begun.drive(say_step)
    except (KeyboardInterrupt, SystemExit):
        say(f"Run {begun.id} was cancelled; `headrace flow resume {begun.id}` finishes it.")
        raise
    say_failures(view := RunView(begun.store, begun.id))
    return view.report()


def _finish(report: Report, as_json: bool) -> None:
    (print_json if as_json else print_run)(report)
    sys.exit(not _is_good(report))


def _is_good(report: Report) -> bool:
    differs = any(step.get("differs") for step in report["steps"].values())
    return report["status"] == "succeeded" and not differs
