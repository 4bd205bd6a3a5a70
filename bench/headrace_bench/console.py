"""`headrace bench console`: what an open browser tab of the web console costs the broker.

Two brokers with the same topics are loaded alternately, while Chromium shows the console of one of
them throughout. The browser's own CPU use, on the same cores, therefore slows both alike.
"""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from headrace.cli.output import print_table
from headrace.errors import Error
from headrace.units import MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.process import ServerProcess
from headrace_bench.machine import Machine, describe_machine
from headrace_bench.speed import trials
from headrace_bench.speed.contenders import Contender
from headrace_bench.speed.topics import scratch_topic
from headrace_bench.speed.workload import ProduceWorkload

_PARTITIONS = 5000
_BROWSER_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--no-first-run", "--disable-component-update", "--remote-debugging-port=0"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@dataclass(frozen=True)
class Page:
    """The measurements for one page of the console."""

    name: str
    cpu_share: float
    """The watched broker's extra CPU use over the other's while both are idle, in cores."""
    ratios: list[float]
    """The watched broker's MB/s divided by the other's, for each pair of runs."""


@dataclass(frozen=True)
class ConsoleResults:
    machine: Machine
    pages: list[Page]


class _Browser(ServerProcess):
    name = "Chromium"


def measure(folder: Path, *, quick: bool, say: Callable[[str], None]) -> ConsoleResults:
    if (chromium := shutil.which("chromium")) is None:
        raise Error("Chromium is not installed: there is no `chromium` on PATH")
    repeats, idle_s, load = (2, 1, 16) if quick else (20, 15, 128)
    with ExitStack() as stack:
        brokers = [stack.enter_context(Headrace(folder / n, hot_size=4 * load * MIB)) for n in "ab"]
        wide = [stack.enter_context(scratch_topic(each.address, _PARTITIONS)) for each in brokers]
        places = {"overview": "", "topics": "topics", "a topic": "topics?name={}"}
        pages = []
        for number, (name, place) in enumerate(places.items()):
            say(f"With {name} open")
            watched, other = brokers[number % 2], brokers[1 - number % 2]
            url = f"http://127.0.0.1:{watched.http_port}/#{place.format(wide[number % 2].name)}"
            flags = [*_BROWSER_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)]
            command = [chromium, *flags, f"--user-data-dir={folder / str(number)}", url]
            with _Browser(command, folder / "chromium.log") as browser:
                browser.wait_for(partial(_is_watched, watched), "open the console")
                share = _cpu_share(watched, other, idle_s)
                pair = [
                    Contender(str(n), b.address, process=b) for n, b in enumerate((watched, other))
                ]
                turns = trials.Turns(pair, 1, repeats, lambda _: None)
                entries = trials.burst(turns, ProduceWorkload(total_bytes=load * MIB))
                if not _is_watched(watched):
                    raise Error("the console was closed before the end")
            runs = zip(*(each.runs["mb_per_s"] for each in entries.values()), strict=True)
            pages.append(Page(name, share, [ours / theirs for ours, theirs in runs]))
    return ConsoleResults(describe_machine(), pages)


def _is_watched(broker: Headrace) -> bool:
    """Say whether the console is open, judging by the connections that a browser keeps alive."""
    return bool(broker.report()["connections"] > 4)


def _cpu_share(watched: Headrace, other: Headrace, seconds: float) -> float:
    before_s = watched.cpu_s() - other.cpu_s()
    time.sleep(seconds)
    return (watched.cpu_s() - other.cpu_s() - before_s) / seconds


def print_results(results: ConsoleResults) -> None:
    rows = []
    for page in results.pages:
        low, median, high = statistics.quantiles(page.ratios, method="inclusive")
        rows.append((page.name, f"{page.cpu_share:.1%}", f"{median:.3f} ({low:.2f}-{high:.2f})"))
    print_table(["page", "of the broker's core", "throughput, as a ratio (quartiles)"], rows)
    print(
        f"\n{results.machine}. Each broker has {_PARTITIONS:,} partitions. The aim is 3% at most."
    )
