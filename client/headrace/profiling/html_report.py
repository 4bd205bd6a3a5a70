"""A self-contained HTML report, with no scripts: the diagnosis, the table and the timeline."""

from collections.abc import Iterator, Sequence
from html import escape
from statistics import median_low

import numpy as np

from headrace.profiling.diagnosis import Diagnosis, Fit
from headrace.profiling.records import FETCH, PipelineStage, RankProfile, Transfer
from headrace.profiling.table import HEADINGS, TransferRow
from headrace.units import format_size

_WIDTH, _LEFT, _LANE = 1100, 190, 20
_BINS = 180
_STEPS = 12
_MAX_BARS = 400
_STYLE = """
:root { color-scheme: light dark; --stall: #d9480f; --slack: #74a9d8; --work: #8a9a5b;
  --faint: #8883; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: auto; padding: 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.1rem; margin-top: 2rem; }
.diagnosis { border-left: 4px solid var(--stall); padding: .1rem 1rem; background: var(--faint); }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .3rem .6rem; border-bottom: 1px solid var(--faint); }
th:first-child, td:first-child { text-align: left; }
svg { width: 100%; font-size: 12px; } text { fill: currentColor; }
.stall { fill: var(--stall); } .slack { fill: var(--slack); opacity: .6; }
.work { fill: var(--work); opacity: .7; } .track { fill: var(--faint); }
.shown { fill: none; stroke: currentColor; }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em; }
"""


def render(
    ranks: Sequence[RankProfile], rows: Sequence[TransferRow], diagnosis: Diagnosis, fit: Fit
) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in HEADINGS)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row.cells()) + "</tr>"
        for row in rows
    )
    devices = sorted({rank.gpu.name if rank.gpu else "CPU" for rank in ranks})
    hosts = sorted({rank.host for rank in ranks})
    about = f"{len(ranks)} of {ranks[0].world_size} rank(s) on {', '.join(hosts)}"
    keys = "".join(
        f'<span class="key" style="background: var(--{kind})"></span>{meaning}'
        for kind, meaning in (("stall", "stall"), ("slack", "slack"), ("work", "the stream's work"))
    )
    window = _typical_steps(ranks[0])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Headrace profile</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>{_STYLE}</style></head><body>
<h1>Headrace profile</h1>
<p>{escape(about)}, measured on {escape(", ".join(devices))}.</p>
<div class="diagnosis"><p><strong>{escape(diagnosis.summary)}</strong>
{escape(diagnosis.advice)}</p><p>{escape(fit.summary)}</p></div>
<h2>Transfers</h2>
<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>
<h2>Share of time stalled</h2>{_overview(ranks, window)}
<h2>Timeline of the outlined steps</h2><p>{keys}</p>{_timeline(ranks, window)}
<p>For the whole timeline, open the trace in Perfetto.</p>
</body></html>
"""


class _Axis:
    """An SVG time axis, which maps nanoseconds since the Unix epoch to x coordinates."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, max(end, start + 1)

    def x(self, at: int) -> float:
        part = (at - self.start) / (self.end - self.start)
        return _LEFT + (_WIDTH - _LEFT) * min(max(part, 0), 1)

    def bar(self, start: int, end: int, y: float, height: float, kind: str, title: str = "") -> str:
        left, right = self.x(start), self.x(end)
        return (
            f'<rect class="{kind}" x="{left:.1f}" y="{y:.1f}" width="{max(right - left, 0.5):.1f}" '
            f'height="{height:.1f}"><title>{escape(title)}</title></rect>'
        )

    def picture(self, parts: Sequence[str], height: int, label: str) -> str:
        ticks = [
            f'<text x="{self.x(self.start + (at := (self.end - self.start) * n // 4)):.0f}" '
            f'y="{height + 14}" text-anchor="{anchor}">{at / 1e6:,.1f} ms</text>'
            for n, anchor in enumerate(["start", "middle", "middle", "middle", "end"])
        ]
        box = f'viewBox="0 0 {_WIDTH} {height + 20}" role="img" aria-label="{label}"'
        return f"<svg {box}>{''.join([*parts, *ticks])}</svg>"


def _typical_steps(rank: RankProfile) -> _Axis:
    """Return an axis over a few steps, around the one by which half the stall time has passed."""
    steps = rank.transfers(FETCH) or rank.transfers()
    if not steps:
        return _Axis(rank.busy_from + rank.clock_ns, rank.busy_until + rank.clock_ns)
    stalled = np.cumsum([step.stall_ns for step in steps])
    middle = int(np.searchsorted(stalled, stalled[-1] / 2))
    first = median_low([0, middle - _STEPS // 2, max(len(steps) - _STEPS, 0)])
    chosen = steps[first : first + _STEPS]
    return _Axis(chosen[0].started + rank.clock_ns, chosen[-1].ended + rank.clock_ns)


def _label(text: str, y: float) -> str:
    return f'<text x="{_LEFT - 8}" y="{y:.0f}" text-anchor="end">{escape(text)}</text>'


def _overview(ranks: Sequence[RankProfile], shown: _Axis) -> str:
    times = [at + r.clock_ns for r in ranks for t in r.transfers() for at in (t.started, t.ended)]
    axis, parts, height = _Axis(min(times, default=0), max(times, default=0)), [], 2 * _LANE
    edges = [axis.start + (axis.end - axis.start) * n // _BINS for n in range(_BINS + 1)]
    for number, rank in enumerate(ranks):
        top = number * (height + 4)
        parts.append(_label(f"rank {rank.rank}: {rank.stall_share():.0%}", top + _LANE + 4))
        parts.append(axis.bar(axis.start, axis.end, top, height, "track"))
        shares = _stalled_shares(rank.transfers(), np.array(edges) - rank.clock_ns)
        for start, end, share in zip(edges, edges[1:], shares, strict=False):
            y = top + height * (1 - share)
            parts.append(axis.bar(start, end, y, height * share, "stall", f"{share:.0%}"))
    total = len(ranks) * (height + 4)
    parts.append(axis.bar(shown.start, shown.end, 0.5, total - 4, "shown"))
    return axis.picture(parts, total, "the share of time that each rank was stalled")


def _stalled_shares(
    transfers: Sequence[Transfer], edges: "np.typing.NDArray[np.int64]"
) -> list[float]:
    """Return the fraction of time stalled in each interval between consecutive `edges`."""
    starts = np.array([at for t in transfers for at in (t.started, t.waited)], np.int64)
    ends = np.array([at for t in transfers for at in (t.launched, t.ended)], np.int64)
    before = [int((np.minimum(ends, edge) - np.minimum(starts, edge)).sum()) for edge in edges]
    return list(np.clip(np.diff(before) / np.maximum(np.diff(edges), 1), 0, 1))


def _timeline(ranks: Sequence[RankProfile], axis: _Axis) -> str:
    parts, y = [], 0
    for rank in ranks:
        for name in [*sorted(rank.totals, reverse=True), *PipelineStage]:
            if bars := list(_bars(rank, name, axis, y))[:_MAX_BARS]:
                parts += [_label(f"rank {rank.rank}: {name}", y + 13), *bars]
                y += _LANE
        y += _LANE // 2
    return axis.picture(parts, y, "each rank's transfers and work over a few steps")


def _bars(rank: RankProfile, name: str, axis: _Axis, y: int) -> Iterator[str]:
    def bar(start: int, end: int, kind: str, note: str = "") -> Iterator[str]:
        start, end = start + rank.clock_ns, end + rank.clock_ns
        if start < end and end > axis.start and start < axis.end:
            title = f"{name}, {kind}: {(end - start) / 1e6:,.3f} ms{note}"
            yield axis.bar(start, end, y, _LANE - 3, kind, title)

    for transfer in rank.transfers(name):
        size = f", {format_size(transfer.size_bytes)}"
        yield from bar(transfer.launched, transfer.waited, "slack", size)
        yield from bar(transfer.started, transfer.launched, "stall", size)
        yield from bar(transfer.waited, transfer.ended, "stall", size)
    for span in rank.spans():
        if span.stage == name:
            yield from bar(span.started, span.ended, "work")
