"""Converts Arrow columns to NumPy arrays. A null raises unless `fill_null` gives its value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import ColumnNotFound, DataError, InvalidArgument
from headrace.tables.lists import is_variable_list, list_lengths
from headrace.tables.numbers import dtype_of, is_number, view_of

Array = NDArray[Any]


class ValuesAndOffsets(NamedTuple):
    """A list column with `lists="offsets"`. Row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


class ValuesAndLengths(NamedTuple):
    """A list column with `lists="padded"`. Row `i` is `values[i, :lengths[i]]`, then zeros."""

    values: Any
    lengths: Any


class Column:
    """The converter for one column, which gives every block the same dtype."""

    def __init__(self, field: pa.Field, fill_null: Any) -> None:
        self._name = field.name
        named = isinstance(fill_null, Mapping)
        self._fill = fill_null.get(field.name) if named else fill_null
        if isinstance(self._fill, np.generic):
            self._fill = self._fill.item()
        kind = _element_type(field.type)
        fractional = isinstance(self._fill, float) and not self._fill.is_integer()
        self._as_float = named and fractional and pa.types.is_integer(kind)
        self._type = field.type
        self._filler = _scalar(self._fill, pa.float64() if self._as_float else kind)
        is_empty_list = is_variable_list(field.type) and isinstance(self._fill, list | tuple)
        is_empty_list = is_empty_list and not self._fill
        if named and self._fill is not None and self._filler is None and not is_empty_list:
            raise InvalidArgument(
                f"column {self._name!r} is {kind}, which cannot hold the fill_null {self._fill!r}"
            )

    def fixed_form(self) -> tuple["np.dtype[Any]", tuple[int, ...]] | None:
        """Return the dtype and the shape of a row, or None unless rows have one size in memory."""
        if is_number(self._type) and not self._as_float:
            return dtype_of(self._type), ()
        try:
            empty = self(pa.nulls(0, self._type))
        except (pa.ArrowException, ValueError):
            return None  # A block that has rows will raise.
        is_fixed = not empty.dtype.hasobject and all(empty.shape[1:])
        return (empty.dtype, empty.shape[1:]) if is_fixed else None

    @property
    def is_as_stored(self) -> bool:
        """Whether the stored bytes of a column with no nulls are its array's, if it is numeric."""
        return not (self._as_float or _is_permuted(self._type))

    def with_offsets(self, array: pa.Array) -> ValuesAndOffsets:
        values, lengths = self._flattened(array)
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return ValuesAndOffsets(values, offsets)

    def padded(self, array: pa.Array) -> ValuesAndLengths:
        values, lengths = self._flattened(array)
        is_value = np.arange(lengths.max(initial=0)) < lengths[:, None]
        make = np.empty if values.dtype.hasobject else np.zeros  # Objects are padded with None.
        matrix = make((*is_value.shape, *values.shape[1:]), values.dtype)
        matrix[is_value] = values
        return ValuesAndLengths(matrix, lengths)

    def _flattened(self, array: pa.Array) -> tuple[Array, Array]:
        if array.null_count and self._fill is None:
            raise DataError(
                f"column {self._name!r} has null lists; to read them as empty ones, pass "
                f"fill_null={{{self._name!r}: []}}"
            )
        return self(array.flatten()), list_lengths(array)

    def __call__(self, array: pa.Array) -> Array:
        kind = array.type
        if is_number(kind) and not (array.null_count or self._as_float):
            return view_of(array)
        if isinstance(kind, pa.FixedShapeTensorType):
            tensors = self(array.storage).reshape(len(array), *kind.shape)
            return tensors.transpose(
                0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))
            )
        if isinstance(kind, pa.BaseExtensionType):
            return self(array.storage)
        if pa.types.is_dictionary(kind):
            return self(array.dictionary_decode())
        if pa.types.is_fixed_size_list(kind):
            return self._fixed_lists(array)
        if is_variable_list(kind):
            return self._lists(array)
        if self._as_float:
            array = array.cast(pa.float64(), safe=False)
        if array.null_count:
            array = self._filled(array)
        if pa.types.is_nested(kind):
            return _objects(array.to_pylist())
        values: Array = array.to_numpy(zero_copy_only=False)
        return values

    def _fixed_lists(self, array: pa.Array) -> Array:
        size = array.type.list_size
        flat = array.values.slice(array.offset * size, len(array) * size)
        if array.null_count:
            absent = np.repeat(array.is_null().to_numpy(zero_copy_only=False), size)
            flat = flat.take(pa.array(np.arange(len(flat)), mask=absent))
        values = self(flat)
        return values.reshape(len(array), size, *values.shape[1:])

    def _lists(self, array: pa.Array) -> Array:
        if array.null_count:
            raise DataError(
                f"column {self._name!r} has null lists, which fill_null cannot cover; "
                'leave it out, or use lists="offsets" or format="arrow"'
            )
        ends = np.cumsum(list_lengths(array))
        return _objects(np.split(self(array.flatten()), ends)[:-1])

    def _filled(self, array: pa.Array) -> pa.Array:
        if self._filler is None:
            held = "" if self._fill is None else f" and cannot hold {self._fill!r}"
            raise DataError(
                f"column {self._name!r} ({array.type}) has nulls{held}; pass "
                f'fill_null={{{self._name!r}: ...}}, leave it out, or use format="arrow"'
            )
        return array.cast(self._filler.type).fill_null(self._filler)


def make_columns(schema: pa.Schema, fill_null: Any) -> dict[str, Column]:
    """Return a converter for each column. Raises if `fill_null` does not fit the schema."""
    if isinstance(fill_null, Mapping) and len(schema):
        for name in fill_null.keys() - set(schema.names):
            raise ColumnNotFound(f"fill_null names {name!r}, which is not among {schema.names}")
    if not all(is_number(_element_type(field.type)) for field in schema):
        # This makes pyarrow import pandas, which would otherwise hold up the first batch.
        pa.nulls(0).to_numpy(zero_copy_only=False)
    return {field.name: Column(field, fill_null) for field in schema}


def _is_permuted(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType):
        return bool(kind.permutation and kind.permutation != sorted(kind.permutation))
    return hasattr(kind, "value_type") and _is_permuted(kind.value_type)


def _element_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _element_type(kind.storage_type)
    return _element_type(kind.value_type) if hasattr(kind, "value_type") else kind


def _scalar(value: Any, kind: pa.DataType) -> pa.Scalar | None:
    """Return `value` as a scalar that a column of `kind` can be filled with, if there is one."""
    if value is None:
        return None
    try:
        if kind == pa.null():
            return pa.scalar(value)
        if pa.types.is_string_view(kind):
            return pa.scalar(value, pa.large_string())
        if pa.types.is_boolean(kind) and value in (0, 1):
            return pa.scalar(bool(value))
        if isinstance(value, float) and pa.types.is_integer(kind):
            return pa.scalar(int(value), kind) if value.is_integer() else None
        return pa.scalar(value, kind)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return None


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))
