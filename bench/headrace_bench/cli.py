"""`headrace demo` and `headrace bench`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json
from headrace.errors import InvalidArgument, missing_extra

demo_app = typer.Typer(add_completion=False)
bench_app = typer.Typer(add_completion=False, no_args_is_help=True)

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
"""The switches that peers have against calling home."""

Quick = Annotated[bool, typer.Option("--quick", help="Fewer and smaller runs.")]
Folder = Annotated[
    Path,
    typer.Option(
        "--dir", metavar="DIR", help="A folder on the disk to measure. Nothing is left in it."
    ),
]


@demo_app.command()
def demo() -> None:
    """Start a broker, publish real flight data, train a model from it, and clean up."""
    from headrace_bench.demo import run_demo

    run_demo()


@bench_app.callback()
def bench() -> None:
    """Measure Headrace beside its peers, on this machine. Run nothing else meanwhile."""


@bench_app.command()
def broker(quick: Quick = False, as_json: Json = False, folder: Folder = Path()) -> None:
    """Send the same produce bursts to Headrace and to Apache Kafka. Needs Java 17 and Maven."""
    from headrace_bench.produce.contest import FULL, QUICK, compare
    from headrace_bench.produce.report import print_results

    with _scratch(folder) as scratch:
        results = compare(QUICK if quick else FULL, scratch, _say)
    if as_json:
        print_json(asdict(results))
    else:
        print_results(results)


@bench_app.command()
def loader(
    quick: Quick = False,
    as_json: Json = False,
    folder: Folder = Path(),
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, help="Also measure your own images, by class."),
    ] = None,
    plot: Annotated[Path, typer.Option(metavar="FILE", help="Where the plot goes.")] = Path(
        "headrace-loader.png"
    ),
) -> None:
    """Feed the same data to a trainer through Stream and through other loaders."""
    if not plot.parent.is_dir() or plot.suffix not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"cannot write {plot}; give --plot a .png, .svg or .pdf in a folder")
    os.environ.update(_OFFLINE)
    try:
        from headrace_bench.loader.contest import FULL, QUICK, compare
        from headrace_bench.loader.report import plot_results, print_results
    except ModuleNotFoundError as error:
        raise missing_extra("this benchmark", package=str(error.name), extra="bench") from error

    with _scratch(folder) as scratch, redirect_stdout(sys.stderr):
        results = compare(QUICK if quick else FULL, scratch, images, _say)
    if as_json:
        print_json(asdict(results))
    else:
        print_results(results)
    plot_results(results, plot)
    _say(f"The plot is in {plot}.")


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    try:
        scratch = TemporaryDirectory(prefix="headrace-bench-", dir=parent)
    except OSError as error:
        raise InvalidArgument(
            f"cannot write in {parent}: {error.strerror}; choose another --dir"
        ) from error
    with scratch as path:
        yield Path(path).resolve()


def _say(progress: str) -> None:
    print(progress, file=sys.stderr)
