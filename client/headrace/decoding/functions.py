"""Decodes records with a user's function. This runs only in the trainer, and never in a broker."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.decoding.rows import Parsed, Row, parse_values, with_text_keys
from headrace.errors import DataError

DecodeFunction = Callable[[bytes], Mapping[str, Any]]


def apply_function(function: DecodeFunction, block: pa.RecordBatch, partition: int) -> Parsed:
    """Call the function on each row of a block that has the columns `value` and `_offset`."""

    def row_of(value: bytes) -> Any:
        row = function(value)
        if not isinstance(row, Mapping):
            return row
        return with_text_keys({key: _plain(each) for key, each in row.items()})

    offsets, values = block["_offset"].to_numpy(), block["value"].to_pylist()
    return parse_values(partition, offsets, values, row_of, "refused by the function", (Exception,))


def _plain(value: Any) -> Any:
    """Make a tensor a NumPy array, and a NumPy scalar a Python one."""
    if not hasattr(value, "__array__"):
        return value
    return array if (array := np.asarray(value)).ndim else array.item()


def take_array_types(rows: list[Row], types: dict[str, pa.DataType]) -> list[Row]:
    """Widen `types` to hold the rows' NumPy arrays, and return the rows with nulls in their place.

    Arrays of one shape make a tensor column, and those of one dimension and several lengths make a
    list column. Raises `DataError` for any other mix.
    """
    found = {
        (name, value.dtype, value.shape): None
        for row in rows
        for name, value in row.items()
        if isinstance(value, np.ndarray)
    }
    for name, dtype, shape in found:
        try:
            kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), shape)
        except pa.ArrowException:
            raise DataError(f"field {name!r} is an array of {dtype}; make it a list") from None
        types[name] = _common_type(name, types.get(name, kind), kind)
    if not found:
        return rows
    return [{k: None if isinstance(v, np.ndarray) else v for k, v in r.items()} for r in rows]


def _common_type(name: str, known: pa.DataType, new: pa.FixedShapeTensorType) -> pa.DataType:
    if known == new:
        return known
    are_flat = len(new.shape) == len(getattr(known, "shape", [0])) == 1
    if are_flat and known.value_type == new.value_type:
        return pa.list_(new.value_type)
    raise DataError(
        f"field {name!r} is {known} in some rows and {new} in others; return arrays of one shape "
        "and dtype"
    )
