"""Compiles registered Protobuf schemas to file descriptors.

A registry holds a schema either as `.proto` source, or as a serialized `FileDescriptorProto` in
base64, and one kind may import the other. Source goes to `protoc` in a child process, which is
given its imports as descriptors and can see one file: the source, under a name that we choose.
"""

import base64
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path

from headrace.connection.feed import SchemaImport
from headrace.errors import DataError, importing_extra

_PACKAGES = {
    "google": "protobuf",
    "google.protobuf": "protobuf",
    "google.type": "googleapis-common-protos",
    "grpc_tools": "grpcio-tools",
}
with importing_extra("Protobuf", extra="protobuf", **_PACKAGES):
    import google.protobuf
    import google.type
    import grpc_tools  # noqa: F401
    from google.protobuf.descriptor import FileDescriptor
    from google.protobuf.descriptor_pb2 import (
        DescriptorProto,
        FileDescriptorProto,
        FileDescriptorSet,
    )
    from google.protobuf.descriptor_pool import DescriptorPool
    from google.protobuf.message import DecodeError

_TIMEOUT_S = 30
"""How long `protoc` may take over one file."""
_CACHED_FILES = 128
_PROTOC = "import sys; from grpc_tools import protoc; sys.exit(protoc.main(sys.argv))"
_WARNING = re.compile(r"^WARNING: |^W\d{4} |: warning: ")
_MAP_ENTRY = re.compile(r"\boption\s+map_entry\b")
"""Confluent's Java client writes a map out as its entry message, with this option. `protoc` refuses
that, so it is given another boolean option, which is then changed back."""
_MAP_ENTRY_STAND_IN = "option no_standard_descriptor_accessor"

_CONFLUENT_FILES = {
    "confluent/meta.proto": """
        syntax = "proto3";
        package confluent;
        import "google/protobuf/descriptor.proto";
        message Meta {
          string doc = 1;
          map<string, string> params = 2;
          repeated string tags = 3;
          repeated Rule rules = 4;
        }
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }
    """,
    "confluent/type/decimal.proto": """
        syntax = "proto3";
        package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }
    """,
    "confluent/types/decimal.proto": """
        syntax = "proto3";
        import public "confluent/type/decimal.proto";
    """,
    "confluent/type/variant.proto": """
        syntax = "proto3";
        package confluent.type;
        message Variant { bytes metadata = 1; bytes value = 2; }
    """,
}
"""What Confluent's serializers import without registering. Their own copies of these files can be
loaded only together with their registry client and all that it depends on."""


def compile_file(text: str, imports: Sequence[SchemaImport]) -> list[FileDescriptorProto]:
    """Return a schema's files, each after those that it imports, and the schema's own file last.

    Each of `imports` must come after those that it needs. The files in `google/protobuf`,
    `google/type` and `confluent` are built in. Blocks for about 0.1 s for each source text that is
    not cached. Raises `DataError` if a file is invalid, or imports one that is missing.
    """
    return list(_compile(text, imports)[0].protos.values())


def load_file(text: str, imports: Sequence[SchemaImport]) -> FileDescriptor:
    """Compile a schema as `compile_file` does, and return its own file, linked to its imports."""
    files, name = _compile(text, imports)
    descriptor: FileDescriptor = files.pool.FindFileByName(name)
    return descriptor


class _Files:
    """Files that link together, each after those that it imports."""

    def __init__(self) -> None:
        self.protos: dict[str, FileDescriptorProto] = {}
        self.pool = DescriptorPool()

    def parse(self, text: str, label: str) -> FileDescriptorProto:
        """Parse a schema of either kind, and add the built-in files that it imports."""
        try:
            serialized = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            self._add_built_in(name for name in _built_in_names() if name in text)
            imports = FileDescriptorSet(file=self.protos.values()).SerializeToString()
            serialized = _run_protoc(text, imports, self.unused_name("schema.proto"), label)
        try:
            proto = FileDescriptorProto.FromString(serialized)
        except DecodeError:
            raise _invalid(label, "it is neither .proto source nor a file descriptor") from None
        self._add_built_in(name for name in proto.dependency if name in _built_in_names())
        return proto

    def add(self, proto: FileDescriptorProto, name: str, label: str) -> None:
        proto.name = name
        try:
            self.pool.AddSerializedFile(proto.SerializeToString())
        except (TypeError, KeyError, ValueError) as error:
            raise _invalid(label, str(error)) from None
        self.protos[name] = proto

    def add_import(self, name: str, text: str) -> None:
        if name not in self.protos:
            label = f"the imported file {name!r}"
            self.add(self.parse(text, label), name, label)

    def unused_name(self, name: str) -> str:
        while name in self.protos:
            name = f"_{name}"
        return name

    def _add_built_in(self, names: Iterable[str]) -> None:
        for name in names:
            self.add_import(name, _CONFLUENT_FILES.get(name) or _google_file(name))


def _compile(text: str, imports: Sequence[SchemaImport]) -> tuple[_Files, str]:
    files, label = _Files(), "the Protobuf schema"
    for each in imports:
        files.add_import(each.name, each.text)
    proto = files.parse(text, label)
    name = files.unused_name(proto.name or "schema.proto")
    files.add(proto, name, label)
    return files, name


@cache
def _built_in_names() -> tuple[str, ...]:
    return (
        *(
            f"{package.__name__.replace('.', '/')}/{module.name.removesuffix('_pb2')}.proto"
            for package in (google.protobuf, google.type)
            for module in pkgutil.iter_modules(package.__path__)
            if module.name.endswith("_pb2")
        ),
        *_CONFLUENT_FILES,
    )


def _google_file(name: str) -> str:
    module = import_module(f"{name.removesuffix('.proto').replace('/', '.')}_pb2")
    return base64.b64encode(module.DESCRIPTOR.serialized_pb).decode()


@lru_cache(_CACHED_FILES)
def _run_protoc(source: str, imports: bytes, name: str, label: str) -> bytes:
    """Compile source against a serialized `FileDescriptorSet`, to a `FileDescriptorProto`."""
    with tempfile.TemporaryDirectory(prefix="headrace-protoc-") as temporary:
        sources, given, result = (Path(temporary, each) for each in ("sources", "given", "result"))
        sources.mkdir()
        source = _MAP_ENTRY.sub(_MAP_ENTRY_STAND_IN, source)
        (sources / name).write_bytes(source.encode(errors="replace"))
        given.write_bytes(imports)
        # protoc itself refuses an import whose path is absolute or has "..".
        command = [sys.executable, "-P", "-c", _PROTOC, f"{sources / name}", f"-I{sources}"]
        command += [f"--descriptor_set_in={given}", f"--descriptor_set_out={result}"]
        try:
            run = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise _invalid(label, f"protoc took over {_TIMEOUT_S} s") from None
        if run.returncode:
            lines = run.stderr.decode(errors="replace").replace(f"{sources}/", "").splitlines()
            errors = [line for line in lines if not _WARNING.search(line)]
            raise _invalid(label, " ".join(errors[:3]) or f"protoc ended with {run.returncode}")
        (file,) = FileDescriptorSet.FromString(result.read_bytes()).file
    _restore_map_entries(file.message_type)
    return bytes(file.SerializeToString())


def _restore_map_entries(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        if message.name.endswith("Entry") and message.options.no_standard_descriptor_accessor:
            message.options.ClearField("no_standard_descriptor_accessor")
            message.options.map_entry = True
        _restore_map_entries(message.nested_type)


def _invalid(label: str, cause: str) -> DataError:
    cause = " ".join(cause.split()).rstrip(".")
    return DataError(f"{label} does not compile: {cause}; correct it, or its references")
