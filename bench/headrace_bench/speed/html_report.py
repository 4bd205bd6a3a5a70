"""The results as one self-contained HTML page, with no scripts."""

from collections.abc import Iterable, Sequence
from html import escape

from headrace.errors import MissingExtra
from headrace_bench.speed import report
from headrace_bench.speed.results import SpeedResults

_STYLE = """
:root { color-scheme: light dark; --faint: #8883; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: auto; padding: 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2.5rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .25rem .5rem; border-bottom: 1px solid var(--faint); }
td { white-space: nowrap; } .text { text-align: left; } li, td, th { font-size: .9rem; }
svg { width: 100%; height: auto; margin: .8rem 0; } text { fill: currentColor !important; }
"""


def render(results: SpeedResults) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in report.setting(results)]
    leads, plots = _plots(results)
    parts.append(leads)
    if results.verdicts:
        parts.append("<h2>Targets, as ratios of medians</h2>")
        parts.append(_table(report.VERDICT_HEADINGS, report.verdict_rows(results), 3))
    for group, scenarios in results.groups():
        methods = "".join(
            f"<li><b>{escape(s.name)}:</b> {escape(s.method)}</li>" for s in scenarios
        )
        parts += [f"<h2>{escape(report.title(group, scenarios))}</h2><ul>{methods}</ul>"]
        parts += [plots.get(group, ""), _table(*report.table_of(scenarios), report.TEXT_COLUMNS)]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Headrace benchmark</title>
<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>
<body><h1>Broker benchmark</h1><p>Bars and figures are medians, and each dot is one run.</p>
{"".join(parts)}</body></html>
"""


def _plots(results: SpeedResults) -> tuple[str, dict[str, str]]:
    """Return the summary plot and each group's plots, or only a notice if matplotlib is missing."""
    try:
        from headrace_bench.speed.plots import plot_group, plot_leads
    except MissingExtra as error:
        return f"<p>This page has no plots: {escape(str(error))}.</p>", {}
    plots = {group: plot_group(each, results.hot_bytes) for group, each in results.groups()}
    return plot_leads(results) if results.leads() else "", plots


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = ["text"] * text_columns + ["figure"] * len(cells)
        pairs = zip(kinds, map(escape, cells), strict=False)
        return f"<tr>{''.join(f'<{tag} class={kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', each) for each in rows)}</table>"
