"""Every target that is set against Apache Kafka, met or not, in one plot that stands alone."""

from collections.abc import Iterator
from math import log2

from headrace_bench.speed import svg
from headrace_bench.speed.results import OURS, PEER, UNITS, Results

_EVEN, _DOUBLING, _TOP, _ROW = 638, 104, 60, 22
_TICKS = (0.25, 0.5, 1, 2, 4, 8)
_AHEAD, _BEHIND, _INK = "#1c7ed6", "#e8590c", "#7d8590"
"""They can be read on white and on black."""


def leads(results: Results) -> dict[str, float]:
    """How many times better Headrace is: faster at a rate, and smaller at anything else."""
    return {
        f"{verdict.scenario} ({UNITS[verdict.figure]})": verdict.lead
        for verdict in results.verdicts
        if verdict.against == PEER
    }


def plot(results: Results) -> str:
    rows = leads(results)
    title = f"{OURS}'s lead over Apache {PEER} {results.versions.get(PEER, '')}"
    bottom = _TOP + _ROW * len(rows)

    def at(lead: float) -> float:
        return _EVEN + _DOUBLING * log2(min(max(lead, _TICKS[0]), _TICKS[-1]))

    def parts() -> Iterator[str]:
        yield f'<g fill="{_INK}" font-family="system-ui, sans-serif" font-size="14">'
        yield svg.text(0, 16, f"{title}, as ratios of medians. Hot tier: {results.hot_tier}.")
        for tick in _TICKS:
            pen = f'stroke="{_INK}" opacity="{1 if tick == 1 else 0.25}"'
            yield f'<path d="M{at(tick):.0f} {_TOP}V{bottom}" {pen}/>'
            yield svg.text(at(tick), _TOP - 8, f"{tick}x", "middle")
        for number, (name, lead) in enumerate(rows.items()):
            y, x = _TOP + _ROW * (number + 0.5), at(lead)
            pen = f'stroke="{_AHEAD if lead >= 1 else _BEHIND}" stroke-width="{_ROW - 6}"'
            yield f'<path d="M{_EVEN} {y}H{x:.1f}" {pen}/>'
            yield svg.text(at(0) - 12, y + 5, name, "end")
            yield svg.text(max(x, _EVEN) + 6, y + 5, f"{lead:.2f}")
        yield "</g>"

    return svg.drawing(title, bottom + 4, parts())
