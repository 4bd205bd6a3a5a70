"""`headrace demo` and `headrace bench`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json
from headrace.errors import InvalidArgument

demo_app = typer.Typer(add_completion=False)
bench_app = typer.Typer(add_completion=False, no_args_is_help=True)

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
