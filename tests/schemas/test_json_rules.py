"""Which JSON Schemas may follow which. A validator checks that nothing unsound passes."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from headrace.connection.feed import SchemaImport
from headrace.errors import DataError
from headrace_broker.schemas.formats import checks, json_schema
from headrace_broker.schemas.formats.sources import Source

STRING, INTEGER, NUMBER, NULL = ({"type": t} for t in ("string", "integer", "number", "null"))
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def opened(*required, **properties):
    return {"type": "object", "properties": properties, "required": required}


def closed(*required, **properties):
    return opened(*required, **properties) | {"additionalProperties": False}


def tree(value):
    return closed(value=value, children={"type": "array", "items": {"$ref": "#"}})


def event(kind, **properties):
    return closed("kind", kind={"const": kind}, **properties)


def problems(writer, reader, *, is_lenient=False):
    reader, writer = Source(json.dumps(reader)), Source(json.dumps(writer))
    return json_schema.problems(reader=reader, writer=writer, is_lenient=is_lenient)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (INTEGER, NUMBER),
        (STRING, {"type": ["string", "null"]}),
        (STRING, {"anyOf": [STRING, NULL]}),
        (STRING, {"oneOf": [NULL, STRING]}),
        (STRING, True),
        ({"enum": ["a"]}, {"enum": ["a", "b"]}),
        ({"enum": ["a", "bc"]}, STRING | {"maxLength": 2}),
        (NUMBER | {"minimum": 1}, NUMBER | {"exclusiveMinimum": 0}),
        (DRAFT_4 | {"maximum": 1, "exclusiveMaximum": True}, DRAFT_4 | {"maximum": 1}),
        (INTEGER | {"multipleOf": 4}, INTEGER | {"multipleOf": 2}),
        (STRING | {"pattern": "^a"}, STRING),
        (STRING | {"pattern": "^a", "maxLength": 3}, STRING | {"pattern": "^a"}),
        (closed(a=STRING), closed(a=STRING, b=INTEGER)),
        (closed(a=STRING), opened(a=STRING)),
        (opened(a=STRING, b=INTEGER), opened(a=STRING)),
        (opened("a", a=STRING), opened(a=STRING)),
        (opened(a=opened(b=INTEGER)), opened(a=opened(b=NUMBER))),
        ({"additionalProperties": INTEGER}, {"additionalProperties": NUMBER}),
        ({"patternProperties": {"^a": INTEGER}}, {"patternProperties": {"^a": NUMBER}}),
        ({"items": INTEGER, "minItems": 2}, {"items": NUMBER, "minItems": 1}),
        ({"items": [INTEGER], "additionalItems": False}, {"prefixItems": [NUMBER, STRING]}),
        (tree(INTEGER), tree(NUMBER)),
        ({"oneOf": [event("a"), event("b")]}, {"oneOf": [event("a", x=NULL), *map(event, "bc")]}),
        ({"allOf": [opened("a"), opened("b")]}, opened("a")),
        ({"not": STRING, "minimum": 2}, {"not": STRING | {"title": "Text"}, "minimum": 1}),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": INTEGER}},
            {"$ref": "#/definitions/b", "definitions": {"b": NUMBER}},
        ),
        (INTEGER, {"$ref": "#it", "$defs": {"a": NUMBER | {"$anchor": "it"}}}),
        (INTEGER | {"const": 1}, DRAFT_4 | INTEGER | {"const": 1}),
        (INTEGER, DRAFT_7 | INTEGER | {"$ref": "#/definitions/a", "definitions": {"a": NUMBER}}),
    ],
)
def test_a_schema_may_be_widened_and_not_narrowed(narrow, wide):
    assert not problems(narrow, wide)
    assert problems(wide, narrow)


def test_annotations_may_change():
    notes = {"title": "A", "description": "B", "default": 1, "examples": [1], "connect.index": 0}
    assert not problems(opened(a=INTEGER), opened(a=INTEGER | notes) | DRAFT_7 | {"$id": "urn:a"})


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (STRING | {"pattern": "^ab"}, STRING | {"pattern": "^a"}),
        (STRING, STRING | {"format": "email"}),
        (INTEGER, {"not": STRING}),
        (opened(), opened() | {"if": opened("a"), "then": opened("b")}),
        (opened(), opened() | {"dependencies": {"a": ["b"]}}),
        (INTEGER, {"oneOf": [INTEGER, NUMBER | {"minimum": 0}]}),
        (INTEGER, {"$ref": "https://schemas.example/a.json"}),
        (
            opened(a=NULL) | {"unevaluatedProperties": False},
            opened() | {"unevaluatedProperties": False},
        ),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(20)]}, INTEGER),
    ],
)
def test_what_is_not_understood_is_refused_as_unproven(writer, reader):
    assert "cannot prove" in problems(writer, reader)[0]


def test_a_new_property_of_an_open_object_passes_only_when_lenient():
    old, new = opened(a=STRING), opened(a=STRING, b=INTEGER)
    [problem] = problems(old, new)
    assert problem.startswith("$.b ")
    assert "LENIENT" in problem
    assert not problems(old, new, is_lenient=True)
    assert problems(old, opened(a=INTEGER), is_lenient=True)
    assert problems(old, opened("b", a=STRING, b=INTEGER), is_lenient=True)


def test_a_change_in_a_reference_counts():
    def source(inner):
        text = json.dumps(
            opened(at={"$ref": "place.json#/properties/x"}) | {"$id": "https://a.example/b"}
        )
        return Source(text, [SchemaImport("place.json", json.dumps(opened(x=inner)))])

    assert not json_schema.problems(reader=source(NUMBER), writer=source(INTEGER), is_lenient=False)
    assert json_schema.problems(reader=source(INTEGER), writer=source(NUMBER), is_lenient=False)


@pytest.mark.parametrize(
    "schema",
    [
        *(7, [], {"type": "record"}, {"type": {}}, {"properties": []}, {"properties": {"a": 1}}),
        *({"$ref": "absent.json"}, {"$ref": "#/absent"}, {"$ref": 1}, {"$ref": "http://["}),
        *({"minimum": "0"}, {"multipleOf": 0}, {"required": [1]}, {"anyOf": {}}),
    ],
    ids=str,
)
def test_what_is_not_a_json_schema_is_refused(schema):
    with pytest.raises(DataError):
        checks.parse("JSON", Source(json.dumps(schema)), normalize=False)


SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "ab"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.8 else rng.random() < 0.5

    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    makers = {
        "type": lambda: some(["null", "integer", "number", "string", "array", "object"]),
        "enum": lambda: some([*SCALARS, [], {"a": 1}]),
        "required": lambda: some(["a", "b"]),
        "pattern": lambda: "b",
        "multipleOf": lambda: rng.choice([0.5, 1, 2]),
        **dict.fromkeys(
            ("minimum", "exclusiveMaximum", "maxLength", "minItems", "maxItems", "maxProperties"),
            lambda: rng.randint(0, 2),
        ),
    }
    if depth:
        makers |= dict.fromkeys(("additionalProperties", "items", "not", "contains"), inner)
        makers |= dict.fromkeys(
            ("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [inner(), inner()]
        )
        makers["properties"] = lambda: {name: inner() for name in some(["a", "b"])}
        makers["patternProperties"] = lambda: {rng.choice("ab"): inner()}
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(1, 3))}


def mutated(rng, schema):
    """Return a schema with one keyword added, dropped or changed, at any depth."""
    if isinstance(schema, list):
        return [mutated(rng, each) if rng.random() < 0.5 else each for each in schema]
    if not isinstance(schema, dict) or not schema:
        return schema
    key, roll = rng.choice(sorted(schema)), rng.random()
    if roll < 0.3:
        return {name: value for name, value in schema.items() if name != key}
    if roll < 0.6 or key == "enum":
        return schema | random_schema(rng, 1)
    if key.endswith("roperties") and key[0] == "p":
        return schema | {key: {name: mutated(rng, each) for name, each in schema[key].items()}}
    return schema | {key: mutated(rng, schema[key])}


def test_whatever_passes_accepts_every_value_of_the_writers(pytestconfig):
    rng, passed = random.Random(0), 0
    values = [
        *SCALARS,
        [],
        {},
        *([a] for a in SCALARS),
        *([a, b] for a in (0, "a") for b in SCALARS),
    ]
    values += [{name: value} for name in "abc" for value in [*SCALARS, {}, []]]
    values += [{"a": a, "b": b} for a in (0, "a") for b in SCALARS]
    for _ in range(100 * pytestconfig.getoption("--seeds")):
        schemas = [first := random_schema(rng, 2), mutated(rng, first)]
        writer, reader = rng.sample(schemas, 2)
        if writer != reader and not problems(writer, reader):
            passed += 1
            written = filter(Draft202012Validator(writer).is_valid, values)
            assert all(map(Draft202012Validator(reader).is_valid, written)), (writer, reader)
    assert passed > 50
