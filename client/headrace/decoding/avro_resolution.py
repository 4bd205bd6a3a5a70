"""Avro's schema resolution: how the values of a writer's type become those of a reader's.

It follows the specification, with these differences:

- A field that the writer lacks and the reader has no default for is null.
- A symbol that the reader lacks and has no default for is kept.
- A writer's aliases count too, since a following stream reads versions that are newer than its own.
- A writer's null is null, even if the reader's type has no null branch.
- A union's branch of the writer's own type is preferred to an earlier promotion, as in Java.
- Where both sides have a logical type, the value is converted, and its type is the more precise.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from headrace.decoding import assembly
from headrace.decoding.assembly import Conversion, Words
from headrace.decoding.avro_schema import TOO_DEEP, Field, Type
from headrace.decoding.avro_values import Scan, Scanner, encode_default, plain_type, primitives
from headrace.decoding.versions import FieldPath, Mismatch, column, common_type, widen

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_VALUELESS = ("null", TOO_DEEP)


class Resolver:
    """Makes conversions, and raises `Mismatch` for types that Avro cannot resolve."""

    def __init__(self) -> None:
        self.unknown: list[str] = []
        """The dotted names of the writer's fields that the conversions leave out."""

    def record(self, writer: Type, reader: Type, path: FieldPath) -> Conversion[Scan]:
        """Convert a record to a struct, whatever the two records' names."""
        sources = match_fields(writer, reader)
        fields, columns, used = [], [], set()
        for field in reader.fields:
            source, inner = sources.get(field.name), (*path, field.name)
            if source is None:
                if field.retired:
                    continue
                values = _default(field, inner)
            else:
                try:
                    values = self.resolve(source.type, field.type, inner)
                except Mismatch:
                    if field.retired:
                        continue
                    raise
                used.add(source.name)
            fields.append(column(field.name, values.type, retired=field.retired))
            columns.append(values)
        self.unknown += [".".join((*path, f.name)) for f in writer.fields if f.name not in used]
        kind = pa.struct(fields)

        def make(scan: Scan, length: int) -> pa.Array:
            return assembly.struct_array(kind, [each(scan, length) for each in columns], length)

        return Conversion(kind, make)

    def resolve(self, writer: Type, reader: Type, path: FieldPath) -> Conversion[Scan]:
        if "union" in (writer.kind, reader.kind) or writer.kind in _VALUELESS:
            return self._union(writer, reader, path)
        if _match(writer, [reader]) is None:
            raise Mismatch(path, writer, reader)
        match writer.kind:
            case "record":
                rows = self.record(writer, reader, path)
                return rows if reader.fields else assembly.all_true()
            case "array":
                return _array(writer, self.resolve(writer.members[0], reader.members[0], path))
            case "map":
                return _map(writer, self.resolve(writer.members[1], reader.members[1], path))
            case "enum":
                return _enum(writer, reader)
        return _primitive(writer, reader, path)

    def _union(self, writer: Type, reader: Type, path: FieldPath) -> Conversion[Scan]:
        """Convert to the reader's one branch besides null, or to a struct of its branches."""
        targets = [each for each in _branches(reader) if each.kind != "null"]
        sources: dict[Type, dict[int, Conversion[Scan]]] = {each: {} for each in targets}
        unreadable: dict[int, Type] = {}
        for index, branch in enumerate(_branches(writer)):
            if branch.kind in _VALUELESS:
                continue
            if target := _match(branch, targets):
                sources[target][index] = self.resolve(branch, target, path)
            else:
                unreadable[index] = branch
        if unreadable and not any(sources.values()):
            raise Mismatch(path, writer, reader)
        kinds = [_branch_type(each, sources[each].values(), path) for each in targets]
        if len(targets) > 1:
            kind = pa.struct(zip(_branch_names(targets), kinds, strict=True))
        else:
            kind = kinds[0] if kinds else pa.null()
        has_value = np.array([each.kind != "null" for each in _branches(writer)])

        def make(scan: Scan, length: int) -> pa.Array:
            choices = scan.words(writer) if writer.kind == "union" else np.zeros(length, np.int64)
            for index, branch in unreadable.items():
                if (choices == index).any():
                    raise ValueError(
                        f"{'.'.join(path)!r} is {branch}, but its type is now {reader}"
                    )
            columns = [
                choose(each, sources[target], scan, choices)
                for each, target in zip(kinds, targets, strict=True)
            ]
            if len(columns) <= 1:
                return columns[0] if columns else pa.nulls(length)
            valid = pa.py_buffer(np.packbits(has_value[choices], bitorder="little"))
            return pa.Array.from_buffers(kind, length, [valid], children=columns)

        return Conversion(kind, make)


def choose(
    kind: pa.DataType, branches: dict[int, Conversion[Scan]], scan: Scan, choices: Words
) -> pa.Array:
    """Return the values of some of a union's branches, with null where another was chosen."""
    pieces = {
        index: widen(values(scan, int(np.count_nonzero(choices == index))), kind)
        for index, values in branches.items()
    }
    return assembly.interleave(kind, pieces, choices)


def match_fields(writer: Type, reader: Type) -> dict[str, Field]:
    """Return the writer's field for each of the reader's that has one, by name or else by alias."""
    written = {field.name: field for field in writer.fields}
    # An alias never takes a field that the reader still has under its own name.
    renamed = written.keys() - {field.name for field in reader.fields if not field.retired}
    new_names = {old: [f.name] for f in writer.fields if f.name in renamed for old in f.aliases}
    sources = {}
    for field in reader.fields:
        names = [field.name, *(alias for alias in field.aliases if alias in renamed)]
        names += new_names.get(field.name, ())
        if found := [written[name] for name in names if name in written]:
            sources[field.name] = found[0]
    return sources


def _branches(kind: Type) -> Sequence[Type]:
    return kind.members if kind.kind == "union" else [kind]


def _branch_names(branches: list[Type]) -> list[str]:
    """Name branches without dots, which would read as nesting in a column's name."""
    short = [each.short_name or each.kind for each in branches]
    counts = Counter(short)
    return [
        name if counts[name] == 1 else each.name.replace(".", "_") or each.kind
        for name, each in zip(short, branches, strict=True)
    ]


def _match(writer: Type, candidates: Sequence[Type]) -> Type | None:
    """Return the reader's type that suits a writer's best, without looking inside either."""
    alike = [each for each in candidates if (each.kind, each.size) == (writer.kind, writer.size)]
    matches = (
        *(each for each in alike if each.name == writer.name),
        *(each for each in alike if writer.name in each.aliases),
        *(
            each
            for each in alike
            if writer.short_name in (name.rpartition(".")[2] for name in (each.name, *each.aliases))
        ),
        *(each for each in candidates if each.kind in _PROMOTIONS.get(writer.kind, ())),
    )
    return matches[0] if matches else None


def _itself(kind: Type) -> Conversion[Scan]:
    return Resolver().resolve(kind, kind, ())


def _branch_type(
    branch: Type, sources: Collection[Conversion[Scan]], path: FieldPath
) -> pa.DataType:
    """Return the type of a reader's branch, which holds the values of some of the writer's."""
    if not sources:
        return pa.null() if branch.kind in _VALUELESS else _itself(branch).type
    return reduce(partial(common_type, path=path), (each.type for each in sources))


def _default(field: Field, path: FieldPath) -> Conversion[Scan]:
    values = _itself(field.type)
    if field.default is None:
        return Conversion(values.type, lambda _, length: pa.nulls(length, values.type))
    try:
        encoded = pa.array([encode_default(field.type, field.default)], pa.large_binary())
        default = values(Scanner(field.type).scan(encoded), 1)
    except (ValueError, OverflowError):
        raise Mismatch(path, "absent", f"{field.type} with an invalid default") from None
    return Conversion(
        values.type,
        lambda _, length: assembly.take(default, np.zeros(length, np.int64)),
        value_bytes=default.nbytes,
    )


def _primitive(writer: Type, reader: Type, path: FieldPath) -> Conversion[Scan]:
    if writer.logical is None or reader.logical is None:
        kind = written = plain_type(reader) if reader.logical is None else reader.logical
    else:
        kind, written = common_type(writer.logical, reader.logical, path), writer.logical
    return Conversion(kind, lambda scan, _: widen(primitives(scan, writer, written), kind))


def _enum(writer: Type, reader: Type) -> Conversion[Scan]:
    known = set(reader.symbols)
    names = [each if each in known else reader.default_symbol or each for each in writer.symbols]
    symbols = pa.array(names, pa.string())
    return Conversion(
        pa.string(),
        lambda scan, _: assembly.take(symbols, scan.words(writer)),
        value_bytes=max(map(len, names), default=0),
    )


def _array(writer: Type, items: Conversion[Scan]) -> Conversion[Scan]:
    kind = pa.list_(items.type)

    def make(scan: Scan, _: int) -> pa.Array:
        offsets = assembly.offsets_of(scan.words(writer))
        return assembly.list_array(kind, offsets, items(scan, int(offsets[-1])))

    return Conversion(kind, make)


def _map(writer: Type, items: Conversion[Scan]) -> Conversion[Scan]:
    keys, kind = _itself(writer.members[0]), pa.map_(pa.string(), items.type)

    def make(scan: Scan, _: int) -> pa.Array:
        offsets = assembly.offsets_of(scan.words(writer))
        count = int(offsets[-1])
        return assembly.map_array(kind, offsets, keys(scan, count), items(scan, count))

    return Conversion(kind, make)
