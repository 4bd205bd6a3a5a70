"""The results, for a terminal and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from headrace.cli.output import print_table
from headrace_bench.events.contest import print_events
from headrace_bench.loader.contest import LOADERS, OURS, LoaderResults

_HEADINGS = [
    "case",
    "loader",
    "samples/s",
    "MB/s",
    "first epoch",
    "first batch ms",
    "memory MB",
    "Headrace is",
]


def print_results(results: LoaderResults) -> None:
    lines = []
    for row in results.rows:
        for name, figures in row.loaders.items():
            rate, mb_per_s, first_rate, first_s, memory_mb = figures.values()
            numbers = [
                round(value) for value in (rate, mb_per_s, first_rate, 1000 * first_s, memory_mb)
            ]
            ratio = f"{row.loaders[OURS]['samples_per_s'] / rate:,.2f}x"
            lines.append(
                [row.case, name, *numbers, ""] if name == OURS else ["", name, *numbers, ratio]
            )
    print_table(_HEADINGS, lines, text_columns=2)
    if results.events:
        print()
        print_events(results.events)
    if (s := results.scaling) is None:
        print(f"\n{results.machine}. SeaweedFS shares it, and segment files are in its page cache.")
        return
    share = s.one_percent_s / s.full_scan_s
    print(
        f"\nOn {s.blocks:,} blocks, a full scan takes {1000 * s.full_scan_s:,.0f} ms, and a filter "
        f"that keeps 1% takes {1000 * s.one_percent_s:,.1f} ms, or {share:.1%} of that."
        f"\nAt ten times the data, the first batch goes from {1000 * s.first_batch_s[0]:,.0f} to "
        f"{1000 * s.first_batch_s[1]:,.0f} ms, and memory from {s.peak_memory_mb[0]:,.0f} to "
        f"{s.peak_memory_mb[1]:,.0f} MB."
        f"\n{results.machine}. The hot tier is {results.hot_tier}, and distances are simulated."
    )


def plot_results(results: LoaderResults, path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(LOADERS, "o|sv^DP*X", strict=True):
        points = [
            (row.loaders[name]["samples_per_s"], n)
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
        xlabel=f"samples per second (hot tier {results.hot_tier}, distances simulated)",
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
