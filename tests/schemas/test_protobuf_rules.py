"""Protobuf's two forms of a schema, and which schemas may follow which."""

import base64
from functools import cache

import pytest
from google.protobuf import descriptor_pb2, struct_pb2, text_format

from headrace.connection.feed import SchemaImport
from headrace.decoding.proto_files import compile_file
from headrace.errors import DataError
from headrace_broker.schemas.formats import checks, protobuf
from headrace_broker.schemas.formats.sources import Source
from tests.support.registry import proto

CHANGES = [
    # A message's old fields, its new ones, and the levels that allow the change.
    ("optional int32 a = 1;", "optional int32 b = 1; optional string c = 2;", "BACKWARD FORWARD"),
    ("optional int32 a = 1;", "optional uint64 a = 1;", "BACKWARD FORWARD"),
    ("optional int32 a = 1;", "optional Kind a = 1;", "BACKWARD FORWARD"),
    ("optional string a = 1;", "repeated bytes a = 1;", "BACKWARD FORWARD"),
    ("optional int32 a = 1;", "optional sint32 a = 1;", ""),
    ("optional float a = 1;", "optional double a = 1;", ""),
    ("optional int32 a = 1;", "repeated int32 a = 1;", ""),
    ("optional bytes a = 1;", "optional One a = 1;", ""),
    ("optional One a = 1;", "optional Other a = 1;", ""),
    ("", "required string a = 1;", ""),
    ("required string a = 1;", "optional string a = 1;", "BACKWARD"),
    ("", "message Inner {}", "BACKWARD"),
    ("", "enum Inner { B = 0; } map<string, One> a = 1;", "BACKWARD FORWARD"),
    ("map<string, int32> a = 1;", "map<string, int64> b = 1;", "BACKWARD FORWARD"),
    ("map<string, int32> a = 1;", "map<string, string> a = 1;", ""),
    ("optional bool a = 1;", "oneof o { bool a = 1; }", "BACKWARD FORWARD"),
    ("oneof o { bool a = 1; }", "oneof o { bool a = 1; bool b = 2; }", "BACKWARD"),
    ("optional bool a = 1; optional bool b = 2;", "oneof o { bool a = 1; bool b = 2; }", "FORWARD"),
    ("oneof o { bool a = 1; }", "", "BACKWARD FORWARD"),
    ("optional M a = 1;", "optional M a = 1; optional M b = 2;", "BACKWARD FORWARD"),
]
SHARED = "message One {} message Other {} enum Kind { A = 0; }"

EVERYTHING = r"""
syntax = "proto2";
package a.b;
import public "google/protobuf/timestamp.proto";
import "google/protobuf/descriptor.proto";
option java_package = "a \"b\" é";
option optimize_for = SPEED;
message Note { optional string text = 1; repeated int32 marks = 2; }
extend google.protobuf.FieldOptions { optional Note note = 50000; repeated double weight = 50001; }
message All {
  option deprecated = true;
  message First {}
  map<string, First> by_name = 1;
  message Second {
    enum Deep { option allow_alias = true; X = 0; Y = 0; Z = -1; reserved 5 to max; }
  }
  required string text = 2 [default = "a\n\"é", json_name = "TEXT"];
  optional bytes raw = 3 [default = "\000\377'"];
  optional double real = 4 [default = -inf, (note) = { text: "n" marks: [1, 2] }];
  repeated sint64 packed = 5 [packed = true, (weight) = 0.5, (weight) = 2];
  optional Second.Deep deep = 6 [default = Z];
  repeated group Part = 7 { optional bool on = 1 [default = true]; }
  oneof choice { google.protobuf.Timestamp at = 8; All again = 9; }
  message Third {}
  extensions 100 to max;
  extend All { optional int32 more = 100; }
  reserved 20, 30 to 40;
  reserved "old";
}
service Calls {
  rpc Call(stream All) returns (Note);
  rpc Old(All) returns (stream All) { option deprecated = true; }
}
"""
EDITION = """
edition = "2024";
option features.field_presence = IMPLICIT;
local enum E { E_A = 0; }
message M { int32 a = 1 [features.field_presence = EXPLICIT]; repeated M b = 2; reserved old; }
"""


def encoded(file):
    return base64.b64encode(file.SerializeToString()).decode()


def parse(text, *, normalize=False):
    return checks.parse("PROTOBUF", Source(text), normalize=normalize)


@cache
def compiled_changes():
    """Compile every version in one file, since each run of protoc takes a tenth of a second."""
    bodies = [body for change in CHANGES for body in change[:2]]
    scopes = [f"message V{n} {{ message M {{ {body} }} }}" for n, body in enumerate(bodies)]
    return compile_file(f'syntax = "proto2"; {SHARED} {" ".join(scopes)}', ())[-1]


def version(number):
    file = descriptor_pb2.FileDescriptorProto()
    file.CopyFrom(compiled_changes())
    kept = [each for each in file.message_type if each.name in ("One", "Other", f"V{number}")]
    del file.message_type[:]
    file.message_type.extend(kept)
    renamed = text_format.Parse(str(file).replace(f"V{number}", "V"), type(file)())
    return Source(encoded(renamed))


@pytest.mark.parametrize("number", range(len(CHANGES)), ids=[" > ".join(c[:2]) for c in CHANGES])
def test_a_change_passes_just_the_levels_that_it_should(number):
    old, new = version(2 * number), version(2 * number + 1)
    passed = [
        level
        for level in ("BACKWARD", "FORWARD")
        if not checks.problems("PROTOBUF", new, old, old_name="version 1", level=level)
    ]
    assert " ".join(passed) == CHANGES[number][2]


def test_a_change_in_an_import_or_of_the_package_counts():
    def source(type):
        imported = SchemaImport("a.proto", proto(f"message A {{ {type} x = 1; }}"))
        return Source(proto("message M { A a = 1; }", "a.proto"), [imported])

    [problem] = protobuf.problems(reader=source("string"), writer=source("bool"), is_lenient=False)
    assert problem == "field 1 of A (x) is string, and was written as bool"
    reader, writer = (
        Source(encoded(descriptor_pb2.FileDescriptorProto(name="a", package=name))) for name in "ab"
    )
    assert protobuf.problems(reader=reader, writer=writer, is_lenient=False)


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING,
        EDITION,
        proto("message M { optional int32 a = 1; oneof o { bool b = 2; } int32 snake_case = 3; }"),
        *(
            base64.b64encode(m.DESCRIPTOR.serialized_pb).decode()
            for m in (struct_pb2, descriptor_pb2)
        ),
    ],
    ids=["everything", "edition", "proto3", "struct", "descriptor"],
)
def test_source_and_descriptor_are_one_schema_and_each_is_made_from_the_other(text):
    given = parse(text)
    printed = parse(given.descriptor)
    assert printed.text.startswith(("syntax", "edition"))
    assert given.digest == printed.digest == parse(printed.text).digest


def test_a_descriptor_with_relative_type_names_is_the_same_schema():
    parsed = parse(proto("package p; message M { enum E { A = 0; } E e = 1; M m = 2; }"))
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(parsed.descriptor))
    for field in file.message_type[0].field:
        field.type_name = field.type_name.rpartition(".")[2]
        field.ClearField("type")
    assert parse(encoded(file)).digest == parsed.digest


@pytest.mark.parametrize("data", [b"\xff", b"\n\x01\xff", b"\x22\x00"])
def test_a_damaged_descriptor_is_refused(data):
    with pytest.raises(DataError):
        parse(base64.b64encode(data).decode())


def test_normalizing_ignores_the_order_of_fields():
    fields = ["bool a = 1;", "bool b = 2;"]
    one, other = (proto(f"message M {{ {' '.join(each)} }}") for each in (fields, fields[::-1]))
    assert parse(other).digest != parse(one).digest == parse(other, normalize=True).digest
