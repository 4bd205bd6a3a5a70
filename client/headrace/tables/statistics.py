"""Per-block min/max column statistics (zone maps), which let a filter skip blocks.

Each of a block's first 128 columns has two little-endian doubles: the *keys* of its least and
greatest values, ignoring nulls and NaN. The key of a number is that number as a double, of a time
its count of units, and of a string its first six bytes. Keys preserve order, but distinct values
can share a key. So keys are compared only with <= and >=, and can prove that no row of a block
matches, but never that one does.
"""

from collections.abc import Sequence
from math import inf, isnan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.records.loads import MARK_BYTES
from headrace.records.table_record import MAX_STATISTICS_BYTES
from headrace.tables.filters import Conditions

_MAX_COLUMNS = MAX_STATISTICS_BYTES // 16
_UNKNOWN = (-inf, inf)
_NO_VALUES = (inf, -inf)
_PREFIX_BYTES = 6
_ROUNDING = 1e-6
"""Relative tolerance for floats, which pyarrow may round to float32 before it compares them."""


def describe(block: pa.RecordBatch) -> bytes:
    """Return a block's encoded statistics, for its record's header."""
    columns = map(block.column, range(min(block.num_columns, _MAX_COLUMNS)))
    return np.array(list(map(_bounds, columns)), "<f8").tobytes()


def _bounds(array: pa.Array) -> tuple[float, float]:
    if _is_number(array.type) and len(array) and not array.null_count:
        # NumPy is many times as fast as pyarrow, but does not skip NaN.
        values = array.to_numpy()
        if not isnan(low := float(values.min())):
            return low, float(values.max())
    if not (_is_number(array.type) or _is_time(array.type) or _is_text(array.type)):
        return _UNKNOWN
    least, greatest = pc.min_max(array).values()
    low, high = _key(least), _key(greatest)
    return _NO_VALUES if isnan(low) else (low, high)


def _key(value: pa.Scalar) -> float:
    if not value.is_valid:
        return float("nan")
    if _is_text(value.type):
        prefix = value.as_buffer()[:_PREFIX_BYTES].to_pybytes()
        return float(int.from_bytes(prefix.ljust(_PREFIX_BYTES, b"\0")))
    return float(value.value if _is_time(value.type) else value.as_py())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()))


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def may_match(
    statistics: Sequence[bytes], schema: pa.Schema, filters: Conditions
) -> NDArray[np.bool_]:
    """Return, for each block's statistics, whether any row of it could pass the filters.

    All the blocks have `schema`. Statistics of an unexpected size are treated as unknown.
    """
    columns = min(len(schema), _MAX_COLUMNS)
    unknown = np.array([_UNKNOWN] * columns, "<f8").tobytes()
    size = len(unknown)
    data = b"".join(s[:size] if len(s) - size in (0, MARK_BYTES) else unknown for s in statistics)
    bounds = np.frombuffer(data, "<f8").reshape(len(statistics), columns, 2)
    possible = np.zeros(len(statistics), bool)
    for conjunction in filters:
        passes = np.ones(len(statistics), bool)
        for column, operator, values in conjunction:
            if 0 <= (index := schema.get_field_index(column)) < columns:
                passes &= _may_hold(bounds[:, index], schema.field(index).type, operator, values)
        possible |= passes
    return possible


def _may_hold(bounds: NDArray[Any], kind: pa.DataType, operator: str, values: pa.Array) -> Any:
    """Return, for each block's bounds on one column, whether a row could meet one condition."""
    low, high = bounds.T
    if operator in ("is", "is not"):
        # A block with empty bounds (low > high) has only nulls, unless the column can hold NaN.
        wants_values = operator == "is not" and values.null_count
        return low <= high if wants_values and not pa.types.is_floating(kind) else True
    keys = _keys(values, kind)
    # The statistics ignore nulls and NaN, which "!=" and "not in" can match.
    if keys is None or operator in ("!=", "not in"):
        return True
    slack = 0.0
    if pa.types.is_floating(kind) or pa.types.is_floating(values.type):
        slack = np.nan_to_num(np.abs(keys)) * _ROUNDING + float(np.finfo(np.float32).tiny)
    if operator in ("<", "<="):
        return low <= (keys + slack)[0]
    if operator in (">", ">="):
        return high >= (keys - slack)[0]
    return np.searchsorted(keys - slack, high, "right") > np.searchsorted(keys + slack, low)


def _keys(values: pa.Array, kind: pa.DataType) -> NDArray[np.float64] | None:
    """Return a condition's values as sorted keys for a column of type `kind`.

    Returns None if the values cannot safely be compared with that column's statistics.
    """
    if _is_time(kind) and _is_time(values.type):
        try:
            converted = values.cast(kind)
            if not converted.cast(values.type).equals(values):
                return None
            values = converted
        except pa.ArrowException:
            return None
    elif not any(same(kind) and same(values.type) for same in (_is_number, _is_text)):
        return None
    keys = np.sort(np.array([_key(value) for value in values], float))
    return keys if (np.abs(keys) < np.finfo(np.float32).max).all() else None
