"""Registered Protobuf schemas, as source or as descriptors, compiled with their imports."""

import base64
import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace.connection.feed import SchemaImport
from headrace.decoding.proto_files import compile_file
from headrace.errors import DataError
from tests.support.proto_schemas import as_base64

MONEY = 'syntax = "proto3"; import "google/type/date.proto"; message Money { int64 cents = 1; }'
ORDER = 'syntax = "proto3"; import "shop/money.proto"; message Order { Money price = 1; }'


def test_source_and_descriptors_import_each_other():
    files = compile_file(ORDER, [SchemaImport("shop/money.proto", MONEY)])
    assert [each.name for each in files[:2]] == ["google/type/date.proto", "shop/money.proto"]
    assert files[2].message_type[0].field[0].type_name == ".Money"
    assert compile_file(as_base64(files[2]), [SchemaImport("shop/money.proto", MONEY)]) == files
    assert compile_file(ORDER, [SchemaImport("shop/money.proto", as_base64(files[1]))]) == files


def test_confluents_options_and_types_are_built_in():
    text = """
        syntax = "proto3";
        import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        message Order {
          confluent.type.Decimal price = 1 [(confluent.field_meta) = { tags: ["PII"] }];
        }
    """
    assert compile_file(text, [])[-1].message_type[0].name == "Order"


def test_a_map_may_be_written_out_as_its_entry():
    text = """
        syntax = "proto3";
        message Order {
          repeated .Order.TagsEntry tags = 1;
          message TagsEntry { option map_entry = true; string key = 1; int32 value = 2; }
        }
    """
    assert compile_file(text, [])[-1].message_type[0].nested_type[0].options.map_entry


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            'syntax = "proto3";\nmessage A { Missing m = 1; }',
            r'proto:2:13: "Missing" is not defined',
        ),
        (ORDER, "shop/money.proto.* not found"),
        (as_base64(FileDescriptorProto(name="a.proto", dependency=["b.proto"])), "b.proto"),
        (base64.b64encode(b"\xff").decode(), "neither .proto source nor a file descriptor"),
    ],
)
def test_an_invalid_schema_gives_the_compilers_message(text, cause):
    with pytest.raises(DataError, match=f"does not compile: .*{cause}") as caught:
        compile_file(text, [])
    assert "\n" not in str(caught.value)


def test_a_schema_can_neither_read_nor_write_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (local := tmp_path / "local.proto").write_text("message Local {}")
    for path in (local, local.name, f"../../../../../..{local}"):
        with pytest.raises(DataError, match="not found"):
            compile_file(f'import "{path}";', [])
    compile_file(as_base64(FileDescriptorProto(name="a.proto")), [SchemaImport(str(local), MONEY)])
    assert local.read_text() == "message Local {}"


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['google.protobuf'] = None; import headrace.decoding.protobuf"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs protobuf; install Headrace's `protobuf` extra" in run.stderr
