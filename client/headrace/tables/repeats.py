"""Limits how large a table becomes when values that its rows share are materialised.

In dictionaries, run-end encoded arrays, views and dense unions, every row can refer to the same
long value. A filter, or a conversion to NumPy, may copy that value once per row, so a small block
could exhaust memory.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from headrace.tables.declared_sizes import MAX_GROWTH_BYTES, too_large

_POINTER_BYTES = 8
_OFFSETS = {pa.string(): "u4", pa.binary(): "u4", pa.large_string(): "u8", pa.large_binary(): "u8"}
_VIEWS = (pa.string_view(), pa.binary_view())


class _Sizes(NamedTuple):
    """Upper bounds on an array's materialised size, in bytes."""

    repeated: int
    """The total size of the copies that materialising shared values would make."""
    largest: int
    """The size of the largest single value."""


def check_repeats(batches: Iterable[pa.RecordBatch]) -> None:
    """Raise `ValueError` if materialising shared values could exceed `MAX_GROWTH_BYTES`.

    Call this before pyarrow's full validation, which itself reads the text of every view.
    """
    size_bytes = 0
    for batch in batches:
        batch.validate()
        size_bytes += sum(_sizes(column).repeated for column in batch.columns)
    if size_bytes > MAX_GROWTH_BYTES:
        raise too_large(size_bytes)


def null_bytes(kind: pa.DataType) -> int:
    """Estimate the bytes that one value of this type takes even when it is null."""
    if isinstance(kind, pa.BaseExtensionType):
        return null_bytes(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return null_bytes(kind.value_type)
    if types.is_fixed_size_list(kind):
        return max(int(kind.list_size) * null_bytes(kind.value_type), 1)
    if types.is_struct(kind) or types.is_union(kind):
        return _POINTER_BYTES + sum(null_bytes(field.type) for field in kind)
    if types.is_primitive(kind) or types.is_fixed_size_binary(kind):
        return max(int(kind.bit_width) // 8, 1) if kind != pa.null() else _POINTER_BYTES
    return _POINTER_BYTES


def _sizes(array: pa.Array) -> _Sizes:
    kind, least = array.type, null_bytes(array.type)
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if (lengths := _text_lengths(array)) is not None:
        return _Sizes(_total(lengths) if kind in _VIEWS else 0, least + _most(lengths))
    if types.is_dictionary(kind):
        return _dictionary_sizes(array)
    if types.is_struct(kind) or types.is_union(kind):
        fields = [_sizes(array.field(index)) for index in range(kind.num_fields)]
        largest = least + sum(each.largest for each in fields)
        uses = len(array) if getattr(kind, "mode", None) == "dense" else 0
        return _Sizes(sum(each.repeated for each in fields) + uses * largest, largest)
    if not kind.num_fields:
        return _Sizes(0, least)
    repeated, largest = _sizes(array.values)
    if types.is_run_end_encoded(kind):
        return _Sizes(repeated + len(array) * largest, largest)
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        counts = _numbers(array, 2, "u4" if types.is_list_view(kind) else "u8", len(array))
        return _Sizes(repeated + _total(counts) * largest, least + _most(counts) * largest)
    count = kind.list_size if types.is_fixed_size_list(kind) else len(array.values)
    return _Sizes(repeated, least + count * largest)


def _dictionary_sizes(array: pa.DictionaryArray) -> _Sizes:
    repeated, largest = _sizes(array.dictionary)
    # Count the dictionary for each use, since many columns and batches can share one.
    repeated += array.dictionary.get_total_buffer_size()
    size_bytes = len(array) * largest
    # One long entry among short ones is common, and makes that bound far too high. So when the
    # bound is large, add up the real lengths of the text.
    lengths = _text_lengths(array.dictionary) if size_bytes > MAX_GROWTH_BYTES // 64 else None
    if lengths is not None and len(lengths):
        indices = _numbers(array, 1, f"u{array.type.index_type.byte_width}", len(array))
        size_bytes = _total(lengths.take(indices.astype(np.intp), mode="clip"))
    return _Sizes(repeated + size_bytes, largest)


def _text_lengths(array: pa.Array) -> NDArray[Any] | None:
    """Return the byte length of each string or binary value, or None for any other type.

    The array is not yet fully validated. Lengths are unsigned, so a negative one counts as huge.
    """
    if array.type in _VIEWS:
        return _numbers(array, 1, "4u4", len(array))[:, 0]
    if array.type in _OFFSETS:
        return np.diff(_numbers(array, 1, _OFFSETS[array.type], len(array) + 1))
    return None


def _numbers(array: pa.Array, buffer: int, dtype: str, count: int) -> NDArray[Any]:
    if not len(array):
        return np.empty(0, dtype)
    position = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[buffer], dtype, count, position)


def _total(numbers: NDArray[Any]) -> int:
    return int(numbers.sum(dtype=float))


def _most(numbers: NDArray[Any]) -> int:
    return int(numbers.max(initial=0))
