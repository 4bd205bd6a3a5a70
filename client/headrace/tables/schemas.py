"""Merging and comparing the schemas of a topic's blocks, and converting blocks to the result.

A table topic's schema has the columns of all its blocks, in order of first appearance.
"""

import re
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from headrace.errors import ColumnNotFound, DataError, did_you_mean
from headrace.tables.declared_sizes import MAX_GROWTH_BYTES, check_schema, too_large
from headrace.tables.failures import as_data_error
from headrace.tables.repeats import null_bytes

_MAX_NAMES_SHOWN = 30
_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def merge_schemas(schemas: Iterable[pa.Schema], *, of: str) -> pa.Schema:
    """Return the union of the schemas' columns. A column that some schemas lack is nullable.

    Raises `DataError` if types conflict. `of` names the source of the schemas in that error.
    """
    merged = None
    for schema in map(with_read_types, schemas):
        merged = schema if merged is None else _merge(merged, schema, of)
    return pa.schema([]) if merged is None else merged


def with_read_types(schema: pa.Schema) -> pa.Schema:
    """Return the schema that blocks are read in: no view types, and wide dictionary indices.

    Indices are widened to at least 32 bits because pandas chooses the narrowest type that fits one
    DataFrame's categories, which may be too narrow for those of two.
    """
    return pa.schema([field.with_type(_read_type(field.type)) for field in schema], schema.metadata)


def _read_type(kind: pa.DataType) -> pa.DataType:
    return _replace_leaves(without_views(kind), _with_wide_index)


def without_views(kind: pa.DataType) -> pa.DataType:
    """Replace string and binary views with `large_string` and `large_binary`, at any depth.

    Polars produces view types, which pyarrow cannot filter, shuffle or write out.
    """
    return _replace_leaves(kind, _unviewed)


def _unviewed(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if isinstance(kind, pa.BaseExtensionType):
        storage = without_views(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    return _UNVIEWED.get(kind.id, kind)


def _with_wide_index(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        values = kind.value_type
        # Leave nested and extension values alone: pyarrow cannot unify such dictionaries.
        if not (values.num_fields or isinstance(values, pa.BaseExtensionType)):
            return pa.dictionary(pa.int32(), values, kind.ordered)
    return kind


def _replace_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `change` to a type or, in a struct, a map or a list, to the types within it."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(_replace_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(changed(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def _merge(old: pa.Schema, new: pa.Schema, of: str) -> pa.Schema:
    olds, news = ({field.name: field for field in schema} for schema in (old, new))
    fields = []
    for name in olds | news:
        first, second = olds.get(name) or news[name], news.get(name) or olds[name]
        kind = _common_type(first.type, second.type)
        if kind is None:
            raise DataError(
                f"column {name!r} of {of} is {first.type} in some tables and {second.type} in "
                "others; write tables of one schema to a topic"
            )
        nullable = first.nullable or second.nullable or name not in olds or name not in news
        fields.append(first.with_type(kind).with_nullable(nullable))
    return pa.schema(fields, old.metadata)


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both, or None if they are incompatible."""
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    # pandas and pyarrow choose different types from these groups for the same data.
    for kinds in (
        (pa.string(), pa.large_string(), pa.string_view()),
        (pa.binary(), pa.large_binary(), pa.binary_view()),
    ):
        if first in kinds and second in kinds:
            return first
    if _read_type(first) == _read_type(second):
        return _read_type(first)
    if pa.types.is_dictionary(first) or pa.types.is_dictionary(second):
        return _common_dictionary(first, second)
    return None


def _common_dictionary(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return the common type of a dictionary and another: a dictionary only if both are."""
    encoded = [kind for kind in (first, second) if pa.types.is_dictionary(kind)]
    values = _common_type(*(k.value_type if k in encoded else k for k in (first, second)))
    if values is None or len(encoded) == 1:
        return values
    index = max(pa.int32(), first.index_type, second.index_type, key=lambda kind: kind.bit_width)
    return pa.dictionary(index, values, first.ordered and second.ordered)


def read_schema(message: bytes) -> pa.Schema:
    """Parse an untrusted IPC schema message. Raises `DataError`."""
    with as_data_error("a record's Arrow schema is not valid", foreign=True):
        check_schema(message)
        schema = pa.ipc.read_schema(pa.py_buffer(message))
        if len(set(schema.names)) < len(schema):
            raise ValueError("two of its columns have one name")
        return schema


def check_compatible(known: Sequence[pa.Schema], new: pa.Schema, *, topic: str) -> None:
    """Raise `DataError`, listing the differences, unless `new` fits a topic's `known` schemas.

    A new schema may add nullable columns, and may omit any column that some known schema lacks.
    """
    if not known:
        return
    merged = {field.name: field for field in merge_schemas(known, of=f"topic {topic!r}")}
    lacking = set(merged).intersection(*(schema.names for schema in known)).difference(new.names)
    names = ", ".join(repr(name) for name in merged if name in lacking)
    differences = [f"it lacks {names}"] if names else []
    for field in new:
        if (old := merged.get(field.name)) is None:
            if not field.nullable:
                differences.append(f"it adds {field.name!r}, which is not nullable")
        elif _common_type(old.type, field.type) is None:
            differences.append(f"{field.name!r} is {field.type}, not {old.type}")
    if differences:
        raise DataError(
            f"the table does not fit topic {topic!r}: {', and '.join(differences)}; "
            "convert it, or write it to another topic"
        )


def select_columns(schema: pa.Schema, columns: Sequence[str], *, of: str) -> pa.Schema:
    """Return a schema of just `columns`, in that order. Raises `ColumnNotFound`."""
    for name in columns:
        if not (isinstance(name, str) and schema.get_all_field_indices(name)):
            raise no_such_column(name, schema.names, of=of)
    return pa.schema([schema.field(name) for name in columns], schema.metadata)


def type_named(text: str) -> pa.DataType:
    """Parse a type's name as pyarrow prints it, if it is not nested. Raises `ValueError`."""
    if zoned := re.fullmatch(r"timestamp\[(\w+), *tz=([^]]+)\]", text):
        return pa.timestamp(*zoned.groups())
    return pa.type_for_alias(text)


def no_such_column(name: object, names: Sequence[str], *, of: str) -> ColumnNotFound:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (len(names) > _MAX_NAMES_SHOWN)
    fix = did_you_mean(str(name), names) or f"its columns are {shown}"
    return ColumnNotFound(f"{of} has no column {name!r}; {fix}")


def conform(block: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert a block to `schema`, which is the topic's schema or a selection of its columns.

    Missing columns are filled with nulls, and columns of the right type are not copied. Raises
    `DataError`.
    """
    if block.schema.equals(schema, check_metadata=True):
        return block
    with as_data_error("a table cannot be given its topic's columns"):
        return pa.RecordBatch.from_arrays(_conformed(block, schema), schema=schema)


def _conformed(block: pa.RecordBatch, schema: pa.Schema) -> list[pa.Array]:
    arrays, added_bytes = [], 0
    for field in schema:
        index = block.schema.get_field_index(field.name)
        array = block.column(index) if index >= 0 else None
        if array is None or array.type == pa.null():
            added_bytes += max(block.num_rows, 1) * null_bytes(field.type)
            if added_bytes > MAX_GROWTH_BYTES:
                raise too_large(added_bytes)
            array = pa.nulls(block.num_rows, field.type)
        elif _common_type(field.type, array.type) != field.type:
            raise DataError(
                f"column {field.name!r} was {field.type} when this stream began, and is "
                f"{array.type} now; open a new stream"
            )
        arrays.append(array if array.type == field.type else _cast(array, field.type))
    return arrays


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast an array. pyarrow's own cast cannot decode the dictionary of views that Polars makes."""
    if pa.types.is_dictionary(array.type) and not pa.types.is_dictionary(kind):
        array = array.dictionary.cast(without_views(kind)).take(array.indices)
    return array.cast(kind)
