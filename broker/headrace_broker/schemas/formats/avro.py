"""Avro schemas. Apache's `avro` package parses them, and applies the rules of schema resolution.

Two texts are the same schema if they differ only in spacing, the order of keys, or how they spell
names and primitive types. `doc`, defaults and other properties do count.
"""

import warnings
from typing import Any, cast

from headrace.errors import DataError, importing_extra
from headrace_broker.schemas.formats.sources import Parsed, Source, digest_of, dump_json, load_json

with importing_extra("the registry's Avro", extra="avro", avro="avro"):
    from avro import compatibility, schema
    from avro.errors import AvroException, AvroRuntimeException
    from avro.name import Names

_PRIMITIVES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "int": (int,),
    "long": (int,),
    "float": (int, float, str),  # "NaN" and the infinities are strings.
    "double": (int, float, str),
    "bytes": (str,),
    "string": (str,),
}
"""The primitive types, and the JSON values that each may have as a default."""
_COMPOUNDS = {"fixed": (str,), "enum": (str,), "array": (list,), "map": (dict,), "record": (dict,)}
_NAMED = ("record", "error", "enum", "fixed")
_INCOMPATIBLE = compatibility.SchemaCompatibilityType.incompatible


def parse(source: Source, *, normalize: bool) -> Parsed:
    _load(source)
    document = load_json(source.text)
    canonical = dump_json(_with_full_names(document, ""), sort_keys=True)
    return Parsed(dump_json(document, sort_keys=normalize), digest_of(canonical.encode()))


def problems(*, reader: Source, writer: Source, is_lenient: bool) -> list[str]:
    checker = _Checker()  # type: ignore[no-untyped-call]
    try:
        result = checker.get_compatibility(_load(reader), _load(writer))
    except AvroRuntimeException as error:
        return [f"the registry cannot prove that the types match ({error})"]
    return sorted(result.messages) if result.compatibility is _INCOMPATIBLE else []


def _load(source: Source) -> schema.Schema:
    names = Names()
    # One schema may be referred to under several names, and Avro lets it be defined only once.
    for text in dict.fromkeys(each.text for each in source.imports):
        _define(text, names)
    return _define(source.text, names)


def _define(text: str, names: Names) -> schema.Schema:
    document = load_json(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # About logical types that it does not know.
            return schema.make_avsc_object(_with_full_names(document, ""), names)
    # The package checks only some of the JSON's types before it uses them.
    except (AvroException, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"it is not Avro ({cause}); correct it, or give its true type") from None


def _with_full_names(node: Any, namespace: str) -> Any:
    """Return a schema with every name and alias qualified, and primitive types as plain strings."""
    if isinstance(node, str):
        return node if node in _PRIMITIVES else _qualified(node, namespace)
    if isinstance(node, list):
        return [_with_full_names(each, namespace) for each in node]
    kind = node["type"]
    if kind in ("array", "map"):
        inner = "items" if kind == "array" else "values"
        return node | {inner: _with_full_names(node[inner], namespace)}
    if kind not in _NAMED:
        is_primitive = isinstance(kind, str) and kind in _PRIMITIVES
        return node if is_primitive and len(node) > 1 else _with_full_names(kind, namespace)
    named: dict[str, Any] = dict(node)
    named["name"] = _qualified(node["name"], named.pop("namespace", namespace) or "")
    namespace = named["name"].rpartition(".")[0]
    if not namespace:
        named["namespace"] = ""  # Otherwise the package would give it the enclosing one.
    if "aliases" in node:
        named["aliases"] = [_qualified(each, namespace) for each in node["aliases"]]
    if kind in ("record", "error"):
        named["fields"] = [
            field | {"type": _with_full_names(field["type"], namespace)} for field in node["fields"]
        ]
    return named


def _qualified(name: str, namespace: str) -> str:
    return name if "." in name or not namespace else f"{namespace}.{name}"


class _Checker(compatibility.ReaderWriterCompatibilityChecker):
    """Apache's checker, with messages that name the field, and two rules that it leaves out.

    Decimals match only in the same precision and scale, and a default must be of its field's type.
    """

    def calculate_compatibility(
        self, reader: schema.Schema, writer: schema.Schema, location: list[str]
    ) -> compatibility.SchemaCompatibilityResult:
        if (read := _decimal(reader)) and (written := _decimal(writer)) and read != written:
            return _failure({f"decimal{written} cannot be read as decimal{read}"})
        if isinstance(reader, schema.UnionSchema):
            return self._check_union(reader, writer)
        return super().calculate_compatibility(reader, writer, location)

    def _check_union(
        self, reader: schema.UnionSchema, writer: schema.Schema
    ) -> compatibility.SchemaCompatibilityResult:
        messages: set[str] = set()
        for written in writer.schemas if isinstance(writer, schema.UnionSchema) else [writer]:
            results = {
                _name(read): self.get_compatibility(read, written) for read in reader.schemas
            }
            # A reader takes the branch of the same name if it has one, whatever the others allow.
            if own := results.get(_name(written)):
                messages |= own.messages
            elif all(each.compatibility is _INCOMPATIBLE for each in results.values()):
                messages.add(f"the reader's union has no branch for {_name(written)}")
        return _failure(messages) if messages else compatibility.CompatibleResult

    def check_reader_writer_record_fields(
        self, reader: schema.RecordSchema, writer: schema.RecordSchema, location: list[str]
    ) -> compatibility.SchemaCompatibilityResult:
        messages: set[str] = set()
        for field in cast(list[schema.Field], reader.fields):
            name = f"field {reader.name}.{field.name}"
            if written := compatibility.lookup_writer_field(writer, field):
                found = self.get_compatibility(field.type, written.type).messages
                messages |= {m if m.startswith("field ") else f"{name}: {m}" for m in found}
            elif not field.has_default:
                messages.add(f"{name} is not in those records, and has no default")
            elif not _is_value_of(field.type, field.default):
                messages.add(f"{name} is not in those records, and its default is of another type")
        return _failure(messages) if messages else compatibility.CompatibleResult


def _failure(messages: set[str]) -> compatibility.SchemaCompatibilityResult:
    return compatibility.SchemaCompatibilityResult(_INCOMPATIBLE, messages=messages)


def _name(node: schema.Schema) -> str:
    return str(node.fullname if isinstance(node, schema.NamedSchema) else node.type)


def _decimal(node: schema.Schema) -> tuple[object, object] | None:
    is_decimal = node.props.get("logicalType") == "decimal"
    return (node.props.get("precision"), node.props.get("scale") or 0) if is_decimal else None


def _is_value_of(node: Any, value: Any) -> bool:
    """Say whether a default, as JSON, is a value of a type."""
    if node.type == "union":
        return any(_is_value_of(each, value) for each in node.schemas)
    if type(value) not in (_PRIMITIVES | _COMPOUNDS).get(node.type, ()):
        return False
    if node.type == "enum":
        return value in node.symbols
    if node.type == "array":
        return all(_is_value_of(node.items, each) for each in value)
    if node.type == "map":
        return all(_is_value_of(node.values, each) for each in value.values())
    return node.type != "record" or all(
        _is_value_of(field.type, value[field.name]) if field.name in value else field.has_default
        for field in node.fields
    )
