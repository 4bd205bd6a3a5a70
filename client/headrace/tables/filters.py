"""Row filters: validating them, encoding them for the broker, and making pyarrow expressions.

A filter has pyarrow's list form (disjunctive normal form): a list of (column, operator, value)
conditions that must all hold, or a list of such lists, of which one must hold. Beyond pyarrow's
operators, "is" and "is not" test for null and for NaN, which no comparison can do.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import reduce
from math import nan
from operator import and_, eq, ge, gt, le, lt, ne, or_
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.connection import feed
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, encode_block
from headrace.tables.nesting import check_nesting, infer_array
from headrace.units import format_size

Conditions = Sequence[Sequence[tuple[str, str, pa.Array]]]
Encoded = tuple[tuple[feed.Condition, ...], ...]

_MEMBERSHIP = ("in", "not in")
_IDENTITY = ("is", "is not")
_COMPARISONS = {"=": eq, "==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_OPERATORS = (*_COMPARISONS, *_MEMBERSHIP, *_IDENTITY)


def encode_filters(filters: Any) -> Encoded:
    """Validate a user's filters and encode them for the broker. Raises `InvalidArgument`."""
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
        values = pa.repeat(_scalar(value), 1)
    elif isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ValueError(f"{operator!r} takes a list of values")
    else:
        values = _array(value)
    _check_missing(column, operator, values)
    if operator in _IDENTITY:
        values = pa.nulls(1) if values.null_count else pa.array([nan])
    return feed.Condition(
        column, operator, encode_block(pa.record_batch({"": values})).to_pybytes()
    )


def _scalar(value: Any) -> pa.Scalar:
    if isinstance(value, pa.Scalar):
        return value
    try:
        return pa.scalar(value)
    except (pa.ArrowException, ValueError):
        if (scalar := pa.scalar(value, from_pandas=True)).is_valid:
            raise
        # Without from_pandas, pyarrow refuses pandas.NA, pandas.NaT and a Decimal's NaN.
        return pa.scalar(nan) if isinstance(value, Decimal) else scalar


def _array(values: Iterable[Any]) -> pa.Array:
    # Sort a set: its order differs between processes, and all ranks must encode a filter alike.
    cells = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
    try:
        return infer_array(cells)
    except (pa.ArrowException, ValueError):
        check_nesting(cells)
        if not isinstance(cells, list | tuple):
            raise
        return pa.array([cell if _scalar(cell).is_valid else None for cell in cells])


def _check_missing(column: str, operator: str, values: pa.Array) -> None:
    """Reject a condition that misuses null or NaN, and so would silently match the wrong rows."""
    has_nan = pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py()
    test = "is not" if operator in ("!=", "not in") else "is"
    if operator in _IDENTITY:
        if not (has_nan or values.null_count):
            raise InvalidArgument(
                f'the filter on {column!r} has "{operator}", which takes None or NaN; for any '
                'other value, use "==" or "!="'
            )
    # "in" matches only NaNs with the same bit pattern, so it would miss the result of 0.0 / 0.0.
    elif has_nan:
        raise InvalidArgument(
            f'"{operator}" cannot test for NaN; write ({column!r}, "{test}", float("nan")) or, for '
            f'a value that is missing in pandas, ({column!r}, "{test}", None)'
        )
    elif values.null_count and operator in _COMPARISONS:
        raise InvalidArgument(
            f'"{operator}" with a null matches no row; write ({column!r}, "{test}", None)'
        )


def decode_filters(filters: Encoded) -> Conditions:
    """Decode the untrusted output of `encode_filters`. Raises `DataError` or `ValueError`."""
    size_bytes = 0

    def decode(condition: feed.Condition) -> tuple[str, str, pa.Array]:
        nonlocal size_bytes
        values = decode_block(pa.py_buffer(condition.values)).column(0)
        # Check the size again, since compressed values and nulls grow when they are decoded.
        size_bytes += max(values.get_total_buffer_size(), len(values))
        _check_size(size_bytes)
        return condition.column, condition.operator, values

    return [list(map(decode, conjunction)) for conjunction in filters]


def to_expression(filters: Conditions) -> pc.Expression:
    """Build the pyarrow expression for decoded filters.

    Raises `ValueError` or `LookupError` for conditions that `encode_filters` would have rejected.
    """
    return reduce(or_, (reduce(and_, (_test(*each) for each in part)) for part in filters))


def _test(column: str, operator: str, values: pa.Array) -> pc.Expression:
    field = pc.field(column)
    if operator in _COMPARISONS:
        return _COMPARISONS[operator](field, values[0])
    if operator not in _OPERATORS:
        raise ValueError(f"{operator!r} is not an operator")
    if len(values) and pa.types.is_null(values.type):
        found = field.is_null()
    elif operator in _IDENTITY:
        found = field.is_valid() & field.is_nan()
    else:
        found = field.isin(values)
    return ~found if "not" in operator else found
