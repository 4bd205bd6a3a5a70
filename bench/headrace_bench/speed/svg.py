"""The pieces that the plots share."""

from collections.abc import Iterable
from html import escape

WIDTH = 1000


def drawing(label: str, height: float, parts: Iterable[str]) -> str:
    view = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}"'
    return f'<svg role="img" aria-label="{escape(label)}" {view}>{"".join(parts)}</svg>'


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
