"""What commands print: results on standard output, progress on standard error.

Markup is off throughout, so that users' names for things stay text.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from headrace.errors import no_leader

_UNWRAPPED_WIDTH = 1000


def printable(text: str) -> str:
    """Return text that neither breaks its line nor steers the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def make_table(
    headings: Sequence[str], rows: Iterable[Iterable[object]], *, text_columns: int = 1
) -> Table:
    """Return a table whose first columns are text and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, heading in enumerate(headings):
        justify = "left" if number < text_columns else "right"
        table.add_column(heading, justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def print_table(
    headings: Sequence[str], rows: Iterable[Iterable[object]], *, text_columns: int = 1
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    console.print(make_table(headings, rows, text_columns=text_columns))


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def note_leaderless(partitions: Iterable[tuple[str, int]]) -> None:
    if found := sorted(set(partitions)):
        others = f" (and {len(found) - 1:,} more)" * (len(found) > 1)
        print(f"note: the figures are incomplete: {no_leader(*found[0])}{others}", file=sys.stderr)


@contextmanager
def row_progress(label: str, total_rows: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and yield the function that advances it."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f} rows"),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total_rows)
        yield lambda rows: bar.advance(task, rows)
