"""Filters in pyarrow's list form: conditions that all hold, or a list of such alternatives."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidArgument
from headrace.formats import feed
from headrace.formats.tables import decode_block, encode_block

Conditions = Sequence[Sequence[tuple[str, str, pa.Array]]]
Encoded = tuple[tuple[feed.Condition, ...], ...]

_MEMBERSHIP = ("in", "not in")
_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", *_MEMBERSHIP)


def encode_filters(filters: Any) -> Encoded:
    """Raises `InvalidArgument`."""
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return ()
    try:
        alternatives = [filters] if isinstance(filters[0][0], str) else filters
        if not all(alternatives):
            raise ValueError("an alternative is empty")
        return tuple(tuple(_encode(each) for each in conjunction) for conjunction in alternatives)
    except (pa.ArrowException, TypeError, ValueError, LookupError, OverflowError) as error:
        raise InvalidArgument(
            f'cannot use these filters ({error}); write them like [("dep_delay", ">", 60)]'
        ) from error


def _encode(condition: Any) -> feed.Condition:
    is_triple = not isinstance(condition, str) and len(condition) == 3
    column, operator, value = condition if is_triple else (None, None, None)
    if not isinstance(column, str) or operator not in _OPERATORS:
        raise ValueError(f"a condition is a column, one of {', '.join(_OPERATORS)}, and a value")
    if operator not in _MEMBERSHIP:
        values = pa.repeat(value if isinstance(value, pa.Scalar) else pa.scalar(value), 1)
    elif isinstance(value, str | bytes):
        raise ValueError(f"{operator!r} takes a list of values")
    else:
        # A set's order differs between processes, and a filter must have one identity in all.
        values = pa.array(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    return feed.Condition(
        column, operator, encode_block(pa.record_batch({"": values})).to_pybytes()
    )


def decode_filters(filters: Encoded) -> Conditions:
    return [
        [
            (c.column, c.operator, decode_block(pa.py_buffer(c.values)).column(0))
            for c in conjunction
        ]
        for conjunction in filters
    ]


def to_expression(filters: Conditions) -> pc.Expression:
    from pyarrow.parquet import filters_to_expression  # Slow to import, and seldom needed.

    return filters_to_expression(
        [
            [(name, op, values if op in _MEMBERSHIP else values[0]) for name, op, values in each]
            for each in filters
        ]
    )
