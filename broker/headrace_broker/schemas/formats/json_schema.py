"""JSON Schemas, from draft 4 to 2020-12. `json_subset.py` decides their compatibility.

A schema is parsed to a graph of `Subschema`s, whose keywords mean the same in every draft. Two
texts are the same schema if they differ only in spacing or, when normalized, in the order of keys.

Nothing is fetched. A `$ref` must point into the schema or one of its references. One that names
some other URL is kept as a constraint about which nothing is known.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from headrace.errors import DataError
from headrace_broker.schemas.formats import json_subset
from headrace_broker.schemas.formats.json_subset import TYPES, Subschema
from headrace_broker.schemas.formats.sources import Parsed, Source, digest_of, dump_json, load_json

_ONE = (
    *("additionalProperties", "additionalItems", "items", "contains", "propertyNames"),
    *("not", "if", "then", "else", "unevaluatedProperties", "unevaluatedItems"),
)
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
"""The keywords that hold one schema, a list of them, and an object of them."""
_DEFINITIONS = ("definitions", "$defs")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_type(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_names(names) and set(names) <= TYPES.keys()


_PLAIN: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "required": _is_names,
    "uniqueItems": lambda value: isinstance(value, bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "dependentRequired": lambda v: isinstance(v, dict) and all(map(_is_names, v.values())),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **{
        f"{end}{what}": lambda value: _is_number(value) and value >= 0
        for end in ("min", "max")
        for what in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(
        (
            "pattern",
            "format",
            "contentEncoding",
            "contentMediaType",
            "$dynamicRef",
            "$recursiveRef",
        ),
        lambda value: isinstance(value, str),
    ),
}
"""The other keywords that constrain a value, each with a test of its own value's form."""

_SINCE_2020 = {"prefixItems", "$dynamicRef"}
_SINCE_2019 = _SINCE_2020 | {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"),
    *("unevaluatedProperties", "unevaluatedItems"),
}
_SINCE_7 = _SINCE_2019 | {"if", "then", "else"}
_IGNORED = {
    "draft-04": _SINCE_7 | {"const", "contains", "propertyNames"},
    "draft-06": _SINCE_7,
    "draft-07": _SINCE_2019,
    "2019-09": _SINCE_2020 | {"dependencies"},
    "2020-12": {"dependencies", "additionalItems"},
}
"""What each draft's validators ignore. A schema that names no draft has every keyword."""


def parse(source: Source, *, normalize: bool) -> Parsed:
    _load(source)
    text = dump_json(load_json(source.text), sort_keys=normalize)
    return Parsed(text, digest_of(text.encode()))


def problems(*, reader: Source, writer: Source, is_lenient: bool) -> list[str]:
    return json_subset.problems(reader=_load(reader), writer=_load(writer), is_lenient=is_lenient)


def _load(source: Source) -> Subschema:
    graph = _Graph()
    try:
        for each in source.imports:
            graph.add_document(load_json(each.text), each.name)
        root = graph.add_document(load_json(source.text), "")
        graph.link()
    except DataError:
        raise
    except ValueError as error:  # From a malformed URL.
        raise _invalid(str(error)) from None
    return root


class _Graph:
    """Turns documents into nodes, and then points each `$ref` at its node."""

    def __init__(self) -> None:
        self._nodes: dict[int, Subschema] = {}
        """The nodes so far, by the identity of their JSON objects."""
        self._documents: list[Any] = []
        """Keeps those objects alive, and so their identities distinct."""
        self._places: dict[str, tuple[Any, str, str]] = {}
        """Each document, `$id` and anchor by its URI: its JSON, its base URI and its draft."""
        self._unlinked: list[tuple[Subschema, str, str]] = []

    def add_document(self, document: Any, name: str) -> Subschema:
        declared = str(document.get("$schema")) if isinstance(document, dict) else ""
        draft = next((each for each in _IGNORED if each in declared), "")
        self._documents.append(document)
        self._places[name] = document, name, draft
        return self._node(document, name, draft)

    def link(self) -> None:
        while self._unlinked:
            node, reference, base = self._unlinked.pop()
            if found := self._find(reference, base):
                node.keywords["$ref"] = self._node(*found)
            elif urlsplit(reference).scheme:
                node.keywords[json_subset.REMOTE] = reference
            else:
                raise DataError(
                    f"its $ref {reference!r} leads nowhere; correct it, or its references"
                )

    def _find(self, reference: str, base: str) -> tuple[Any, str, str] | None:
        address, fragment = urldefrag(reference)
        for uri in (urljoin(base, address) if address else base, address):
            if fragment and not fragment.startswith("/"):
                if found := self._places.get(f"{uri}#{fragment}"):
                    return found
            elif found := self._places.get(uri):
                value, base, draft = found
                try:
                    for step in unquote(fragment).split("/")[1:]:
                        base = _base_of(value, base)
                        key = step.replace("~1", "/").replace("~0", "~")
                        value = value[int(key) if isinstance(value, list) else key]
                except (LookupError, TypeError, ValueError):
                    return None
                return value, base, draft
        return None

    def _node(self, schema: Any, base: str, draft: str) -> Subschema:
        if isinstance(schema, bool):
            return json_subset.ANYTHING if schema else json_subset.NOTHING
        if not isinstance(schema, dict):
            raise _invalid(f"{dump_json(schema)} stands where a schema should")
        if id(schema) in self._nodes:
            return self._nodes[id(schema)]
        self._nodes[id(schema)] = node = Subschema({})
        outer, base = base, _base_of(schema, base)
        if base != outer:
            self._places[base] = schema, outer, draft
        for anchor in (schema.get("$anchor"), _id_of(schema).partition("#")[2]):
            if anchor:
                self._places[f"{base}#{anchor}"] = schema, outer, draft
        keywords = self._keywords(_modernized(schema, draft), base, draft)
        if "$ref" not in schema:
            node.keywords = keywords
        elif not isinstance(schema["$ref"], str):
            raise _invalid("its $ref is not a string")
        else:
            self._unlinked.append((node, schema["$ref"], base))
            # Up to draft 7, the keywords beside a `$ref` are ignored.
            node.keywords = {} if draft.startswith("draft") else keywords
            node.is_doubtful = not draft and bool(keywords)
        return node

    def _keywords(self, schema: dict[str, Any], base: str, draft: str) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for key, value in schema.items():
            if key in _ONE:
                keywords[key] = self._node(value, base, draft)
            elif key in _LISTED and isinstance(value, list):
                keywords[key] = [self._node(each, base, draft) for each in value]
            elif key in (*_NAMED, *_DEFINITIONS) and isinstance(value, dict):
                keywords[key] = {name: self._node(v, base, draft) for name, v in value.items()}
            elif key in _PLAIN and _PLAIN[key](value):
                keywords[key] = value
            elif key in (*_LISTED, *_NAMED, *_PLAIN):
                raise _invalid(f"{key} cannot be {dump_json(value)}")
        return {key: value for key, value in keywords.items() if key not in _DEFINITIONS}


def _modernized(schema: dict[str, Any], draft: str) -> dict[str, Any]:
    """Return a schema's own keywords as draft 2020-12 would have them."""
    schema = {key: value for key, value in schema.items() if key not in _IGNORED.get(draft, ())}
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": rest}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # As draft 3 had it, which no validator now reads.
        del schema["required"]
    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        for name, value in dependencies.items():
            key = "dependentRequired" if isinstance(value, list) else "dependentSchemas"
            if isinstance(others := schema.get(key, {}), dict):
                schema[key] = others | {name: value}
    return schema


def _id_of(schema: Any) -> str:
    found = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    is_old = isinstance(found, str) and "$id" not in schema
    # Draft 4's `id` is taken only if it looks like a URI, since later drafts leave that name free.
    return found if isinstance(found, str) and (not is_old or set(found) & set(":#")) else ""


def _base_of(schema: Any, base: str) -> str:
    address = urldefrag(_id_of(schema)).url
    return urljoin(base, address) if address else base


def _invalid(cause: str) -> DataError:
    return DataError(f"it is not a JSON Schema ({cause}); correct it, or give its true type")
