"""Turns the shape of some rows (`shapes.py`) into a schema, and compares later shapes with it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import pyarrow as pa

from headrace.decoding.shapes import (
    Conflict,
    Shape,
    is_exact_as_floats,
    is_struct,
    kind_of,
    needs_floats,
    partial_type,
    type_of,
)
from headrace.errors import DataError


def infer_schema(
    rows: Shape,
    *,
    wanted: Collection[str] | None = None,
    types: Mapping[str, pa.DataType],
    skips_strays: bool = False,
) -> pa.Schema:
    """Return the schema of some rows. Raises `Conflict`, or `DataError` if they are too varied.

    Only the fields that the `wanted` names reach are typed, so no other can conflict. A name may be
    dotted. `types` gives some top-level fields' types, in place of inference.
    """
    if rows.map_values:
        raise DataError("the rows have over 1,000 distinct fields, and each has few of them")
    return pa.schema(
        (key, types[key] if key in types else _wanted_type(field, (key,), within, skips_strays))
        for key, field, within in _wanted_fields(rows, wanted)
    )


def _wanted_fields(
    shape: Shape, wanted: Collection[str] | None
) -> Iterator[tuple[str, Shape, Collection[str] | None]]:
    """Yield each wanted field, with the names that are wanted within it, or None for all."""
    for key, field in shape.fields.items():
        if wanted is None or key in wanted:
            yield key, field, None
        elif within := [name[len(key) + 1 :] for name in wanted if name.startswith(f"{key}.")]:
            yield key, field, within


def _wanted_type(
    shape: Shape, path: tuple[str, ...], wanted: Collection[str] | None, skips_strays: bool
) -> pa.DataType:
    if wanted is None or not is_struct(shape):
        return type_of(shape, path, skips_strays=skips_strays)
    kind_of(shape, path, skips_strays=skips_strays)
    return pa.struct(
        (key, _wanted_type(field, (*path, key), within, skips_strays))
        for key, field, within in _wanted_fields(shape, wanted)
    )


def reaches_into_map(shape: Shape, wanted: Collection[str]) -> bool:
    """Say whether a name picks one key of a map, whose type the other keys should not decide."""
    inner = ((field, within) for _, field, within in _wanted_fields(shape, wanted) if within)
    return shape.map_values is not None or any(reaches_into_map(*each) for each in inner)


def all_fit(shape: Shape, kind: pa.DataType) -> bool:
    """Say whether every value of a shape, decoded in its own type, can be widened to `kind`."""
    if not shape.kinds:
        return True
    if len(shape.kinds) == 1 and (members := _members(shape, kind)) is not None:
        return all(all_fit(*pair) for pair in members)
    own = partial_type(shape)
    if own == pa.int64() and kind == pa.float64():
        return is_exact_as_floats(shape)
    return bool(own == kind and not kind.num_fields)


def _members(shape: Shape, kind: pa.DataType) -> list[tuple[Shape, pa.DataType]] | None:
    """Pair the shapes within a nested shape with their types, or return None if it is no `kind`."""
    if pa.types.is_struct(kind) and is_struct(shape):
        return [(shape.fields[each.name], each.type) for each in kind if each.name in shape.fields]
    if pa.types.is_map(kind) and (shape.map_values or is_struct(shape)):
        values = [shape.map_values] if shape.map_values else shape.fields.values()
        return [(each, kind.item_type) for each in values]
    if pa.types.is_list(kind) and shape.items:
        return [(shape.items, kind.value_type)]
    return None


def widen(kind: pa.DataType, shape: Shape, *, skips_strays: bool) -> pa.DataType:
    """Return a type with its nulls and integers widened to hold a later shape's values too.

    No field is added, and a type that conflicts with the shape is left as it is.
    """

    def widened(member: pa.DataType, shapes: Collection[Shape | None]) -> pa.DataType:
        for each in filter(None, shapes):
            member = widen(member, each, skips_strays=skips_strays)
        return member

    if pa.types.is_struct(kind):
        return pa.struct(f.with_type(widened(f.type, [shape.fields.get(f.name)])) for f in kind)
    if pa.types.is_map(kind):
        values = widened(kind.item_type, [shape.map_values, *shape.fields.values()])
        return kind if values == kind.item_type else pa.map_(kind.key_type, values)
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(widened(kind.value_type, [shape.items])))
    if kind == pa.null():
        with suppress(Conflict):
            return type_of(shape, (), skips_strays=skips_strays)
    return pa.float64() if kind == pa.int64() and needs_floats(shape) else kind


def unknown_fields(shape: Shape, kind: pa.DataType, prefix: str = "") -> Iterator[str]:
    """Yield the dotted names of a shape's fields that a type has no place for."""
    if pa.types.is_list(kind) and shape.items:
        yield from unknown_fields(shape.items, kind.value_type, prefix)
    elif pa.types.is_struct(kind):
        if shape.map_values:
            yield f"{prefix}*"
        for key, field in shape.fields.items():
            if (index := kind.get_field_index(key)) < 0:
                yield prefix + key
            else:
                yield from unknown_fields(field, kind[index].type, f"{prefix}{key}.")
