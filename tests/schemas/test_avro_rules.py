"""Which Avro schemas parse, which are the same, and which may follow which."""

import json

import pytest

from headrace.connection.feed import SchemaImport
from headrace.errors import DataError
from headrace_broker.schemas.formats import checks
from headrace_broker.schemas.formats.sources import Source
from tests.support.registry import record


def field(type, **more):
    return record({"name": "x", "type": type, **more})


def enum(*symbols, **more):
    return field({"type": "enum", "name": "E", "symbols": symbols, **more})


def decimal(scale):
    return field({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": scale})


def tree(*fields):
    return record({"name": "next", "type": ["null", "Click"], "default": None}, *fields)


def problems(old, new, level):
    return checks.problems("AVRO", Source(new), Source(old), old_name="version 1", level=level)


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        (record(), record("x"), "BACKWARD FORWARD FULL"),
        (record(), field("int"), "FORWARD"),
        (field("int"), record(), "BACKWARD"),
        (record(), field("int", default="none"), "FORWARD"),
        (record(), field(["string", "null"], default=None), "BACKWARD FORWARD FULL"),
        (field("int"), field("long"), "BACKWARD"),
        (field("int"), field("string"), ""),
        (field("string"), field("bytes"), "BACKWARD FORWARD FULL"),
        (field("int"), field(["null", "double"]), "BACKWARD"),
        (field(["null", "int"]), field(["null", "int", "string"]), "BACKWARD"),
        (
            field({"type": "map", "values": "int"}),
            field({"type": "map", "values": "long"}),
            "BACKWARD",
        ),
        (enum("A"), enum("A", "B"), "BACKWARD"),
        (enum("A", default="A"), enum("A", "B"), "BACKWARD FORWARD FULL"),
        (decimal(2), decimal(3), ""),
        (field("int"), record({"name": "y", "type": "int", "aliases": ["x"]}), "BACKWARD"),
        (record(), record(name="Tap"), ""),
        (record(namespace="n"), record(name="n.Tap", aliases=["Click"]), "BACKWARD"),
        (tree(), tree("x"), "BACKWARD FORWARD FULL"),
        (tree(), tree({"name": "x", "type": "int"}), "FORWARD"),
    ],
)
def test_a_change_passes_just_the_levels_that_it_should(old, new, allowed):
    levels = ("BACKWARD", "FORWARD", "FULL")
    assert " ".join(level for level in levels if not problems(old, new, level)) == allowed


def test_a_problem_names_the_field_even_inside_a_union():
    def outer(type):
        return field(["null", json.loads(record({"name": "deep", "type": type}, name="Inner"))])

    [problem] = problems(outer("string"), outer("int"), "BACKWARD")
    assert "field Inner.deep" in problem


def test_a_change_in_a_reference_counts():
    def source(type):
        inner = record({"name": "y", "type": type}, name="geo.Place")
        return Source(field("geo.Place"), [SchemaImport("geo.Place", inner)])

    assert checks.problems("AVRO", source("int"), source("long"), old_name="1", level="BACKWARD")


@pytest.mark.parametrize(
    "text",
    [
        *("", "{", "NaN", "7", "null", "{}", '"Absent"', '"\\ud800"', "[" * 100_000),
        *('{"type": "record"}', '{"type": "array"}', '["int", "int"]', '{"type": {}}'),
        *(record(7), record(name=7), record(name="a b"), record("x", "x"), enum("A", "A")),
        record(aliases=7),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_avro_is_refused_in_one_line(text):
    with pytest.raises(DataError) as caught:
        checks.parse("AVRO", Source(text), normalize=False)
    assert "\n" not in str(caught.value)


def test_names_and_documentation_tell_schemas_apart():
    def nested(**more):
        inner = json.loads(record(name="Inner", **more))
        return record({"name": "x", "type": inner}, namespace="n")

    def digest(text):
        return checks.parse("AVRO", Source(text), normalize=False).digest

    assert digest(nested()) == digest(nested(namespace="n"))
    assert len({digest(nested(**more)) for more in ({}, {"namespace": ""}, {"doc": "d"})}) == 3
