"""Parses an Avro schema into a tree, in which a named type is written out wherever it is used."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from headrace.connection.feed import WriterSchema
from headrace.decoding.assembly import MAX_RECURSION, MAX_TYPES
from headrace.errors import DataError
from headrace.tables.declared_sizes import MAX_DEPTH

_T = TypeVar("_T")

TOO_DEEP = "too deep"
"""The kind of type that stands where a recursive record is cut off."""

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_LOGICAL_TYPES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{("long", f"timestamp-{name}"): pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{("long", f"local-timestamp-{name}"): pa.timestamp(unit) for name, unit in _UNITS.items()},
}


class Field(NamedTuple):
    name: str
    type: "Type"
    aliases: Sequence[str] = ()
    default: Any = None
    """As JSON. A field with no default is filled with null, so the two need not be told apart."""
    retired: bool = False


@dataclass(frozen=True, eq=False)
class Type:
    """One place in a schema. Types compare by identity, so each can have its own scanned vector."""

    kind: str
    """Avro's name for the kind of type, "union", or `TOO_DEEP`."""
    name: str = ""
    """A named type's full name. Its `aliases` are full names too."""
    aliases: Sequence[str] = ()
    fields: Sequence[Field] = ()
    members: Sequence["Type"] = ()
    """A union's branches, an array's items, or a map's keys and values."""
    symbols: Sequence[str] = ()
    default_symbol: str | None = None
    size: int = 0
    logical: pa.DataType | None = None
    """The Arrow type of a logical type that is known and valid."""

    def __str__(self) -> str:
        if self.kind == "union":
            return f"[{', '.join(map(str, self.members))}]"
        size = f" of {self.size} bytes" if self.kind == "fixed" else ""
        return f"{self.kind} {self.name}{size}".strip()

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def children(self) -> Sequence["Type"]:
        return self.members or [field.type for field in self.fields]


def parse(schema: WriterSchema) -> Type:
    """Parse a schema and its imports. Raises `DataError` if one is invalid, or exceeds a limit."""
    parser = _Parser()
    try:
        for each in schema.imports:
            parser.parse_text(each.text)
        return parser.parse_text(schema.text)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"schema {schema.id} cannot be read as Avro: {error}; check `decode`, or decode its "
            "records with a function"
        ) from None


class _Scope(NamedTuple):
    namespace: str = ""
    records: tuple[str, ...] = ()
    """The full names of the enclosing records."""
    depth: int = 0
    """How deep the Arrow type is nested here."""
    is_copy: bool = False
    """Whether this is within a use of a named type, rather than its definition."""

    def deeper(self, levels: int) -> "_Scope":
        if self.depth + levels > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        return self._replace(depth=self.depth + levels)


class _Parser:
    def __init__(self) -> None:
        self._definitions: dict[str, tuple[dict[str, Any], str]] = {}
        """By full name, each named type's JSON and the namespace that encloses it."""
        self._count = 0

    def parse_text(self, text: str) -> Type:
        self._count = 0
        return self._parse(json.loads(text), _Scope())

    def _parse(self, schema: Any, scope: _Scope) -> Type:
        self._count += 1
        if self._count > MAX_TYPES:
            raise ValueError(
                f"it has over {MAX_TYPES:,} types, with {max(scope.records, default='all')} "
                "written out"
            )
        match schema:
            case str() if schema in _PRIMITIVES:
                return Type(schema)
            case str():
                return self._reference(schema, scope)
            case list():
                return self._union(schema, scope)
            case {"type": "record" | "error" | "enum" | "fixed"}:
                return self._named(schema, scope)
            case {"type": "array", "items": items}:
                return Type("array", members=[self._parse(items, scope.deeper(1))])
            case {"type": "map", "values": values}:
                return Type("map", members=[Type("string"), self._parse(values, scope.deeper(2))])
            case {"type": kind} if kind in _PRIMITIVES:
                return Type(kind, logical=_logical_type(schema))
            case {"type": inner}:
                return self._parse(inner, scope)
        raise ValueError(f"{json.dumps(schema)[:80]} is not a type")

    def _reference(self, name: str, scope: _Scope) -> Type:
        found = self._definitions.get(_qualify(name, scope.namespace), self._definitions.get(name))
        if found is None:
            raise ValueError(f"the type {name!r} is not defined")
        return self._named(found[0], scope._replace(namespace=found[1], is_copy=True))

    def _union(self, schemas: list[Any], scope: _Scope) -> Type:
        is_struct = sum(each != "null" for each in schemas) > 1
        branches = [self._parse(each, scope.deeper(is_struct)) for each in schemas]
        if any(each.kind == "union" for each in branches):
            raise ValueError("a union holds a union")
        _check_distinct([each.name or each.kind for each in branches], "a union")
        return Type("union", members=branches)

    def _named(self, schema: dict[str, Any], scope: _Scope) -> Type:
        stated = schema.get("namespace")
        name = _qualify(_get(schema, "name", str), scope.namespace if stated is None else stated)
        if not scope.is_copy or name not in self._definitions:
            self._definitions[name] = schema, scope.namespace
        namespace = name.rpartition(".")[0]
        aliases = [_qualify(each, namespace) for each in _names(schema, "aliases")]
        named = Type(schema["type"], name, aliases)
        if named.kind == "enum":
            symbols, default = _names(schema, "symbols"), schema.get("default")
            default = default if default in symbols else None
            return replace(named, symbols=symbols, default_symbol=default)
        if named.kind == "fixed":
            if not 0 <= (size := _get(schema, "size", int)) < 2**28:
                raise ValueError(f"{name} has a size of {size}")
            return replace(named, size=size, logical=_logical_type(schema))
        if scope.records.count(name) == MAX_RECURSION:
            return replace(named, kind=TOO_DEEP)
        inner = scope.deeper(1)._replace(namespace=namespace, records=(*scope.records, name))
        fields = list(self._fields(_get(schema, "fields", list), inner))
        _check_distinct([field.name for field in fields], name)
        return replace(named, kind="record", fields=fields)

    def _fields(self, fields: list[Any], scope: _Scope) -> Iterator[Field]:
        for field in fields:
            name, kind = _get(field, "name", str), self._parse(_get(field, "type", object), scope)
            yield Field(name, kind, _names(field, "aliases"), field.get("default"))


def _logical_type(schema: dict[str, Any]) -> pa.DataType | None:
    """Return None for a logical type that is unknown or invalid, which Avro says to ignore."""
    match {"scale": 0, **schema}:
        case {"type": "fixed", "logicalType": "uuid", "size": 16}:
            return pa.string()
        case {
            "type": "bytes" | "fixed",
            "logicalType": "decimal",
            "precision": int(precision),
            "scale": int(scale),
        } if 1 <= precision <= 76 and 0 <= scale <= precision:
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
        case {"type": str(kind), "logicalType": str(name)}:
            return _LOGICAL_TYPES.get((kind, name))
    return None


def _qualify(name: str, namespace: str) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name.removeprefix(".")


def _get(schema: Any, key: str, kind: type[_T]) -> _T:
    if isinstance(schema, dict) and key in schema and isinstance(value := schema[key], kind):
        return value
    raise ValueError(f"{json.dumps(schema)[:80]} has no valid {key!r}")


def _names(schema: dict[str, Any], key: str) -> list[str]:
    names = schema.get(key) or []
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"the {key} of {schema['name']} are not a list of names")
    return names


def _check_distinct(names: list[str], owner: str) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"{owner} has two members of the same name")
