"""Converts rows, and Arrow arrays, to given types without loss."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.decoding.shapes import column_of, observe_values, type_of
from headrace.errors import DataError
from headrace.tables.declared_sizes import MAX_GROWTH_BYTES
from headrace.tables.repeats import null_bytes
from headrace.units import format_size

T = TypeVar("T")

MISFIT = (ValueError, TypeError, ArithmeticError, NotImplementedError, pa.ArrowException)
"""The exceptions that mean a value is malformed or does not fit its type."""


def bisected(attempt: Callable[[slice], T], count: int) -> Iterator[tuple[slice, T | Exception]]:
    """Attempt `count` items at once and, if that fails, in halves, to isolate the bad ones.

    Yields each part that succeeded with its result, and each item that failed with its exception.
    """
    parts = [slice(0, count)]
    while parts:
        part = parts.pop()
        try:
            result = attempt(part)
        except MemoryError:
            raise  # pyarrow's MemoryError matches `MISFIT`, but says nothing about any one item.
        except MISFIT as error:
            if part.stop - part.start > 1:
                middle = (part.start + part.stop) // 2
                parts += [slice(middle, part.stop), slice(part.start, middle)]
            else:
                yield part, error
        else:
            yield part, result


def check_growth(rows: int, kind: pa.DataType, *, input_bytes: int) -> None:
    """Raise `DataError` if rows would take far more memory as Arrow than their records do.

    A row takes room in every column, even those that its record lacks.
    """
    if (least_bytes := rows * null_bytes(kind)) > MAX_GROWTH_BYTES + input_bytes:
        raise DataError(
            f"{rows:,} rows of this schema take {format_size(least_bytes)}, and a block may grow "
            f"by {format_size(MAX_GROWTH_BYTES)}; ask for fewer or narrower columns"
        )


def convert_rows(
    rows: Sequence[dict[str, Any]], schema: pa.Schema, *, coerced: Collection[str] = ()
) -> tuple[pa.StructArray, dict[int, tuple[str, str]]]:
    """Return the rows that fit a schema, and the cause and detail for the index of each other one.

    Fields outside the schema are ignored. Those in `coerced` are cast more freely: any value can be
    kept as JSON text, and text can be parsed as a number.
    """
    arrays, misfits = [], dict[int, tuple[str, str]]()
    for field in schema:
        array, errors = _column(column_of(rows, field.name), field.type, field.name in coerced)
        arrays.append(array)
        for index in () if field.nullable else pc.indices_nonzero(array.is_null()).to_pylist():
            errors.setdefault(index, ValueError("it is null"))
        for index, error in errors.items():
            misfits.setdefault(index, (f"field {field.name!r} is not {field.type}", str(error)))
    converted = struct_of(arrays, list(schema), len(rows))
    if misfits:
        converted = converted.take(np.setdiff1d(np.arange(len(rows)), list(misfits)))
    return converted, misfits


def _column(
    cells: list[Any], kind: pa.DataType, is_coerced: bool
) -> tuple[pa.Array, dict[int, Exception]]:
    """Convert one column's values. Those that do not fit become null, and their errors are kept."""
    convert = coerce_values if is_coerced else _convert_values
    pieces, errors = [], {}
    for part, result in bisected(lambda part: convert(cells[part], kind), len(cells)):
        if isinstance(result, Exception):
            errors[part.start], result = result, pa.nulls(1, kind)
        pieces.append(result)
    return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces), errors


def coerce_values(cells: list[Any], kind: pa.DataType) -> pa.Array:
    """Cast values to a type that the user has named. Raises one of `MISFIT`."""
    if kind == pa.string():
        cells = [c if c is None or isinstance(c, str) else json.dumps(c) for c in cells]
    if kind.num_fields:
        return _convert_values(cells, kind)
    return _cast(pa.array(cells, type_of(observe_values(cells), ())), kind)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast scalars. A float may be rounded, but any other loss raises one of `MISFIT`."""
    is_number = _family(array.type) == "number"
    if pa.types.is_floating(kind) and kind != pa.float64():
        narrow = (wide := array.cast(pa.float64())).cast(kind)
        if pc.is_inf(narrow.cast(pa.float64())).true_count > pc.is_inf(wide).true_count:
            raise ValueError("it is too large")
        return narrow
    if pa.types.is_decimal(kind) and abs(kind.scale) > kind.precision:
        raise ValueError("the type's scale exceeds its precision")  # pyarrow would crash.
    if is_number and pa.types.is_decimal(kind):
        return array.cast(pa.string()).cast(kind)
    result = array.cast(kind)
    if is_number and kind == pa.bool_() and result.cast(array.type) != array:
        raise ValueError("it is neither 0 nor 1")
    return result


def _convert_values(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(next((cell for cell in cells if cell is not None), None), np.ndarray):
        return _convert_ndarrays(cells, kind)
    # Build the values in their own type first, since pyarrow would truncate 1.5 to fit an integer.
    return convert_array(pa.array(cells, _own_type(cells, kind)), kind)


def _convert_ndarrays(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if not isinstance(kind, pa.FixedShapeTensorType):
        return convert_array(pa.array(cells), kind)
    if list((stacked := np.stack(cells)).shape[1:]) != kind.shape:
        raise ValueError(f"it has the shape {stacked.shape[1:]}")
    values = convert_array(pa.array(stacked.reshape(-1)), kind.value_type)
    storage = pa.FixedSizeListArray.from_arrays(values, type=kind.storage_type)
    return pa.ExtensionArray.from_storage(kind, storage)


def _own_type(cells: list[Any], target: pa.DataType) -> pa.DataType:
    """Return the values' own type, with structs and maps where `target` has them."""
    if pa.types.is_struct(target) or pa.types.is_map(target):
        objects = _only(dict, cells)
        if pa.types.is_map(target):
            values = [value for each in objects for value in each.values()]
            return pa.map_(pa.string(), _own_type(values, target.item_type))
        return pa.struct((f.name, _own_type(column_of(objects, f.name), f.type)) for f in target)
    if _is_list(target):
        items = [item for each in _only(list | tuple, cells) for item in each]
        return pa.list_(_own_type(items, target.value_type))
    return type_of(observe_values(cells), ())


def _only(expected: Any, cells: list[Any]) -> list[Any]:
    present = [cell for cell in cells if cell is not None]
    for cell in present:
        if not isinstance(cell, expected):
            raise ValueError(f"it has {cell!r:.40}")
    return present


def convert_array(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert an array without loss, and without a copy where the types agree.

    A struct's fields are matched by name: extra ones are dropped, and missing ones are null. Raises
    one of `MISFIT`.
    """
    own = array.type
    if own == kind:
        return array
    if own == pa.null():
        check_growth(len(array), kind, input_bytes=0)
        return pa.nulls(len(array), kind)
    is_null = array.is_null() if array.null_count else None
    if pa.types.is_struct(own) and pa.types.is_struct(kind):
        fields = [convert_array(field_of(array, each.name), each.type) for each in kind]
        return struct_of(fields, list(kind), len(array), is_null)
    if pa.types.is_struct(own) and pa.types.is_map(kind):
        return _struct_as_map(array, kind, is_null)
    if pa.types.is_map(own) and pa.types.is_map(kind):
        offsets, held = _rebased(array)
        keys = convert_array(array.keys[held], kind.key_type)
        items = convert_array(array.items[held], kind.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=is_null)
    if pa.types.is_list(own) and _is_list(kind):
        offsets, held = _rebased(array)
        items = convert_array(array.values[held], kind.value_type)
        return pa.ListArray.from_arrays(offsets, items, mask=is_null).cast(kind)
    has_no_json_type = pa.types.is_temporal(kind) or pa.types.is_decimal(kind)
    if _family(own) != _family(kind) and not has_no_json_type:
        raise ValueError(f"it is {own}")
    return _cast(array, kind)


def field_of(array: pa.StructArray, name: str) -> pa.Array:
    """Return a struct's field, which is null where the struct is, and all null if it is absent."""
    if (index := array.type.get_field_index(name)) < 0:
        return pa.nulls(len(array))
    return pc.struct_field(array, [index]) if array.null_count else array.field(index)


def struct_of(
    arrays: Sequence[pa.Array], fields: list[pa.Field], length: int, is_null: pa.Array | None = None
) -> pa.StructArray:
    """Make a struct array, which keeps its length even if it has no fields."""
    if fields:
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=is_null)
    mask = None if is_null is None else is_null.to_numpy(zero_copy_only=False)
    return pa.array([{}] * length, pa.struct([]), mask=mask)


def _rebased(array: pa.ListArray) -> tuple[pa.Array, slice]:
    """Return a list array's offsets counted from zero, and the part of its values that it has."""
    offsets = array.offsets.to_numpy()
    return pa.array(offsets - offsets[0]), slice(offsets[0], offsets[-1])


def _struct_as_map(
    array: pa.StructArray, kind: pa.MapType, is_null: pa.Array | None
) -> pa.MapArray:
    """Return a map with an entry for each field that is not null."""
    names = [each.name for each in array.type]
    fields = [convert_array(field_of(array, name), kind.item_type) for name in names]
    values = pa.concat_arrays([pa.nulls(0, kind.item_type), *fields])
    is_entry = values.is_valid().to_numpy(zero_copy_only=False).reshape(len(names), len(array)).T
    rows, columns = is_entry.nonzero()
    offsets = pa.array(np.searchsorted(rows, np.arange(len(array) + 1)), pa.int32())
    keys, items = (
        pa.array(names, kind.key_type).take(columns),
        values.take(columns * len(array) + rows),
    )
    return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=is_null)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _family(kind: pa.DataType) -> str:
    """Return the class of types within which a cast is allowed."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_dictionary(kind):
        return _family(kind.value_type)
    if hasattr(kind, "value_type"):
        return "list"
    return str(kind).removeprefix("large_").partition("<")[0].partition("[")[0].partition("(")[0]
