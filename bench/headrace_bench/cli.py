"""`headrace demo` and `headrace bench`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json
from headrace.errors import InvalidArgument, missing_extra
from headrace_bench.leftovers import removing_openmp_files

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
Plot = Annotated[Path, typer.Option("--plot", metavar="FILE", help="Where the plot goes.")]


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
    _show(results, as_json, print_results)


@bench_app.command()
def loader(
    quick: Quick = False,
    as_json: Json = False,
    folder: Folder = Path(),
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, help="Also measure your own images, by class."),
    ] = None,
    plot: Plot = Path("headrace-loader.png"),
) -> None:
    """Feed the same data to a trainer through Stream and through other loaders."""
    _check_plot(plot)
    os.environ.update(_OFFLINE)
    with _needing_extra():
        from headrace_bench.loader.contest import FULL, QUICK, compare
        from headrace_bench.loader.report import plot_results, print_results

    with _scratch(folder) as scratch, redirect_stdout(sys.stderr):
        results = compare(QUICK if quick else FULL, scratch, images, _say)
    _show(results, as_json, print_results)
    plot_results(results, plot)
    _say(f"The plot is in {plot}.")


@bench_app.command()
def share(
    quick: Quick = False,
    as_json: Json = False,
    folder: Folder = Path(),
    price: Annotated[
        float, typer.Option(min=0, metavar="DOLLARS", help="What the device costs per hour.")
    ] = 3.0,
    plot: Plot = Path("headrace-share.png"),
) -> None:
    """Train 1, 2 and 4 models on one device: a GPU, or else the CPU and a simulated one."""
    _check_plot(plot)
    with _needing_extra():
        from headrace_bench.share.contest import FULL, QUICK, compare
        from headrace_bench.share.report import plot_results, print_results

    with _scratch(folder) as scratch:
        results = compare(QUICK if quick else FULL, scratch, price, _say)
    _show(results, as_json, print_results)
    plot_results(results, plot)
    _say(f"The plot is in {plot}.")


def _check_plot(plot: Path) -> None:
    if not plot.parent.is_dir() or plot.suffix not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"cannot write {plot}; give --plot a .png, .svg or .pdf in a folder")


def _show(results: Any, as_json: bool, print_results: Callable[[Any], None]) -> None:
    if as_json:
        print_json(asdict(results))
    else:
        print_results(results)


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra("this benchmark", package=str(error.name), extra="bench") from error


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    try:
        scratch = TemporaryDirectory(prefix="headrace-bench-", dir=parent)
    except OSError as error:
        raise InvalidArgument(
            f"cannot write in {parent}: {error.strerror}; choose another --dir"
        ) from error
    with removing_openmp_files(), scratch as path:
        yield Path(path).resolve()


def _say(progress: str) -> None:
    print(progress, file=sys.stderr)
