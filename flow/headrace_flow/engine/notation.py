"""Writing counts and the values of parameters and metrics, for programs or for people."""

from collections.abc import Callable
from typing import NamedTuple

from headrace_flow.definition.placeholders import as_text

_MAX_PLAIN = 1e21
"""The size from which a float is written with an exponent."""


def amount(count: int, unit: str) -> str:
    """Return a count with its unit, as in `1 row` and `1,234 rows`."""
    return f"{count:,} {unit}" + "s" * (count != 1)


def contents(*, rows: int | None, records: int | None) -> str | None:
    """Return how much a snapshot has: rows if it has tables, else records, or None if unknown."""
    if rows is not None:
        return amount(rows, "row")
    return None if records is None else amount(records, "record")


def figure(value: float | None) -> str:
    """Return a metric as text: a whole number in full, and any other to at least six digits."""
    if value is None:
        return "-"
    if isinstance(value, int) or (value.is_integer() and abs(value) < _MAX_PLAIN):
        return str(int(value))
    return f"{value:.2f}" if 1e4 <= abs(value) < _MAX_PLAIN else f"{value:.6g}"


class Notation(NamedTuple):
    """How a report gives a parameter's value, and a metric's."""

    param: Callable[[object], object]
    metric: Callable[[float | None], object]


VALUES = Notation(lambda value: value, lambda value: value)
TEXT = Notation(as_text, lambda value: None if value is None else figure(value))
"""For a browser, which would round a JSON number of over 53 bits, and show 1.0 as 1."""
