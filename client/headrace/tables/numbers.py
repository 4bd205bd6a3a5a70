"""Numeric Arrow arrays as NumPy views, and back. pyarrow's own conversions would import pandas."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def dtype_of(kind: pa.DataType) -> "np.dtype[Any]":
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}")


def view_of(array: pa.Array, *, null: int | None = None) -> NDArray[Any]:
    """Return a read-only view of a numeric array. One that may have nulls needs `null`."""
    if array.null_count:
        array = array.fill_null(null)
    dtype, data = dtype_of(array.type), memoryview(array.buffers()[1] if len(array) else b"")
    position = array.offset * dtype.itemsize if data else 0
    return np.frombuffer(data.toreadonly(), dtype, len(array), position)


def arrow_of(values: NDArray[Any]) -> pa.Array:
    """Return a contiguous vector of numbers as an Arrow array that shares its memory."""
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
