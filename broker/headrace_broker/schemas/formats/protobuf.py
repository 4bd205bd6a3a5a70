"""Protobuf schemas, given as `.proto` source or as a `FileDescriptorProto` in base64.

Both forms are stored, since Java and Go clients ask for source, and Python's for a descriptor. Two
texts of either form are the same schema if they compile to the same descriptor, whatever their
comments and file names.

Compatibility follows Confluent's rules, which are about the wire format. Fields are matched by
number, so they may be renamed, added and removed. These are refused:

- changing the package, or removing a message;
- adding or removing a required field, or making a field required;
- giving a field a type with another encoding, or a message of another name;
- changing the label of a number, as from repeated to singular;
- removing part of a oneof, or putting fields that could be set together into one.
"""

import base64
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from headrace.decoding.proto_files import compile_file
from headrace.errors import DataError
from headrace_broker.schemas.formats.proto_text import json_name_of, source_of
from headrace_broker.schemas.formats.sources import Parsed, Source, digest_of, is_descriptor

# isort: split
# Import protobuf after `proto_files`, whose error names the extra to install if it is missing.
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)
from google.protobuf.message import DecodeError

_Field: TypeAlias = FieldDescriptorProto
_ENCODINGS = (
    {
        *(_Field.TYPE_INT32, _Field.TYPE_INT64, _Field.TYPE_UINT32, _Field.TYPE_UINT64),
        *(_Field.TYPE_BOOL, _Field.TYPE_ENUM),
    },
    {_Field.TYPE_SINT32, _Field.TYPE_SINT64},
    {_Field.TYPE_FIXED32, _Field.TYPE_SFIXED32},
    {_Field.TYPE_FIXED64, _Field.TYPE_SFIXED64},
    {_Field.TYPE_STRING, _Field.TYPE_BYTES},
)
"""Groups of types that read each other's values."""
_MESSAGES = (_Field.TYPE_MESSAGE, _Field.TYPE_GROUP)


def parse(source: Source, *, normalize: bool) -> Parsed:
    try:
        files = _compile(source)
        text = source_of(files) if is_descriptor(source.text) else source.text
    # Linking a descriptor leaves its options and its file name unchecked.
    except (DecodeError, KeyError, TypeError, UnicodeError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"its descriptor is damaged ({cause}); make it again with protoc") from None
    own = files[-1]
    descriptor = base64.b64encode(own.SerializeToString(deterministic=True)).decode()
    return Parsed(text, digest_of(_canonical(own, normalize=normalize)), descriptor)


def problems(*, reader: Source, writer: Source, is_lenient: bool) -> list[str]:
    return list(_Comparison(reader=_compile(reader), writer=_compile(writer)).of_files())


def _compile(source: Source) -> list[FileDescriptorProto]:
    """Compile a schema, with each field's type stated and named in full, as `protoc` leaves it."""
    files = compile_file(source.text, source.imports)
    types = dict.fromkeys(_messages_in(files), _Field.TYPE_MESSAGE)
    for file in files:
        for scope, holder in [(_package(file), file), *_messages_in([file]).items()]:
            types |= {f"{scope}.{each.name}": _Field.TYPE_ENUM for each in holder.enum_type}
    for scope, message in _messages_in(files).items():
        for field in (each for each in message.field if each.type_name):
            if not field.type_name.startswith("."):
                outer = scope
                while outer and f"{outer}.{field.type_name}" not in types:
                    outer = outer.rpartition(".")[0]
                field.type_name = f"{outer}.{field.type_name}"
            if not field.HasField("type"):
                field.type = types[field.type_name]
    files[-1].ClearField("source_code_info")
    return files


def _package(file: FileDescriptorProto) -> str:
    return f".{file.package}" if file.package else ""


def _messages_in(files: Sequence[FileDescriptorProto]) -> dict[str, DescriptorProto]:
    """Return the messages of some files, at any depth, by full name with a leading dot."""
    found = {}
    pending = [(_package(file), each) for file in files for each in file.message_type]
    for scope, message in pending:
        found[name := f"{scope}.{message.name}"] = message
        pending += [(name, each) for each in message.nested_type]
    return found


def _canonical(file: FileDescriptorProto, *, normalize: bool) -> bytes:
    """Serialize a descriptor without what depends on the tool that made it."""
    file = FileDescriptorProto.FromString(file.SerializeToString())
    file.ClearField("name")
    file.syntax = file.syntax or "proto2"
    messages = _messages_in([file]).values()
    for field in (*file.extension, *(f for m in messages for f in (*m.field, *m.extension))):
        if field.json_name == json_name_of(field.name):
            field.ClearField("json_name")
    for method in (each for service in file.service for each in service.method):
        if not method.options.ByteSize():
            method.ClearField("options")
    if normalize:
        # Messages keep their order, since records name theirs by its position.
        for message in messages:
            message.field.sort(key=lambda field: field.number)
        if not (file.public_dependency or file.weak_dependency):
            file.dependency.sort()
    return bytes(file.SerializeToString(deterministic=True))


class _Comparison:
    """The differences between a reader's files and a writer's that make them incompatible."""

    def __init__(
        self, *, reader: Sequence[FileDescriptorProto], writer: Sequence[FileDescriptorProto]
    ) -> None:
        self._reader, self._writer = reader, writer
        self._read, self._written = _messages_in(reader), _messages_in(writer)
        self._read_names, self._written_names = _local_names(reader), _local_names(writer)
        self._compared: set[tuple[str, str]] = set()

    def of_files(self) -> Iterator[str]:
        reader, writer = self._reader[-1], self._writer[-1]
        if reader.package != writer.package:
            yield f"the package is {reader.package!r}, and was written as {writer.package!r}"
            return
        declared = _messages_in([reader])
        for name, message in _messages_in([writer]).items():
            if message.options.map_entry:
                continue
            if name in declared:
                yield from self._of_messages(name, name)
            else:
                yield f"the reader lacks message {name[1:]}"

    def _of_messages(self, read_name: str, written_name: str) -> Iterator[str]:
        if (read_name, written_name) in self._compared:
            return
        self._compared.add((read_name, written_name))
        reader, writer = self._read[read_name], self._written[written_name]
        read, written = ({each.number: each for each in m.field} for m in (reader, writer))
        for number in sorted(read.keys() | written.keys()):
            field = read.get(number) or written[number]
            name = f"field {number} of {read_name[1:]} ({field.name})"
            if number not in written or number not in read:
                if _is_required(field):
                    yield f"{name} is required, and only one side has it"
            else:
                yield from self._of_fields(name, read[number], written[number])
        read_oneofs, written_oneofs = _oneofs(reader), _oneofs(writer)
        apart = {n: oneof for oneof, numbers in written_oneofs.items() for n in numbers}
        for oneof, numbers in read_oneofs.items():
            if len({apart.get(n, n) for n in numbers if n in written}) > 1:
                yield f"oneof {oneof} of {read_name[1:]} has fields that were written together"
        for oneof, numbers in written_oneofs.items():
            lost = sorted(numbers - read.keys())
            if lost and (oneof in read_oneofs or len(lost) < len(numbers)):
                yield f"the reader lacks field {lost[0]} of oneof {oneof} in {read_name[1:]}"

    def _of_fields(self, name: str, read: _Field, written: _Field) -> Iterator[str]:
        is_same_encoding = any({read.type, written.type} <= group for group in _ENCODINGS)
        is_number = read.type not in (*_MESSAGES, _Field.TYPE_STRING, _Field.TYPE_BYTES)
        if read.type != written.type and not is_same_encoding:
            yield f"{name} is {_type_name(read)}, and was written as {_type_name(written)}"
        elif _is_required(read) and not _is_required(written):
            yield f"{name} is required, and was written as {_label(written)}"
        elif is_number and read.label != written.label:
            yield f"{name} is {_label(read)}, and was written as {_label(written)}"
        elif read.type in _MESSAGES:
            names = self._read_names[read.type_name], self._written_names[written.type_name]
            if names[0] != names[1]:
                yield f"{name} is {names[0]}, and was written as {names[1]}"
            else:
                yield from self._of_messages(read.type_name, written.type_name)


def _local_names(files: Sequence[FileDescriptorProto]) -> dict[str, str]:
    """Return each message's name without its package, by its full name. Every map has the same."""
    return {
        name: "a map" if message.options.map_entry else name.removeprefix(f"{_package(file)}.")
        for file in files
        for name, message in _messages_in([file]).items()
    }


def _oneofs(message: DescriptorProto) -> dict[str, set[int]]:
    """Return each oneof's field numbers, without the oneofs that stand for proto3's `optional`."""
    found: dict[str, set[int]] = {}
    for field in message.field:
        if field.HasField("oneof_index") and not field.proto3_optional:
            found.setdefault(message.oneof_decl[field.oneof_index].name, set()).add(field.number)
    return found


def _is_required(field: _Field) -> bool:
    features = field.options.features
    is_required: bool = field.label == _Field.LABEL_REQUIRED
    return is_required or bool(features.field_presence == features.LEGACY_REQUIRED)


def _type_name(field: _Field) -> str:
    return str(field.type_name[1:] or _Field.Type.Name(field.type).removeprefix("TYPE_").lower())


def _label(field: _Field) -> str:
    return str(_Field.Label.Name(field.label).removeprefix("LABEL_").lower())
