"""Avro records as Arrow rows: each type, each rule for versions, and bad bytes."""

import datetime as dt
import io
import json
import random
import re
import uuid
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.connection.feed import SchemaImport, WriterSchema
from headrace.decoding.avro import AvroDecoder
from headrace.errors import DataError
from headrace.records.varint import encode_signed as long
from tests.support.avro_schemas import Generator, as_fastavro, encode, reference, writer_schema
from tests.support.bodies import comparable, decode, live_rows, mutated, retired

NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
NOON_S = int(NOON.timestamp())
ID = uuid.UUID("123e4567-e89b-12d3-a456-426614174000")


def record(name="Event", /, *more, **types):
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return {"type": "record", "name": name, "fields": [*fields, *more]}


def array(items):
    return {"type": "array", "items": items}


def map_of(values):
    return {"type": "map", "values": values}


def enum(*symbols, **more):
    return {"type": "enum", "name": "Kind", "symbols": symbols, **more}


def fixed(size, **more):
    return {"type": "fixed", "name": "Fixed", "size": size, **more}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def decimal(precision, scale=0):
    return logical("bytes", "decimal", precision=precision, scale=scale)


def decoder_of(*schemas):
    writers = [writer_schema(each, str(id_)) for id_, each in enumerate(schemas, 1)]
    return AvroDecoder(writers), *writers


def rows(decoder, writer, *values):
    bodies = [encode(json.loads(writer.text), each) for each in values]
    return decode(decoder, writer, bodies).to_pylist(maps_as_pydicts="strict")


@pytest.mark.parametrize(
    ("kind", "written", "arrow_type", "read"),
    [
        ("null", None, pa.null(), None),
        ("boolean", True, pa.bool_(), True),
        ("int", -(2**31), pa.int32(), -(2**31)),
        ("long", 2**63 - 1, pa.int64(), 2**63 - 1),
        ("float", 1.5, pa.float32(), 1.5),
        ("double", 0.1, pa.float64(), 0.1),
        ("bytes", b"\xff", pa.binary(), b"\xff"),
        ("string", "é", pa.string(), "é"),
        (enum("A", "B"), "B", pa.string(), "B"),
        (fixed(2), b"ab", pa.binary(2), b"ab"),
        (logical("int", "date"), 1, pa.date32(), dt.date(1970, 1, 2)),
        (logical("int", "time-millis"), 1000, pa.time32("ms"), dt.time(0, 0, 1)),
        (logical("long", "time-micros"), 1, pa.time64("us"), dt.time(0, 0, 0, 1)),
        (logical("long", "timestamp-millis"), NOON, pa.timestamp("ms", "UTC"), NOON),
        (logical("long", "timestamp-micros"), NOON, pa.timestamp("us", "UTC"), NOON),
        (logical("long", "timestamp-nanos"), NOON_S * 10**9, pa.timestamp("ns", "UTC"), NOON),
        (logical("long", "local-timestamp-nanos"), 0, pa.timestamp("ns"), dt.datetime(1970, 1, 1)),
        (decimal(5, 2), Decimal("-1.28"), pa.decimal128(5, 2), Decimal("-1.28")),
        (decimal(50), Decimal(10**49), pa.decimal256(50, 0), 10**49),
        (decimal(4, 2) | fixed(20), Decimal("-0.01"), pa.decimal128(4, 2), Decimal("-0.01")),
        (decimal(100), b"\1", pa.binary(), b"\1"),
        (logical("string", "uuid"), ID, pa.string(), str(ID)),
        (fixed(16, logicalType="uuid"), ID.bytes, pa.string(), str(ID)),
        (fixed(12, logicalType="duration"), bytes(12), pa.binary(12), bytes(12)),
        (logical("string", "date"), "today", pa.string(), "today"),
        (array("int"), [1, 2], pa.list_(pa.int32()), [1, 2]),
        (map_of("long"), {"a": 1}, pa.map_(pa.string(), pa.int64()), {"a": 1}),
        (record("Inner", a="int"), {"a": 1}, pa.struct({"a": pa.int32()}), {"a": 1}),
        (record("Empty"), {}, pa.bool_(), True),
        (["null", "int"], 1, pa.int32(), 1),
        (["int", "null"], None, pa.int32(), None),
        (["string"], "a", pa.string(), "a"),
    ],
)
def test_each_type_has_an_arrow_type_that_parquet_holds(kind, written, arrow_type, read):
    schema = record(x=kind)
    decoder, writer = decoder_of(schema)
    batch = decode(decoder, writer, [encode(schema, {"x": written})] * 2)
    assert decoder.schema == pa.schema({"x": arrow_type})
    assert batch.to_pylist(maps_as_pydicts="strict") == [{"x": read}] * 2
    pq.write_table(pa.table(batch), io.BytesIO())


def test_a_union_is_a_struct_with_a_field_for_each_branch():
    branches = ["double", "null", "long", array("int"), record("a.P", n="int"), enum("A")]
    decoder, writer = decoder_of(record(x=branches))
    values = [("long", 2**60 + 1), None, ("a.P", {"n": 1}), ("double", 0.5), [3]]
    nothing = dict.fromkeys(["double", "long", "array", "P", "Kind"])
    assert [row["x"] for row in rows(decoder, writer, *({"x": x} for x in values))] == [
        nothing | {"long": 2**60 + 1},
        None,
        nothing | {"P": {"n": 1}},
        nothing | {"double": 0.5},
        nothing | {"array": [3]},
    ]


def test_branches_of_one_short_name_are_told_apart_by_namespace():
    decoder, _ = decoder_of(record(x=[record("a.P", n="int"), record("b.P", n="string")]))
    assert decoder.schema.field("x").type.names == ["a_P", "b_P"]


def test_names_are_found_in_namespaces_and_imports():
    money = record("Money", cents="long", unit=enum("EUR")) | {"namespace": "shop"}
    order = record("shop.Order", price="Money", unit="shop.Kind", tip=["null", {"type": "Money"}])
    writer = writer_schema(order, imports=[SchemaImport("shop.Money", json.dumps(money))])
    assert decode(AvroDecoder([writer]), writer, [long(5) + b"\0\0\0"]).to_pylist() == [
        {"price": {"cents": 5, "unit": "EUR"}, "unit": "EUR", "tip": None}
    ]


@pytest.mark.parametrize(("schema", "value"), [("string", "a"), (["null", "int"], None)])
def test_a_schema_that_is_no_record_is_one_column(schema, value):
    assert rows(*decoder_of(schema), value) == [{"value": value}]


def test_a_union_of_records_has_the_columns_of_all():
    union = [record("Click", user="int", x="int"), "null", record("Buy", user="long", y="string")]
    values = [("Buy", {"user": 2**40, "y": "a"}), None, ("Click", {"user": 1, "x": 2})]
    assert rows(*decoder_of(union), *values) == [
        {"user": 2**40, "x": None, "y": "a"},
        {"user": None, "x": None, "y": None},
        {"user": 1, "x": 2, "y": None},
    ]


def test_a_recursive_type_has_five_levels_and_a_sixth_is_an_error():
    decoder, writer = decoder_of(record("Node", n="int", next=["null", "Node"]))
    chain = None
    for n in range(5):
        chain = {"n": n, "next": chain}
    assert rows(decoder, writer, chain) == [chain]
    with pytest.raises(ValueError, match="recursive type is nested too deep"):
        rows(decoder, writer, {"n": 5, "next": chain})


def test_a_map_key_that_is_written_twice_has_its_last_value():
    twice = long(3) + b"\2a\2" + b"\2b\4" + b"\2a\6" + b"\0"
    batch = decode(*decoder_of(map_of("int")), [b"\2\2a\x08\0", twice, b"\0", twice])
    last = {"a": 3, "b": 2}
    assert batch["value"].to_pylist(maps_as_pydicts="strict") == [{"a": 4}, last, {}, last]


def test_an_array_may_come_in_several_blocks_with_sizes():
    body = long(-2) + long(2) + long(1) + long(2) + long(1) + long(3) + b"\0"
    assert decode(*decoder_of(array("int")), [body]).to_pylist() == [{"value": [1, 2, 3]}]


def test_no_bodies_give_no_rows():
    assert decode(*decoder_of(record(x="int")), []).num_rows == 0


@pytest.mark.parametrize(
    ("kind", "default", "read"),
    [
        ("float", 1, 1.0),
        ("bytes", "\u00ff", b"\xff"),
        (fixed(2), "\u00ffa", b"\xffa"),
        (enum("A", "B"), "B", "B"),
        (logical("long", "timestamp-millis"), NOON_S * 1000, NOON),
        (decimal(4, 2), "\u00ff", Decimal("-0.01")),
        (["string", "null"], "a", "a"),
        (["null", "string"], "a", "a"),
        (["int", "string"], 1, {"int": 1, "string": None}),
        (map_of(array("int")), {"a": [1]}, {"a": [1]}),
        (
            record("P", {"name": "b", "type": "int", "default": 2}, a="int"),
            {"a": 1},
            {"a": 1, "b": 2},
        ),
        ("string", None, None),
    ],
)
def test_a_new_field_has_its_default_at_any_depth(kind, default, read):
    added = {"name": "new", "type": kind, "default": default}
    versions = (record(xs=array(record("In", *more, n="int"))) for more in ([], [added]))
    decoder, old, _ = decoder_of(*versions)
    assert rows(decoder, old, {"xs": [{"n": 1}] * 2}) == [{"xs": [{"n": 1, "new": read}] * 2}]


@pytest.mark.parametrize(
    ("old", "new", "written", "read"),
    [
        ("int", "float", 3, 3.0),
        ("long", "float", 2**40, 2.0**40),
        ("bytes", "string", b"a", "a"),
        (enum("A", "B"), enum("A", "C", default="C"), "B", "C"),
        (enum("A", "B"), enum("A"), "B", "B"),
        (["null", "int"], "long", None, None),
        (["int", "long"], ["null", "double"], ("int", 1), 1.0),
        ("int", ["string", "long"], 1, {"string": None, "long": 1}),
        ("long", logical("long", "timestamp-millis"), NOON_S * 1000, NOON),
        (logical("long", "timestamp-millis"), "long", 5, 5),
        (logical("long", "timestamp-millis"), logical("long", "timestamp-micros"), NOON, NOON),
        (
            logical("long", "timestamp-micros"),
            logical("long", "timestamp-millis"),
            NOON.replace(microsecond=1),
            NOON.replace(microsecond=1),
        ),
        (decimal(5, 3), decimal(6, 1), Decimal("1.234"), Decimal("1.234")),
        (record("a.P", n="int"), record("b.P", n="int"), {"n": 1}, {"n": 1}),
        (record("P", n="int"), record("Q", n="int") | {"aliases": ["P"]}, {"n": 1}, {"n": 1}),
        (record("P", n="int"), record("P", n="int", m="int"), {"n": 1}, {"n": 1, "m": None}),
    ],
)
def test_an_older_value_is_read_as_the_newest_type(old, new, written, read):
    decoder, writer, _ = decoder_of(record(x=old), record(x=new))
    assert rows(decoder, writer, {"x": written}) == [{"x": read}]


def test_aliases_rename_records_and_fields():
    renamed = {"name": "b", "type": "int", "aliases": ["a"]}
    added = {"name": "c", "type": "int", "default": 7}
    newest = record("n.New", renamed, added) | {"aliases": ["Old"]}
    decoder, old, _ = decoder_of(record("n.Old", a="int"), newest)
    assert rows(decoder, old, {"a": 1}) == [{"b": 1, "c": 7}]


def test_dropped_columns_are_retired_and_come_last():
    versions = record(a="int", b="int"), record(a="long", b="int", c="int"), record(b="int")
    decoder, first, _, third = decoder_of(*versions)
    assert decoder.schema == pa.schema({"b": pa.int32(), "a": pa.int64(), "c": pa.int32()})
    assert retired(decoder) == ["a", "c"]
    assert rows(decoder, first, {"a": 1, "b": 2}) == [{"b": 2, "a": 1, "c": None}]
    assert rows(decoder, third, {"b": 2}) == [{"b": 2, "a": None, "c": None}]


def test_a_retired_column_whose_types_conflict_does_not_stop_the_stream():
    decoder, first, _, _ = decoder_of(record(a="string", b="int"), record(a="int"), record(b="int"))
    assert rows(decoder, first, {"a": "x", "b": 1}) == [{"b": 1, "a": None}]
    assert decoder.unknown_fields(first) == ["a"]


def test_each_event_type_is_read_with_its_own_newest_version():
    decoder, click, buy, _ = decoder_of(
        record("Click", old="int", user="int", at=record("At", x="int")),
        record("Buy", old="int", at=record("At", y="int")),
        record(
            "Click",
            {"name": "n", "type": "int", "default": 1},
            user="long",
            at=record("At", x="int"),
        ),
    )
    assert retired(decoder) == []
    assert rows(decoder, click, {"old": 5, "user": 1, "at": {"x": 2}}) == [
        {"user": 1, "at": {"x": 2, "y": None}, "n": 1, "old": 5}
    ]
    assert rows(decoder, buy, {"old": 6, "at": {"y": 3}}) == [
        {"user": None, "at": {"x": None, "y": 3}, "n": None, "old": 6}
    ]


@pytest.mark.parametrize("name", ["Event", "Other"])
def test_a_later_writer_is_read_as_far_as_the_columns_go(name):
    decoder, _ = decoder_of(record(a="long", ps=array(["null", record("P", x="int")])))
    later = writer_schema(
        record(name, b="int", a="int", ps=array(["null", record("P", y="int", x="int")])), "9"
    )
    assert rows(decoder, later, {"a": 1, "b": 2, "ps": [{"x": 3, "y": 4}, None]}) == [
        {"a": 1, "ps": [{"x": 3}, None]}
    ]
    assert sorted(decoder.unknown_fields(later)) == ["b", "ps.y"]
    with pytest.raises(DataError, match=r"'a' is \w+ in schema 9 but \w+ in schema 1"):
        rows(decoder, writer_schema(record(name, a="double"), "9"), {"a": 0.5})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("long", "int"),
        (["null", "string"], ["null", "int"]),
        (array("string"), array("int")),
        (fixed(2), fixed(3)),
        (record("P"), record("Q")),
        (logical("long", "timestamp-millis"), logical("long", "local-timestamp-millis")),
        (logical("int", "date"), logical("long", "timestamp-millis")),
    ],
)
def test_types_that_cannot_be_resolved_name_the_field_and_both_schemas(old, new):
    with pytest.raises(DataError, match=r"'a\.x' is .* in schema 1 but .* in schema 2; "):
        decoder_of(record(a=record("A", x=old)), record(a=record("A", x=new)))


def test_event_types_whose_columns_conflict_name_the_field_and_both_schemas():
    with pytest.raises(DataError, match="'id' is int32 in schema 1 but string in schema 2"):
        decoder_of(record("A", id="int"), record("B", id="string"))


def test_a_branch_that_the_reader_lacks_fails_only_the_records_that_use_it():
    decoder, old, _ = decoder_of(record(x=["int", "string"]), record(x="int"))
    assert rows(decoder, old, {"x": 1}) == [{"x": 1}]
    with pytest.raises(ValueError, match="'x' is string") as caught:
        rows(decoder, old, {"x": "a"})
    assert not isinstance(caught.value, DataError)


def test_an_invalid_default_is_an_error_only_where_it_is_needed():
    newest = record("Event", {"name": "x", "type": "int", "default": "none"})
    decoder_of(newest)
    with pytest.raises(DataError, match=r"'x' is absent in schema 1 but .* invalid default"):
        decoder_of(record(y="int"), newest)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("message A {}", "Expecting value"),
        ('"Missing"', "'Missing' is not defined"),
        ('{"type": "record", "name": "A"}', "no valid 'fields'"),
        ('{"type": "array"}', "not defined"),
        ('["int", "int"]', "two members of the same name"),
        ('[["int"]]', "a union holds a union"),
        (json.dumps(fixed(-1)), "size of -1"),
        ('{"type": "array", "items": ' * 40 + '"int"' + "}" * 40, "nested more than 32 deep"),
        ("[" * 100_000, "recursion"),
        (json.dumps(record("Tree", **dict.fromkeys("abcdefghij", "Tree"))), "Tree written out"),
    ],
    ids=lambda each: each[:20],
)
def test_a_schema_that_is_invalid_or_too_large_is_refused(text, cause):
    with pytest.raises(DataError, match=f"schema 3 cannot be read as Avro: .*{cause}"):
        AvroDecoder([WriterSchema("3", text)])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ("long", b"\2", b""),
        ("long", b"\2", b"\x80"),
        ("long", b"\2", b"\2\2"),
        ("long", b"\2", b"\xff" * 9 + b"\2"),
        ("int", b"\2", long(2**31)),
        ("boolean", b"\1", b"\2"),
        ("double", bytes(8), bytes(7)),
        ("string", b"\2a", b"\4a"),
        ("string", b"\2a", long(-1)),
        ("string", b"\2a", b"\2\xff"),
        (array("string"), b"\0", b"\4\2\xc3\2\xa9\0"),
        (map_of("null"), b"\0", b"\2\2\xff\0"),
        (enum("A"), b"\0", b"\2"),
        (enum("A"), b"\0", b"\1"),
        (["null", "int"], b"\0", b"\4"),
        (["null", "int"], b"\0", b"\1"),
        (array("int"), b"\0", long(2**62) + b"\0"),
        (array("null"), b"\2\0", long(2**62) + b"\0"),
        (array("null"), b"\2\0", long(-(2**63)) + b"\0\0"),
        (array("int"), b"\0", long(-1) + long(2) + b"\2\0"),
        (array(["null", fixed(2**27)]), b"\0", long(100) + bytes(101)),
        (logical("int", "time-millis"), b"\0", long(86_400_000)),
        (decimal(2), b"\2\x63", b"\2\x64"),
        (decimal(2), b"\2\x63", long(17) + b"\1" + bytes(16)),
    ],
)
def test_one_malformed_body_fails_the_call(schema, good, bad, capfd):
    decoder, writer = decoder_of(schema)
    decode(decoder, writer, [good])
    with pytest.raises(ValueError, match="cannot be read with schema 1") as caught:
        decode(decoder, writer, [good, bad, good])
    assert not isinstance(caught.value, DataError)
    assert capfd.readouterr().err == ""


def test_generated_versions_are_read_as_fastavro_reads_them(fault_seed):
    rng = random.Random(fault_seed)
    for _ in range(25):
        generator = Generator(rng)
        schemas = [generator.record()]
        for _ in range(rng.randrange(3)):
            schemas.append(generator.evolve(schemas[-1]))
        decoder, *writers = decoder_of(*schemas)
        reader = schemas[-1]
        for schema, writer in zip(map(fastavro.parse_schema, schemas), writers, strict=True):
            bodies = [encode(schema, generator.value(schema)) for _ in range(rng.choice([1, 12]))]
            read = [as_fastavro(reader, row) for row in live_rows(decoder, writer, bodies)]
            expected = [reference(schema, fastavro.parse_schema(reader), each) for each in bodies]
            assert comparable(read) == comparable(expected)


def test_a_mutated_body_is_an_error_or_what_fastavro_reads(fault_seed, tally):
    rng = random.Random(fault_seed)
    for _ in range(15):
        generator = Generator(rng, uuids=False)
        schema = fastavro.parse_schema(written := generator.record())
        decoder, writer = decoder_of(written)
        for _ in range(20):
            good = encode(schema, generator.value(written))
            bodies = [good, mutated(rng, good), good]
            try:
                batch = decode(decoder, writer, bodies)
            except ValueError as error:
                assert "cannot be read with schema 1" in str(error)  # noqa: PT017
                tally(refused=1)
                continue
            try:
                expected = [reference(schema, None, each) for each in bodies]
            except (OverflowError, ValueError) as error:
                if isinstance(error, OverflowError) or re.match("year|ordinal", str(error)):
                    continue  # Python has only the years 1 to 9999, and Arrow has more.
                raise
            read = [as_fastavro(written, row) for row in batch.to_pylist(maps_as_pydicts="strict")]
            assert comparable(read) == comparable(expected)
            tally(read=1)
