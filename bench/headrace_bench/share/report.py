"""The results, for a terminal and as a plot."""

from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from headrace.cli.output import print_table
from headrace_bench.share.contest import LONE_UTILISATION, TRAINERS, ShareResults, ShareRow
from headrace_bench.share.devices import GPU

_HEADINGS = [
    "model",
    "device",
    "feed",
    "trainers",
    "samples/s",
    "gain",
    "slowdown of each",
    "utilisation",
    "host MB",
    "GPU MB",
    "stalled",
    "$ per million",
]
_BAR = 0.4


def print_results(results: ShareResults) -> None:
    print_table(_HEADINGS, map(_cells, results.rows), text_columns=3)
    print(f"\n{results.machine}. The hot tier is {results.hot_tier}.")
    if results.gpu:
        print(f"The GPU is {results.gpu}.")
    else:
        print(
            "There is no GPU here, and none of these is a GPU's figure. The simulated device is "
            f"aimed at being {LONE_UTILISATION:.0%} busy under one trainer with a Kafka consumer."
        )
    print(f"Costs assume ${results.price_per_hour:.2f} an hour for the device; see --price.")
    for each in results.profiler_overhead:
        ddp = f", with {each.ranks} {each.backend} rank(s)" if each.backend else ""
        print(
            f"On the {each.device}{ddp}, the profiler changes a step of "
            f"{each.step_ms:.1f} ms by {each.share:+.1%}."
        )
    if memory := results.data_memory_mb:
        print(
            f"One trainer's data takes {memory[1]:,.0f} MB, and that of four on one topic "
            f"{memory[4]:,.0f} MB: {memory[4] / memory[1] - 1:+.0%}."
        )


def _cells(row: ShareRow) -> list[object]:
    return [
        row.model,
        row.device,
        row.feed,
        row.trainers,
        round(row.samples_per_s),
        f"{row.gain:.2f}x",
        " ".join(f"{slowdown:.2f}" for slowdown in row.slowdowns),
        "-" if row.utilisation is None else f"{row.utilisation:.0%}",
        round(row.host_memory_mb),
        "-" if row.device_memory_mb is None else round(row.device_memory_mb),
        f"{row.stall_share:.0%}",
        f"{row.cost_per_million:.5f}",
    ]


def plot_results(results: ShareResults, path: Path) -> None:
    groups = [list(rows) for _, rows in groupby(results.rows, lambda r: (r.model, r.device))]
    figure = Figure(figsize=(3.2 * len(groups), 4), layout="constrained")
    for rows, axes in zip(groups, figure.subplots(1, len(groups), sharey=True), strict=True):
        for number, (feed, of_feed) in enumerate(groupby(rows, lambda row: row.feed)):
            places = [n + (number - 0.5) * _BAR for n in range(len(TRAINERS))]
            bars = axes.bar(places, [row.gain for row in of_feed], _BAR, label=feed)
            axes.bar_label(bars, fmt="%.1f")
        device = results.gpu if rows[0].device == GPU else f"{rows[0].device}, no GPU"
        axes.set(title=f"{rows[0].model}: {device}", xlabel="trainers")
        axes.margins(y=0.1)
        axes.set_xticks(range(len(TRAINERS)), map(str, TRAINERS))
    figure.supylabel("samples/s, over one Kafka-fed trainer's", size="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)
