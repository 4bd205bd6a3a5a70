"""The plots of `headrace bench broker`, as SVG that can be read on white and on black."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import StringIO

import numpy as np

from headrace.errors import importing_extra
from headrace_bench.speed.load_generator import TIMELINE_STEP_S
from headrace_bench.speed.report import number
from headrace_bench.speed.results import OURS, PEER, UNITS, Scenario, SpeedResults

with importing_extra("drawing plots", extra="demo", matplotlib="matplotlib"):
    from matplotlib import cycler, rc_context
    from matplotlib.figure import Figure

_WIDTH_INCHES, _ROW_INCHES = 12, 0.27
_LEAD_TICKS = (0.25, 0.5, 1, 2, 4, 8)
_INK = "#7d8590"
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=["#1c7ed6", "#e8590c", "#adb5bd"]),
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "figure.constrained_layout.use": True,
    "grid.color": "#8884",
    "svg.fonttype": "none",
    "text.parse_math": False,
    "ytick.left": False,
}


@contextmanager
def _styled() -> Iterator[None]:
    with rc_context(_STYLE):
        yield


@_styled()
def plot_leads(results: SpeedResults) -> str:
    """Draw Headrace's ratio to Apache Kafka for every target that compares them, met or not."""
    leads = results.leads()
    figure = Figure((_WIDTH_INCHES, 0.7 + _ROW_INCHES * len(leads)))
    title = f"{OURS}'s lead over Apache {PEER} {results.versions.get(PEER, '')}"
    figure.suptitle(f"{title}, as ratios of medians. Hot tier: {results.hot_tier}.", size="medium")
    axes = figure.subplots()
    for name, lead in leads.items():
        doublings = np.log2(np.clip(lead, _LEAD_TICKS[0], _LEAD_TICKS[-1]))
        axes.barh(name, doublings, color="C0" if lead >= 1 else "C1")
        axes.text(max(doublings, 0) + 0.05, name, f"{lead:.2f}", va="center")
    axes.set_xticks(np.log2(_LEAD_TICKS), [f"{tick}x" for tick in _LEAD_TICKS])
    axes.set_ylim(len(leads) - 0.4, -0.6)
    axes.axvline(0, color=_INK, linewidth=1)
    axes.grid(axis="x")
    return _as_svg(figure)


@_styled()
def plot_group(scenarios: Sequence[Scenario], hot_bytes: int) -> str:
    """Draw a group's medians, and the timeline of each scenario that has one."""
    timed = [each for each in scenarios if any(e.timeline for e in each.entries.values())]
    return "".join([_medians(scenarios), *(_timeline(each, hot_bytes) for each in timed)])


def _medians(scenarios: Sequence[Scenario]) -> str:
    """Draw each scenario's medians on a scale of its own, since their rates differ widely."""
    rows = [len(each.entries) for each in scenarios]
    figure = Figure((_WIDTH_INCHES, _ROW_INCHES * (sum(rows) + 1.2 * len(rows))))
    panels = figure.subplots(len(rows), height_ratios=rows, squeeze=False).flat
    for scenario, axes in zip(scenarios, panels, strict=True):
        measure = next(iter(next(iter(scenario.entries.values())).runs))
        for name, entry in scenario.entries.items():
            median, runs = entry.median(measure), entry.runs[measure]
            axes.barh(name, median)
            axes.plot(runs, [name] * len(runs), "o", ms=4, mfc="white", mec=_INK)
            label = f"{number(median)} {UNITS[measure]}"
            axes.annotate(label, (max(runs), name), (8, -3), textcoords="offset points")
        axes.set(title=scenario.name, xticks=[], xmargin=0.3)
        axes.invert_yaxis()
    return _as_svg(figure)


def _timeline(scenario: Scenario, hot_bytes: int) -> str:
    figure = Figure((_WIDTH_INCHES, 3.3))
    axes = figure.subplots()
    for name, entry in scenario.entries.items():
        if rates := entry.timeline:
            totals = np.cumsum(rates) * TIMELINE_STEP_S * 1e6
            ring = min(int(np.searchsorted(totals, hot_bytes)), len(rates) - 1)
            times_s = (np.arange(len(rates)) + 0.5) * TIMELINE_STEP_S
            axes.plot(times_s, rates, "o-", markevery=[ring], mfc="none", ms=10, label=name)
    title = "MB/s acknowledged in the last run. A ring marks one hot tier's worth."
    axes.set(title=title, xlabel="seconds", xlim=0, ylim=0)
    axes.grid(axis="y")
    figure.legend(loc="upper right", ncols=3, frameon=False)
    return _as_svg(figure)


def _as_svg(figure: Figure) -> str:
    """Return the `svg` element alone, which a page can hold as it is."""
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(file := StringIO(), format="svg", transparent=True, metadata=no_metadata)
    return "".join(file.getvalue().partition("<svg")[1:])
