"""Filters in pyarrow's list form: conditions that all hold, or a list of such alternatives."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidArgument
from headrace.formats import feed
from headrace.formats.nesting import check_nesting, infer_array
from headrace.formats.tables import decode_block, encode_block
from headrace.units import format_size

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
        feed.check_conditions(sum(map(len, alternatives)))
        encoded = tuple(tuple(map(_encode, conjunction)) for conjunction in alternatives)
    except InvalidArgument:
        raise
    except (pa.ArrowException, TypeError, ValueError, LookupError, OverflowError) as error:
        raise InvalidArgument(
            f'cannot use these filters ({error}); write them like [("dep_delay", ">", 60)]'
        ) from error
    _check_size(sum(len(each.values) for conjunction in encoded for each in conjunction))
    return encoded


def _check_size(size_bytes: int) -> None:
    if size_bytes > feed.MAX_REQUEST_BYTES:
        raise InvalidArgument(
            f"the filters' values take over {format_size(feed.MAX_REQUEST_BYTES)}; use fewer"
        )


def _encode(condition: Any) -> feed.Condition:
    is_triple = not isinstance(condition, str) and len(condition) == 3
    column, operator, value = condition if is_triple else (None, None, None)
    if not isinstance(column, str) or operator not in _OPERATORS:
        raise ValueError(f"a condition is a column, one of {', '.join(_OPERATORS)}, and a value")
    if operator not in _MEMBERSHIP:
        check_nesting([value])
        values = pa.repeat(value if isinstance(value, pa.Scalar) else pa.scalar(value), 1)
    elif isinstance(value, str | bytes):
        raise ValueError(f"{operator!r} takes a list of values")
    else:
        # A set's order differs between processes, and a filter must have one identity in all.
        values = infer_array(
            sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        )
    return feed.Condition(
        column, operator, encode_block(pa.record_batch({"": values})).to_pybytes()
    )


def decode_filters(filters: Encoded) -> Conditions:
    """Raises `DataError`, or `ValueError` for what `encode_filters` would not have made."""
    size_bytes = 0

    def decode(condition: feed.Condition) -> tuple[str, str, pa.Array]:
        nonlocal size_bytes
        values = decode_block(pa.py_buffer(condition.values)).column(0)
        # Compressed values and nulls take more room than they were sent in.
        size_bytes += max(values.get_total_buffer_size(), len(values))
        _check_size(size_bytes)
        return condition.column, condition.operator, values

    return [list(map(decode, conjunction)) for conjunction in filters]


def to_expression(filters: Conditions) -> pc.Expression:
    from pyarrow.parquet import filters_to_expression  # Slow to import, and seldom needed.

    return filters_to_expression(
        [
            [(name, op, values if op in _MEMBERSHIP else values[0]) for name, op, values in each]
            for each in filters
        ]
    )
