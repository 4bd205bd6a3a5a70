"""Dotted names, such as `ctx.os`, which reach a field of a struct or a key of a map."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc


class Path(NamedTuple):
    """Where a name leads in a schema."""

    column: str
    steps: tuple[str, ...]
    type: pa.DataType

    def follow(self, array: pa.Array) -> pa.Array:
        """Return the nested values, given the column. They are null where any parent is."""
        for step in self.steps:
            if pa.types.is_map(array.type):
                array = pc.map_lookup(array, pa.scalar(step, array.type.key_type), "last")
            else:
                array = pc.struct_field(array, [array.type.get_field_index(step)])
        return array


def find_path(schema: pa.Schema, name: str) -> Path | None:
    """Resolve a name. A field whose own name has dots is preferred to a nested one."""
    if (index := schema.get_field_index(name)) >= 0:
        return Path(name, (), schema.field(index).type)
    if found := _find(pa.struct(schema), name):
        return Path(found[0][0], found[0][1:], found[1])
    return None


def _find(kind: pa.DataType, name: str) -> tuple[tuple[str, ...], pa.DataType] | None:
    if pa.types.is_map(kind):
        if kind.key_type not in (pa.string(), pa.large_string()):
            return None
        key, _, rest = name.partition(".")
        if rest and (found := _find(kind.item_type, rest)):
            return (key, *found[0]), found[1]
        return (name,), kind.item_type
    if not pa.types.is_struct(kind):
        return None
    key = name
    while True:
        if (index := kind.get_field_index(key)) >= 0:
            if key == name:
                return (key,), kind[index].type
            if found := _find(kind[index].type, name[len(key) + 1 :]):
                return (key, *found[0]), found[1]
        key, dot, _ = key.rpartition(".")
        if not dot:
            return None


def dotted_names(fields: pa.Schema | pa.StructType, prefix: str = "") -> list[str]:
    """Return the names of some fields and of all the struct fields within them."""
    names = [prefix + field.name for field in fields]
    for field in fields:
        if pa.types.is_struct(field.type):
            names += dotted_names(field.type, f"{prefix}{field.name}.")
    return names
