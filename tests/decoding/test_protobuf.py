"""Protobuf messages as Arrow rows: each type, each rule for versions, and bad bytes."""

import datetime as dt
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

from headrace.connection.feed import SchemaImport, WriterSchema
from headrace.decoding.proto_files import load_file
from headrace.decoding.protobuf import ProtobufDecoder
from headrace.errors import DataError
from headrace.records.varint import encode_unsigned as varint
from tests.support.bodies import comparable, decode, live_rows, mutated, retired
from tests.support.proto_schemas import Generator, as_base64, expected_row, writer_and_class

# Each text takes a run of protoc, so the tests share a few, and choose messages by index.
TYPES = """
    syntax = "proto3";
    import "google/protobuf/any.proto";
    import "google/protobuf/duration.proto";
    import "google/protobuf/empty.proto";
    import "google/protobuf/field_mask.proto";
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    import "google/protobuf/wrappers.proto";
    import "google/type/date.proto";
    import "google/type/timeofday.proto";
    enum Kind { option allow_alias = true; NONE = 0; CLICK = 1; TAP = 1; }
    message All {
      message Point { int32 x = 1; message Deep { string name = 1; } }
      int32 small = 1;
      string text = 2;
      Point point = 3;
      repeated sint64 numbers = 4;
      map<string, Point> points = 5;
      oneof choice { string word = 6; Point place = 7; }
      optional float maybe = 8;
      Kind kind = 9;
      uint64 large = 10;
      bytes raw = 11;
      google.protobuf.Timestamp at = 12;
      google.protobuf.Duration took = 13;
      google.protobuf.Int32Value count = 14;
      repeated google.protobuf.StringValue names = 15;
      google.protobuf.Struct extra = 16;
      google.protobuf.Value value = 17;
      google.protobuf.ListValue list = 18;
      google.protobuf.Any any = 19;
      google.protobuf.FieldMask mask = 20;
      google.protobuf.Empty empty = 21;
      google.type.Date day = 22;
      google.type.TimeOfDay time = 23;
    }
    message Node { int32 n = 1; Node next = 2; }
    message Tree { Tree a = 1; Tree b = 2; Tree c = 3; Tree d = 4; Tree e = 5;
                   Tree f = 6; Tree g = 7; Tree h = 8; Tree i = 9; Tree j = 10; }
"""
POINT = pa.struct({"x": pa.int32()})


@pytest.fixture(scope="module")
def everything():
    writer = WriterSchema("1", TYPES, message_indexes=(0,))
    return ProtobufDecoder([writer]), writer


def encode(writer, text, name="All"):
    message = load_file(writer.text, writer.imports).pool.FindMessageTypeByName(name)
    return text_format.Parse(text, GetMessageClass(message)()).SerializeToString()


def rows(decoder, writer, *bodies):
    return decode(decoder, writer, bodies).to_pylist(maps_as_pydicts="strict")


def version(id_, *fields, name="Event", inner=()):
    """Make a schema without protoc, from fields such as "repeated int32 x 1"."""
    file = FileDescriptorProto(name="event.proto", syntax="proto3")
    for message, declarations in {name: fields, "Inner": inner}.items():
        added = file.message_type.add(name=message).field
        for *label, kind, field, number in map(str.split, declarations):
            added.add(
                name=field,
                number=int(number),
                label="LABEL_REPEATED" if label else "LABEL_OPTIONAL",
                type="TYPE_MESSAGE" if kind == "Inner" else f"TYPE_{kind.upper()}",
                type_name=".Inner" if kind == "Inner" else None,
            )
    return WriterSchema(str(id_), as_base64(file), message_indexes=(0,))


@pytest.mark.parametrize(
    ("text", "arrow_type", "read", "unset"),
    [
        ("small: -1", pa.int32(), -1, 0),
        ("large: 18446744073709551615", pa.uint64(), 2**64 - 1, 0),
        ("text: 'é'", pa.string(), "é", ""),
        (r"raw: '\377'", pa.binary(), b"\xff", b""),
        ("point: {}", POINT, {"x": 0}, None),
        ("numbers: [-1, 2]", pa.list_(pa.int64()), [-1, 2], []),
        ("points: {key: 'a'}", pa.map_(pa.string(), POINT), {"a": {"x": 0}}, {}),
        ("word: ''", pa.string(), "", None),
        ("maybe: 0", pa.float32(), 0.0, None),
        ("kind: TAP", pa.string(), "CLICK", "NONE"),
        ("kind: -42", pa.string(), "-42", "NONE"),
        (
            "at: {seconds: -1 nanos: 1000}",
            pa.timestamp("ns", "UTC"),
            dt.datetime(1969, 12, 31, 23, 59, 59, 1, dt.UTC),
            None,
        ),
        ("took: {seconds: -1 nanos: -500000000}", pa.duration("ns"), dt.timedelta(0, -1.5), None),
        ("count: {}", pa.int32(), 0, None),
        ("names: [{value: 'a'}, {}]", pa.list_(pa.string()), ["a", ""], []),
        ("extra: {fields {key: 'a' value {number_value: 1}}}", pa.string(), '{"a":1}', None),
        ("value: {string_value: 'é'}", pa.string(), '"é"', None),
        ("list: {values [{null_value: 0}, {bool_value: true}]}", pa.string(), "[null,true]", None),
        (
            "any: {type_url: 'a/B' value: 'c'}",
            pa.struct({"type_url": pa.string(), "value": pa.binary()}),
            {"type_url": "a/B", "value": b"c"},
            None,
        ),
        ("mask: {paths: 'a.b'}", pa.list_(pa.string()), ["a.b"], None),
        ("empty: {}", pa.bool_(), True, None),
        ("day: {year: 2024 month: 2 day: 29}", pa.date32(), dt.date(2024, 2, 29), None),
        ("day: {}", pa.date32(), None, None),
        ("time: {hours: 23 seconds: 1}", pa.time64("ns"), dt.time(23, 0, 1), None),
    ],
)
def test_each_type_has_an_arrow_type_that_parquet_holds(everything, text, arrow_type, read, unset):
    body = encode(everything[1], text)
    batch = decode(*everything, [body, b"", body])
    column = batch[text.partition(":")[0]]
    assert column.type == arrow_type
    assert column.to_pylist(maps_as_pydicts="strict") == [read, unset, read]
    pq.write_table(pa.table(batch), io.BytesIO())


def test_the_fields_of_an_unset_message_are_null(everything):
    points = decode(*everything, [b"", encode(everything[1], "point {}")])["point"]
    assert points.field("x").to_pylist() == [None, 0]


def test_concatenated_messages_merge_as_in_protobuf(everything):
    parts = [
        "small: 1 point {x: 2} numbers: 1 place {x: 3} points {key: 'a' value {x: 1}}",
        "word: 'w' extra {fields {key: 'b' value {number_value: 0.5}}}",
        "small: 4 point {} numbers: 2 place {} points {key: 'a'} extra {fields {key: 'a'}}",
    ]
    (row,) = rows(*everything, b"".join(encode(everything[1], each) for each in parts))
    assert (row["small"], row["point"], row["numbers"]) == (4, {"x": 2}, [1, 2])
    assert (row["word"], row["place"], row["points"]) == (None, {"x": 0}, {"a": {"x": 0}})
    assert json.loads(row["extra"]) == {"a": None, "b": 0.5}


def test_proto2_has_declared_defaults_groups_and_numbers_outside_an_enum():
    text = """
        syntax = "proto2";
        enum Kind { A = 1; B = 2; }
        message All {
          required int32 id = 1;
          optional Kind kind = 2 [default = B];
          optional string name = 3 [default = "none"];
          optional double score = 4;
          repeated group Item = 5 { optional int32 n = 1; }
          extensions 100 to 200;
        }
        extend All { optional int32 more = 100; }
    """
    writer = WriterSchema("1", text)
    body = encode(writer, "id: 1 Item {n: 2} Item {} [more]: 3")
    assert rows(ProtobufDecoder([writer]), writer, body, b"\x08\2\x10\x09") == [
        {"id": 1, "kind": "B", "name": "none", "score": None, "item": [{"n": 2}, {"n": None}]},
        {"id": 2, "kind": "9", "name": "none", "score": None, "item": []},
    ]


def test_an_edition_chooses_presence_and_encoding_for_each_field():
    text = """
        edition = "2023";
        message All {
          int32 a = 1;
          int32 b = 2 [features.field_presence = IMPLICIT];
          message Inner { int32 n = 1; }
          Inner inner = 3 [features.message_encoding = DELIMITED];
        }
    """
    writer = WriterSchema("1", text)
    assert rows(ProtobufDecoder([writer]), writer, encode(writer, "inner {n: 1}")) == [
        {"a": None, "b": 0, "inner": {"n": 1}}
    ]


def test_a_message_with_no_fields_is_still_a_row():
    writer = version(1)
    assert decode(ProtobufDecoder([writer]), writer, [b"", b""]).num_rows == 2


def test_message_indexes_choose_a_nested_message():
    writer = WriterSchema("1", TYPES, message_indexes=(0, 0, 0))
    assert rows(ProtobufDecoder([writer]), writer, b"\n\1a") == [{"name": "a"}]


@pytest.mark.parametrize("indexes", [(3,), (-1,), (0, 1), (1, 0)])
def test_indexes_that_lead_to_no_message_are_refused(indexes):
    with pytest.raises(DataError, match="schema 1 has no message at the indexes"):
        ProtobufDecoder([WriterSchema("1", TYPES, message_indexes=indexes)])


def test_a_message_may_come_from_an_import():
    imports = (SchemaImport("shop/event.proto", version(1, "int32 n 1").text),)
    text = 'syntax = "proto3"; import "shop/event.proto"; message Order { Event event = 1; }'
    writer = WriterSchema("2", text, imports)
    assert rows(ProtobufDecoder([writer]), writer, b"\n\2\x08\5") == [{"event": {"n": 5}}]


def test_a_recursive_message_has_five_levels_and_a_sixth_is_an_error():
    writer = WriterSchema("1", TYPES, message_indexes=(1,))
    decoder, body, chain = ProtobufDecoder([writer]), b"", {"n": 0, "next": None}
    for _ in range(4):
        body, chain = b"\x12" + varint(len(body)) + body, {"n": 0, "next": chain}
    assert rows(decoder, writer, body) == [chain]
    with pytest.raises(ValueError, match="recursive type is nested too deep"):
        rows(decoder, writer, b"\x12" + varint(len(body)) + body)


def test_a_message_with_too_many_columns_is_refused_by_name():
    with pytest.raises(DataError, match=r"over 30,000 types, with Tree written out"):
        ProtobufDecoder([WriterSchema("1", TYPES, message_indexes=(2,))])


def test_fields_follow_their_numbers_and_dropped_ones_are_retired():
    old = version(1, "int32 a 1", "string gone 2", "int32 price 3", "string tag 5")
    new = version(2, "int64 b 1", "double price 4", "repeated string tags 5")
    decoder = ProtobufDecoder([old, new])
    assert retired(decoder) == ["gone", "price_3"] == decoder.schema.names[-2:]
    assert rows(decoder, old, encode(old, "a: -1 price: 3 tag: 't'", "Event")) == [
        {"b": -1, "price": 0.0, "tags": ["t"], "gone": "", "price_3": 3}
    ]
    assert rows(decoder, new, encode(new, "price: 0.5", "Event")) == [
        {"b": 0, "price": 0.5, "tags": [], "gone": None, "price_3": None}
    ]


def test_a_retired_column_whose_types_conflict_does_not_stop_the_stream():
    versions = [version(1, "string a 1"), version(2, "int32 a 1"), version(3, "int32 b 2")]
    decoder = ProtobufDecoder(versions)
    assert rows(decoder, versions[0], b"\n\1a") == [{"b": 0, "a": None}]
    assert decoder.unknown_fields(versions[0]) == ["a"]


def test_several_message_types_have_the_columns_of_all():
    click = version(1, "int32 user 1", "int32 x 2", name="Click")
    buy = version(2, "string item 1", "int64 user 2", name="Buy")
    decoder = ProtobufDecoder([click, buy])
    assert rows(decoder, click, b"\x08\1") == [{"user": 1, "x": 0, "item": None}]
    assert rows(decoder, buy, b"\x10\2") == [{"user": 2, "x": None, "item": ""}]


def test_a_later_writer_is_read_as_far_as_the_columns_go():
    decoder = ProtobufDecoder([version(1, "Inner p 1", inner=["int32 x 1"])])
    later = version(2, "Inner p 1", "bool b 2", inner=["int32 x 1", "int32 y 2"])
    assert rows(decoder, later, encode(later, "p {x: 1 y: 2} b: true", "Event")) == [
        {"p": {"x": 1}}
    ]
    assert decoder.unknown_fields(later) == ["p.y", "b"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("int32", "string"), ("int32", "sint32"), ("float", "double"), ("repeated int32", "int32")],
)
def test_types_that_protobuf_would_misread_name_the_field_and_both_schemas(old, new):
    versions = [version(n, "Inner p 1", inner=[f"{kind} x 1"]) for n, kind in [(1, old), (2, new)]]
    with pytest.raises(DataError, match=f"'p.x' is {old} in schema 1 but {new} in schema 2; "):
        ProtobufDecoder(versions)


def test_a_number_that_a_narrower_type_would_change_is_an_error():
    old = version(1, "int64 x 1")
    decoder = ProtobufDecoder([old, version(2, "int32 x 1")])
    assert rows(decoder, old, encode(old, "x: -5", "Event")) == [{"x": -5}]
    with pytest.raises(ValueError, match="'x' is too large for int32"):
        rows(decoder, old, b"\x08" + varint(2**40))


@pytest.mark.parametrize(
    "bad",
    [
        b"\x08",
        b"\x08\x80",
        b"\x08" + b"\xff" * 10 + b"\1",
        b"\0\0",
        b"\x0f",
        b"\x0d\0\0\0\0",
        b"\x12\2a",
        b"\x12\1\xff",
        b"\x12\1\xff\x12\1a",
        b"\x12" + varint(2**63),
        b"\x1a\1\x08",
        b"\x1a\1\x08\x1a\1\1",
        b"\x22\1\x80",
        b"\x2a\2\x18\1",
        b"\xf3\1",
        b"\xf4\1",
        b"\xf3\1" * 200 + b"\xf4\1" * 200,
        b"\x82\1\1\x0a",
        b"\xaa\1\1\x08",
        "at {seconds: 253402300799}",
        "at {nanos: 1000000000}",
        "day {year: 2023 month: 2 day: 29}",
        "day {month: 2 day: 1}",
        "time {hours: 24}",
    ],
    ids=lambda each: repr(each)[:30],
)
def test_one_malformed_body_fails_the_call(everything, bad, capfd):
    good = encode(everything[1], "small: 1 text: 'a' point {x: 1}")
    with pytest.raises(ValueError, match="cannot be read with schema 1") as caught:
        decode(*everything, [good, encode(everything[1], bad) if type(bad) is str else bad, good])
    assert not isinstance(caught.value, DataError)
    assert capfd.readouterr().err == ""


def test_generated_versions_are_read_as_protobuf_reads_them(fault_seed):
    rng = random.Random(fault_seed)
    for _ in range(20):
        generator = Generator(rng)
        files = [generator.file()]
        for _ in range(rng.randrange(3)):
            files.append(generator.evolve(files[-1]))
        versions = dict(writer_and_class(file, str(id_)) for id_, file in enumerate(files))
        decoder, reader = ProtobufDecoder(list(versions)), list(versions.values())[-1]
        for writer, message in versions.items():
            bodies = [generator.fill(message()).SerializeToString() for _ in range(8)]
            bodies.append(b"".join(bodies[:3]))
            expected = [expected_row(reader.FromString(each)) for each in bodies]
            assert comparable(live_rows(decoder, writer, bodies)) == comparable(expected)


def test_a_mutated_body_is_an_error_or_what_protobuf_reads(fault_seed, tally):
    rng = random.Random(fault_seed)
    for _ in range(15):
        generator = Generator(rng, closed_enums=False)
        writer, message = writer_and_class(generator.file(), "1")
        decoder = ProtobufDecoder([writer])
        for _ in range(20):
            good = generator.fill(message()).SerializeToString(deterministic=True)
            bodies = [good, mutated(rng, good), good]
            try:
                read = live_rows(decoder, writer, bodies)
            except ValueError as error:
                assert "cannot be read with schema 1" in str(error)  # noqa: PT017
                tally(refused=1)
                continue
            expected = [expected_row(message.FromString(each)) for each in bodies]
            assert comparable(read) == comparable(expected)
            tally(read=1)
