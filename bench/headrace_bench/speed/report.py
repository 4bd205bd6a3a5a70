"""Formatting the results as table rows, which the HTML report shares, and printing them."""

from collections.abc import Iterator, Sequence

from headrace.cli.output import print_table, printable
from headrace.units import format_size
from headrace_bench.speed.results import UNITS, Entry, Scenario, SpeedResults

VERDICT_HEADINGS = ["scenario", "figure", "target", "ratio", "of the limit", "holds"]
TEXT_COLUMNS = 4


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_of(scenarios: Sequence[Scenario]) -> tuple[list[str], list[list[str]]]:
    """Return a group's headings and rows. Cells are medians; the first figure adds its range."""
    entries = [entry for scenario in scenarios for entry in scenario.entries.values()]
    figures = list(dict.fromkeys(figure for entry in entries for figure in entry.runs))
    rows = [
        [scenario.name, name, entry.durability, entry.max_unsynced, *_cells(entry, figures)]
        for scenario in scenarios
        for name, entry in scenario.entries.items()
    ]
    return ["scenario", "of", "durability", "max_unsynced", *map(UNITS.__getitem__, figures)], rows


def _cells(entry: Entry, figures: Sequence[str]) -> Iterator[str]:
    for figure in figures:
        runs = entry.runs.get(figure, [])
        shows_range = figure == figures[0] and len(runs) > 1
        spread = f" ({number(min(runs))}-{number(max(runs))})" if shows_range else ""
        yield number(entry.median(figure)) + spread if runs else ""


def verdict_rows(results: SpeedResults) -> list[list[str]]:
    return [
        [
            each.scenario,
            UNITS[each.figure],
            each.target,
            f"{each.ratio:.3g}",
            "" if each.share_of_limit is None else f"{each.share_of_limit:.0%}",
            "yes" if each.holds else "NO",
        ]
        for each in results.verdicts
    ]


def setting(results: SpeedResults) -> list[str]:
    """Return the lines that describe the machine, its limits and the brokers' versions."""
    limits = ", ".join(f"{name} {number(rate)}" for name, rate in results.limits.items())
    lines = [
        f"{results.machine}, which the load generator runs on.",
        f"Its limits in MB/s: {limits}.",
    ]
    if results.versions:
        versions = " and ".join(f"{name} {version}" for name, version in results.versions.items())
        hot_tier = f"{format_size(results.hot_bytes)}, {results.hot_tier}"
        lines.append(f"{versions}, on that machine too. The hot tier is {hot_tier}.")
    return lines


def title(group: str, scenarios: Sequence[Scenario]) -> str:
    return f"{group} ({scenarios[0].source})"


def print_results(results: SpeedResults) -> None:
    for group, scenarios in results.groups():
        print(f"\n{title(group, scenarios)}")
        for scenario in scenarios:
            print(f"  {scenario.name}: {scenario.method}")
        headings, rows = table_of(scenarios)
        print_table(headings, (map(printable, row) for row in rows), text_columns=TEXT_COLUMNS)
    if results.verdicts:
        print("\nTargets, as ratios of medians")
        print_table(VERDICT_HEADINGS, verdict_rows(results), text_columns=3)
    print("", *setting(results), sep="\n")
