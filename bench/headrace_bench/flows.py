"""`headrace bench flow`: the wall time of `headrace flow run`, with an empty and a full cache."""

import json
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from headrace.cli.output import print_table
from headrace.errors import Error
from headrace_bench.datasets import flights_path
from headrace_bench.harness.dask import DaskCluster
from headrace_bench.harness.headrace import Headrace
from headrace_bench.machine import Machine, describe_machine

_EXAMPLE_AIM_S, _GRAPH_AIM_S = 2, 5
_WINDOW = 20
"""A generated step depends on the previous one, and on up to two of this many before it."""


@dataclass(frozen=True)
class FlowCase:
    """The times of one flow's first run and of its cached runs, and the target for the latter."""

    name: str
    steps: int
    first_s: float
    cached_s: list[float]
    aim_s: float


@dataclass(frozen=True)
class FlowResults:
    machine: Machine
    cases: list[FlowCase]


def measure(example: Path, folder: Path, *, quick: bool, say: Callable[[str], None]) -> FlowResults:
    repeats, cases = 1 if quick else 5, list[FlowCase]()

    def add(name: str, aim_s: float, *arguments: object) -> None:
        say(name)
        command = ("flow", "run", "--json", "--store", folder / f"store-{len(cases)}", *arguments)
        first_s, steps = _timed(command, "ran")
        cached_s = [_timed(command, "cached")[0] for _ in range(repeats)]
        cases.append(FlowCase(name, steps, first_s, cached_s, aim_s))

    with Headrace(folder / "broker", hot_size="256MiB") as broker:
        there = ("--broker", broker.address)
        _headrace("load", "flights", flights_path(), *there)
        add("the example, locally", _EXAMPLE_AIM_S, example, *there)
        with DaskCluster(folder / "dask", 2) as cluster:
            processor = f"--processor=dask:{cluster.address}"
            add("the example, on two Dask workers", _EXAMPLE_AIM_S, example, *there, processor)
    (graph := folder / "graph.toml").write_text("\n".join(_graph(folder, 50 if quick else 1000)))
    add("a graph of small steps, locally", _GRAPH_AIM_S, graph)
    return FlowResults(describe_machine(), cases)


def _graph(folder: Path, steps: int) -> Iterator[str]:
    """Yield the TOML of a generated flow, and write each step's own script into `folder`."""
    choose = random.Random(0).choices
    for n in range(steps):
        (folder / f"{n}.sh").write_text(f"cat /dev/null in/* 2>&- | cksum > $1; echo $2 {n} >> $1")
        sources = {n - 1, *choose(range(max(n - _WINDOW, 0), n), k=2)} if n else set()
        inputs = ", ".join(f'i{each} = "s{each}.x"' for each in sorted(sources))
        yield f'[step.s{n}]\nrun = ["sh", "{n}.sh", "{{out.x}}", "{{param.n}}"]\ncode = ["{n}.sh"]'
        yield f'in = {{ {inputs} }}\nout = ["x"]\nparam = {{ n = {n} }}'


def _timed(command: tuple[object, ...], status: str) -> tuple[float, int]:
    """Return a run's seconds and its number of steps. Raises unless every step has `status`."""
    began = perf_counter()
    text = _headrace(*command)
    elapsed_s, steps = perf_counter() - began, json.loads(text)["steps"]
    if {step["status"] for step in steps.values()} != {status}:
        raise Error(f"not every step {status}, so the time says nothing")
    return elapsed_s, len(steps)


def _headrace(*arguments: object) -> str:
    command = [sys.executable, "-m", "headrace", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Error(f"headrace {arguments[0]} has failed: {result.stderr.strip()[-300:]}")
    return result.stdout


def print_results(results: FlowResults) -> None:
    rows = []
    for case in results.cases:
        median_s = statistics.median(case.cached_s)
        cached = f"{median_s:.2f} ({min(case.cached_s):.2f}-{max(case.cached_s):.2f})"
        ratio = f"{case.first_s / median_s:.1f}"
        rows.append((case.name, case.steps, f"{case.first_s:.2f}", cached, ratio, case.aim_s))
    print_table(["flow", "steps", "first run, s", "cached, s", "times as fast", "aim, s"], rows)
    print(f"\n{results.machine}.")
