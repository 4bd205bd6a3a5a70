"""Gives the records of several schema versions, and of several event types, one Arrow schema.

Each format resolves a writer's schema against the newest version of the same event type, by its own
rules, into a `Plan`. The plans' columns are then merged by name, and each decoded batch is widened
to the merged columns.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
from pyarrow import types

from headrace.connection.feed import WriterSchema
from headrace.decoding.assembly import Conversion, Source
from headrace.decoding.writers import RETIRED
from headrace.errors import DataError

FieldPath = tuple[str, ...]
"""The names that lead from a row to a nested field."""

_CACHED_PLANS = 256


class Plan(NamedTuple):
    """How to decode the records of one writer's schema."""

    rows: Conversion[pa.LargeBinaryArray]
    """Gives a struct with a field for each column, made by `column`."""
    unknown: Sequence[str]
    """The dotted names of the writer's fields that are left out."""


class Mismatch(Exception):
    """A field has two types, and a value of the first cannot be read as the second."""

    def __init__(self, path: FieldPath, first: object, second: object) -> None:
        self.path, self._first, self._second = path, first, second

    def between(self, first_id: str, second_id: str) -> DataError:
        return DataError(
            f"field {'.'.join(self.path)!r} is {self._first} in schema {first_id} but "
            f"{self._second} in schema {second_id}; read their records apart, with `since` and "
            "`until`, or decode them with a function"
        )


class PlannedDecoder:
    """A `SchemaDecoder` for any format that can make a plan for each writer."""

    def __init__(
        self, versions: Sequence[WriterSchema], plan: Callable[[WriterSchema], Plan]
    ) -> None:
        self._plan = lru_cache(_CACHED_PLANS)(plan)
        self._fitted_plan = lru_cache(_CACHED_PLANS)(self._fit)
        plans = [(each.id, self._plan(each)) for each in versions]
        self._type = merge_columns([(id_, plan.rows.type) for id_, plan in plans])
        self._ids = {field.name: id_ for id_, plan in plans for field in plan.rows.type}
        self.schema = pa.schema(self._type)

    def decode(self, writer: WriterSchema, bodies: pa.LargeBinaryArray) -> pa.RecordBatch:
        rows = self._fitted_plan(writer).rows
        try:
            return pa.RecordBatch.from_struct_array(rows(bodies, len(bodies)))
        except (ValueError, pa.ArrowCapacityError) as error:
            raise ValueError(f"it cannot be read with schema {writer.id}: {error}") from None

    def unknown_fields(self, writer: WriterSchema) -> list[str]:
        return list(dict.fromkeys(self._fitted_plan(writer).unknown))

    def _fit(self, writer: WriterSchema) -> Plan:
        plan = self._plan(writer)
        try:
            rows, unknown = fit(plan.rows, self._type)
        except Mismatch as error:
            raise error.between(writer.id, self._ids[error.path[0]]) from None
        return Plan(rows, [*plan.unknown, *unknown])


def column(name: str, kind: pa.DataType, *, retired: bool) -> pa.Field:
    return pa.field(name, kind, metadata={RETIRED: b"true"} if retired else None)


def merge_columns(rows: Sequence[tuple[str, pa.StructType]]) -> pa.StructType:
    """Merge the columns of several schemas, given with their ids. Retired columns come last.

    Raises `DataError` if a column's types conflict, unless the one that does not fit is retired.
    """
    fields = [(id_, field) for id_, kind in rows for field in kind]
    merged: dict[str, tuple[str, pa.Field]] = {}
    for id_, field in sorted(fields, key=lambda each: _is_retired(each[1])):
        first_id, first = merged.setdefault(field.name, (id_, field))
        try:
            kind = common_type(first.type, field.type, (field.name,))
        except Mismatch as error:
            if not _is_retired(field):
                raise error.between(first_id, id_) from None
        else:
            merged[field.name] = first_id, first.with_type(kind)
    return pa.struct([field for _, field in merged.values()])


def common_type(first: pa.DataType, second: pa.DataType, path: FieldPath) -> pa.DataType:
    """Return a type that holds the values of both. Raises `Mismatch` if there is none."""
    if first == second:
        return first
    if types.is_struct(first) and types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            known = fields.get(field.name, field.type)
            fields[field.name] = common_type(known, field.type, (*path, field.name))
        return pa.struct(fields)
    if types.is_map(first) and types.is_map(second):
        keys = common_type(first.key_type, second.key_type, path)
        return pa.map_(keys, common_type(first.item_type, second.item_type, path))
    if types.is_list(first) and types.is_list(second):
        return pa.list_(common_type(first.value_type, second.value_type, path))
    try:
        schemas = [pa.schema({"": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        raise Mismatch(path, first, second) from None


def fit(rows: Conversion[Source], kind: pa.StructType) -> tuple[Conversion[Source], list[str]]:
    """Widen rows to merged columns. Also return the dotted names of fields that these lack.

    Raises `Mismatch` if a column that is not retired is too narrow.
    """
    unknown: list[str] = []
    kept: set[str] = set()
    for field in rows.type:
        try:
            unknown += _left_out(pa.struct([field]), kind, ())
            kept.add(field.name)
        except Mismatch:
            if not _is_retired(field):
                raise
            unknown.append(field.name)

    def make(source: Source, length: int) -> pa.Array:
        return _widen_struct(rows(source, length), kind, kept)

    return rows if rows.type.equals(kind, check_metadata=True) else Conversion(kind, make), unknown


def widen(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast to a wider type, matching structs' fields by name. Raises if a value would change."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if types.is_struct(kind):
        return _widen_struct(values, kind, {field.name for field in values.type})
    if types.is_list(kind) or types.is_map(kind):
        items = [widen(values.values, kind.field(0).type)]
        buffers = values.buffers()[:2]
        return pa.Array.from_buffers(kind, len(values), buffers, -1, values.offset, items)
    return values.cast(kind)


def _widen_struct(values: pa.StructArray, kind: pa.StructType, kept: set[str]) -> pa.Array:
    columns = [
        widen(values.field(field.name), field.type)
        if field.name in kept
        else pa.nulls(len(values), field.type)
        for field in kind
    ]
    valid = values.is_valid().buffers()[1] if values.null_count else None
    return pa.Array.from_buffers(kind, len(values), [valid], children=columns)


def _left_out(have: pa.DataType, want: pa.DataType, path: FieldPath) -> Iterator[str]:
    """Yield the fields that `widen` would drop. Raises `Mismatch` if it would narrow a type."""
    if types.is_struct(have) and types.is_struct(want):
        for field in have:
            if (index := want.get_field_index(field.name)) < 0:
                yield ".".join((*path, field.name))
            else:
                yield from _left_out(field.type, want.field(index).type, (*path, field.name))
    elif types.is_map(have) and types.is_map(want):
        yield from _left_out(have.key_type, want.key_type, path)
        yield from _left_out(have.item_type, want.item_type, path)
    elif types.is_list(have) and types.is_list(want):
        yield from _left_out(have.value_type, want.value_type, path)
    elif common_type(have, want, path) != want:
        raise Mismatch(path, have, want)


def _is_retired(field: pa.Field) -> bool:
    return RETIRED in (field.metadata or ())
