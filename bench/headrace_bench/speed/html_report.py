"""The results as one page that stands alone. It has no script."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import accumulate, count

from headrace_bench.speed import leads, report, svg
from headrace_bench.speed.drives import TIMELINE_STEP_S
from headrace_bench.speed.results import UNITS, Results, Scenario

_LEFT, _RIGHT, _BAR, _PLOT = 310, 90, 22, 220
_STYLE = """
:root { color-scheme: light dark; --c0: #1c7ed6; --c1: #e8590c; --c2: #868e96; --faint: #8883; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: auto; padding: 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2.5rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .25rem .5rem; border-bottom: 1px solid var(--faint); }
td { white-space: nowrap; } .text { text-align: left; } li, td, th { font-size: .9rem; }
svg { width: 100%; font-size: 12px; margin: .8rem 0; } text { fill: currentColor; }
circle { fill: currentColor; } polyline { fill: none; stroke-width: 2; }
"""


def render(results: Results) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in report.setting(results)]
    if leads.leads(results):
        parts.append(leads.plot(results))
    if results.verdicts:
        parts.append("<h2>Targets, as ratios of medians</h2>")
        parts.append(_table(report.VERDICT_HEADINGS, report.verdict_rows(results), 3))
    for group, scenarios in results.groups():
        methods = "".join(
            f"<li><b>{escape(s.name)}:</b> {escape(s.method)}</li>" for s in scenarios
        )
        parts += [f"<h2>{escape(report.title(group, scenarios))}</h2><ul>{methods}</ul>"]
        parts += [_bars(scenarios), *(_timeline(each, results.hot_bytes) for each in scenarios)]
        parts += [_table(*report.table_of(scenarios), report.TEXT_COLUMNS)]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Headrace benchmark</title>
<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>
<body><h1>Broker benchmark</h1><p>Bars and figures are medians, and each dot is one run.</p>
{"".join(parts)}</body></html>
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = ["text"] * text_columns + ["figure"] * len(cells)
        pairs = zip(kinds, map(escape, cells), strict=False)
        return f"<tr>{''.join(f'<{tag} class={kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', each) for each in rows)}</table>"


def _bars(scenarios: Sequence[Scenario]) -> str:
    """Each scenario has a scale of its own, since their rates lie far apart."""
    parts, y = [], 0.0
    for scenario in scenarios:
        figure = next(iter(next(iter(scenario.entries.values())).runs))
        most = max(max(entry.runs[figure]) for entry in scenario.entries.values()) or 1
        scale = (svg.WIDTH - _LEFT - _RIGHT - 40) / most
        parts.append(svg.text(0, y + 15, scenario.name))
        for colour, (name, entry) in enumerate(scenario.entries.items()):
            median, runs = entry.median(figure), entry.runs[figure]
            box = f'x="{_LEFT}" y="{y + 2}" width="{median * scale:.1f}" height="{_BAR - 4}"'
            parts.append(f'<rect {box} fill="var(--c{colour})"/>')
            parts += [
                f'<circle cx="{_LEFT + run * scale:.1f}" cy="{y + 11}" r="2"/>' for run in runs
            ]
            label = f"{report.number(median)} {UNITS[figure]}"
            parts += [
                svg.text(_LEFT - 8, y + 15, name, "end"),
                svg.text(svg.WIDTH, y + 15, label, "end"),
            ]
            y += _BAR
        y += _BAR / 2
    return svg.drawing(scenarios[0].group, y, parts)


def _timeline(scenario: Scenario, hot_bytes: int) -> str:
    lines = {name: entry.timeline for name, entry in scenario.entries.items() if entry.timeline}
    if not lines:
        return ""
    steps, most = max(map(len, lines.values())), max(map(max, lines.values()))
    left, top = 60, 40

    def at(step: float, rate: float) -> tuple[float, float]:
        return left + step / steps * (svg.WIDTH - 2 * left), top + _PLOT * (1 - rate / most)

    def parts() -> Iterator[str]:
        yield svg.text(
            0, 14, "MB/s acknowledged in the last run. A ring marks one hot tier's worth."
        )
        for share in (0, 0.25, 0.5, 0.75, 1):
            x, y = at(share * steps, share * most)
            yield f'<path d="M{left} {y:.1f}H{svg.WIDTH - left}" stroke="var(--faint)"/>'
            yield svg.text(left - 8, y + 4, report.number(share * most), "end")
            yield svg.text(
                x, top + _PLOT + 18, f"{share * steps * TIMELINE_STEP_S:.1f} s", "middle"
            )
        for colour, (name, rates) in enumerate(lines.items()):
            points, pen = list(map(at, count(0.5), rates)), f'stroke="var(--c{colour})"'
            yield f'<polyline {pen} points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'
            yield f'<path {pen} stroke-width="3" d="M{700 + 130 * colour} 10h20"/>'
            yield svg.text(726 + 130 * colour, 14, name)
            totals = accumulate(rate * TIMELINE_STEP_S * 1e6 for rate in rates)
            x, y = points[min(sum(total < hot_bytes for total in totals), len(points) - 1)]
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="6" {pen} style="fill: none"/>'

    return svg.drawing("Throughput over time", top + _PLOT + 26, parts())
