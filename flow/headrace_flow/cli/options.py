"""The options that flow commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import parse_pairs
from headrace_flow.definition.changes import Changes

DEFAULT_STORE = Path("headrace-flows")

StoreDir = Annotated[
    Path,
    typer.Option(
        "--store", metavar="DIR", envvar="HEADRACE_FLOW_STORE", help="The cache and the records."
    ),
]
FlowFile = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
RunId = Annotated[int, typer.Argument(metavar="RUN", show_default=False)]
StepName = Annotated[str, typer.Argument(metavar="STEP", show_default=False)]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="STEP.PARAM=VALUE", help="Change a parameter. Repeatable."),
]
Grids = Annotated[
    list[str] | None,
    typer.Option("--grid", metavar="STEP.PARAM=A,B,...", help="Sweep a parameter. Repeatable."),
]
Minimize = Annotated[
    str | None, typer.Option(metavar="STEP.METRIC", help="Rank a step's sweep, the least first.")
]
Maximize = Annotated[
    str | None, typer.Option(metavar="STEP.METRIC", help="Rank a step's sweep, the most first.")
]
Broker = Annotated[
    str | None,
    typer.Option(
        "--broker", metavar="HOST:PORT", envvar="HEADRACE_BROKER", help="Instead of the flow's."
    ),
]
Engine = Annotated[
    str | None,
    typer.Option(
        "--processor",
        metavar="NAME[:ARGUMENT]",
        envvar="HEADRACE_FLOW_PROCESSOR",
        help="local, local:jobs=2,cpus=4,memory=8GiB, or dask:tcp://HOST:8786.",
    ),
]


def changes_of(
    sets: Iterable[str] | None,
    grids: Iterable[str] | None,
    broker: str | None,
    *,
    minimize: str | None = None,
    maximize: str | None = None,
    cold: bool = False,
) -> Changes:
    return Changes(
        params=parse_pairs(sets, flag="--set"),
        grid=parse_pairs(grids, flag="--grid"),
        minimize=minimize,
        maximize=maximize,
        broker=broker,
        cold=cold,
    )
