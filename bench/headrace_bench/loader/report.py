"""The results, for a terminal and as a plot."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from headrace.cli.output import print_table
from headrace_bench.events.contest import print_events
from headrace_bench.loader.comparison import Comparison
from headrace_bench.loader.contest import LOADERS, OURS, LoaderResults, LoaderRow

_HEADINGS = [
    "case",
    "loader",
    "first epoch /s",
    "Headrace is",
    "later epochs /s",
    "Headrace is",
    "MB/s",
    "first batch ms",
    "memory MB",
]
_FIRST, _LATER = "first_epoch_samples_per_s", "samples_per_s"


def print_results(results: LoaderResults) -> None:
    if results.rows:
        print_table(_HEADINGS, list(_lines(results.rows)), text_columns=2)
        print()
    if results.comparisons:
        headings = ["case", "unit", "beside", "Headrace", "that", "ratio"]
        print_table(headings, list(map(_compared, results.comparisons)), text_columns=3)
        print()
    if results.events:
        print_events(results.events)
    print(f"{results.machine}. The hot tier is {results.hot_tier}, and distances are simulated.")


def _lines(rows: list[LoaderRow]) -> Iterator[list[object]]:
    for row in rows:
        for name, figures in row.loaders.items():
            line: list[object] = [row.case if name == OURS else "", name]
            for rate in (_FIRST, _LATER):
                ratio = row.loaders[OURS][rate] / figures[rate]
                line += [round(figures[rate]), "" if name == OURS else f"{ratio:,.2f}x"]
            rest = (figures["mb_per_s"], 1000 * figures["first_batch_s"], figures["peak_memory_mb"])
            yield [*line, *map(round, rest)]


def _compared(each: Comparison) -> list[object]:
    theirs = [_rounded(each.theirs), f"{each.ours / each.theirs:.2f}x"] if each.theirs else ["", ""]
    return [each.case, each.unit, each.reference, _rounded(each.ours), *theirs]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot_results(results: LoaderResults, path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(LOADERS, "o|sv^DP*Xh", strict=False):
        points = [
            (row.loaders[name][_FIRST], n)
            for n, row in enumerate(results.rows)
            if name in row.loaders
        ]
        if not points:
            continue
        size, layer = (90, 3) if marker in "o|" else (28, 2)
        axes.scatter(*zip(*points, strict=True), label=name, marker=marker, s=size, zorder=layer)
    axes.set_yticks(range(len(results.rows)), [row.case for row in results.rows])
    axes.set(
        xscale="log",
        xlabel=f"samples/s in a first epoch (hot tier {results.hot_tier}, distances simulated)",
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
