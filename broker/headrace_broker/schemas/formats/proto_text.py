"""Prints a Protobuf file descriptor as `.proto` source that compiles to the same descriptor."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    Edition,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    ServiceDescriptorProto,
)
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass, GetMessageClassesForFiles

_Field: TypeAlias = FieldDescriptorProto
_DESCRIPTOR_FILE = "google/protobuf/descriptor.proto"
_MAX_FIELD_NUMBER = 2**29 - 1


def source_of(files: Sequence[FileDescriptorProto]) -> str:
    """Return the source of the last file. The others are its imports, which define its options."""
    return "".join(f"{line}\n" for line in _Printer(files).file())


def json_name_of(name: str) -> str:
    """Return the JSON name that a field has unless it sets one."""
    first, *rest = name.split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


class _Printer:
    """Yields the lines of one file."""

    def __init__(self, files: Sequence[FileDescriptorProto]) -> None:
        self._file = files[-1]
        self._syntax = self._file.syntax or "proto2"
        # Custom options are extensions, which are unknown fields outside a pool that has them.
        self._pool = None
        if any(each.name == _DESCRIPTOR_FILE for each in files):
            self._pool = DescriptorPool()
            for each in files:
                self._pool.AddSerializedFile(each.SerializeToString())
            GetMessageClassesForFiles([each.name for each in files], self._pool)

    def file(self) -> Iterator[str]:
        file = self._file
        if self._syntax == "editions":
            yield f'edition = "{Edition.Name(file.edition).removeprefix("EDITION_")}";'
        else:
            yield f'syntax = "{self._syntax}";'
        if file.package:
            yield f"package {file.package};"
        for index, name in enumerate(file.dependency):
            kind = "public " * (index in file.public_dependency)
            yield f"import {kind or 'weak ' * (index in file.weak_dependency)}{_quoted(name)};"
        yield from self._option_lines(file.options)
        scope = _Scope(
            f".{file.package}" if file.package else "", file.message_type, file.extension
        )
        yield from self._extensions(file.extension, scope)
        yield from self._messages_before(None, scope)
        for enum in file.enum_type:
            yield from self._enum(enum)
        for service in file.service:
            yield from _block(f"service {service.name}", self._service(service))

    def _messages_before(self, field: _Field | None, scope: "_Scope") -> Iterator[str]:
        for message in scope.take_before(field):
            yield from _block(_heading("message", message), self._message(message, scope.name))

    def _message(self, message: DescriptorProto, outer: str) -> Iterator[str]:
        fields = [*message.field, *message.extension]
        scope = _Scope(f"{outer}.{message.name}", message.nested_type, fields)
        yield from self._option_lines(message.options)
        for index, run in groupby(message.field, _oneof_index):
            members = list(run)
            if index is None:
                for field in members:
                    yield from self._messages_before(field, scope)
                    yield from self._field(field, scope, has_label=True)
            else:
                oneof = message.oneof_decl[index]
                for field in members:
                    yield from self._messages_before(field, scope)
                lines = [line for f in members for line in self._field(f, scope, has_label=False)]
                yield from _block(
                    f"oneof {oneof.name}", [*self._option_lines(oneof.options), *lines]
                )
        yield from self._extensions(message.extension, scope)
        yield from self._messages_before(None, scope)
        for enum in message.enum_type:
            yield from self._enum(enum)
        for each in message.extension_range:
            options = _bracketed(self._options(each.options))
            yield f"extensions {_range(each.start, each.end - 1)}{options};"
        for reserved in message.reserved_range:
            yield f"reserved {_range(reserved.start, reserved.end - 1)};"
        yield from self._reserved_names(message.reserved_name)

    def _extensions(self, fields: Iterable[_Field], scope: "_Scope") -> Iterator[str]:
        for field in fields:
            yield from self._messages_before(field, scope)
            yield from _block(f"extend {field.extendee}", self._field(field, scope, has_label=True))

    def _field(self, field: _Field, scope: "_Scope", *, has_label: bool) -> Iterator[str]:
        options = []
        if field.HasField("default_value"):
            options.append(f"default = {_default(field)}")
        if field.json_name not in ("", json_name_of(field.name)):
            options.append(f"json_name = {_quoted(field.json_name)}")
        end = f"= {field.number}{_bracketed([*options, *self._options(field.options)])}"
        label = self._label(field) if has_label else ""
        if (implied := scope.implied.get(field.type_name)) is None:
            yield f"{label}{_type_of(field)} {field.name} {end};"
        elif implied.options.map_entry:
            key, value = sorted(implied.field, key=lambda each: each.number)
            yield f"map<{_type_of(key)}, {_type_of(value)}> {field.name} {end};"
        else:
            body = self._message(implied, scope.name)
            yield from _block(f"{label}group {implied.name} {end}", body)

    def _label(self, field: _Field) -> str:
        if field.label == _Field.LABEL_REPEATED:
            return "repeated "
        if self._syntax == "proto2":
            return "required " if field.label == _Field.LABEL_REQUIRED else "optional "
        return "optional " if field.proto3_optional else ""

    def _enum(self, enum: EnumDescriptorProto) -> Iterator[str]:
        lines = self._option_lines(enum.options)
        for value in enum.value:
            lines.append(
                f"{value.name} = {value.number}{_bracketed(self._options(value.options))};"
            )
        lines += [f"reserved {each.start} to {each.end};" for each in enum.reserved_range]
        return _block(_heading("enum", enum), [*lines, *self._reserved_names(enum.reserved_name)])

    def _reserved_names(self, names: Iterable[str]) -> list[str]:
        is_bare = self._syntax == "editions"
        return [f"reserved {name if is_bare else _quoted(name)};" for name in names]

    def _service(self, service: ServiceDescriptorProto) -> Iterator[str]:
        yield from self._option_lines(service.options)
        for method in service.method:
            taken = "stream " * method.client_streaming + method.input_type
            given = "stream " * method.server_streaming + method.output_type
            head = f"rpc {method.name}({taken}) returns ({given})"
            yield from _block(head, self._option_lines(method.options))

    def _option_lines(self, options: Any) -> list[str]:
        return [f"option {each};" for each in self._options(options)]

    def _options(self, options: Any) -> list[str]:
        """Return `NAME = VALUE` for each option that is set."""
        if self._pool and options.ByteSize():
            kind = GetMessageClass(self._pool.FindMessageTypeByName(options.DESCRIPTOR.full_name))
            options = kind.FromString(options.SerializeToString())
        found = []
        for field, value in options.ListFields():
            name = f"({field.full_name})" if field.is_extension else field.name
            is_single = field.message_type and hasattr(value, "ListFields")
            is_single = is_single or isinstance(value, str | bytes | int | float)
            found += [
                f"{name} = {_value(field, each)}" for each in ([value] if is_single else value)
            ]
        return found


class _Scope:
    """The messages that a file or a message declares, to be printed in their order.

    A record names its message by position, and a map or a group declares a message where its field
    stands. So the others are printed between the fields.
    """

    def __init__(
        self, name: str, messages: Sequence[DescriptorProto], fields: Iterable[_Field]
    ) -> None:
        self.name = name
        groups = {each.type_name for each in fields if each.type == _Field.TYPE_GROUP}
        by_name = {f"{name}.{each.name}": each for each in messages}
        self.implied = {n: m for n, m in by_name.items() if m.options.map_entry or n in groups}
        """The messages that fields declare, by full name."""
        self._pending = list(reversed(by_name.items()))
        self._positions = {name: len(by_name) - index for index, name in enumerate(by_name)}

    def take_before(self, field: _Field | None) -> Iterator[DescriptorProto]:
        """Yield the unprinted messages that come before a field's own, or with None all of them."""
        if field is not None and field.type_name not in self.implied:
            return
        while len(self._pending) > (0 if field is None else self._positions[field.type_name]):
            name, message = self._pending.pop()
            if name not in self.implied:
                yield message


def _oneof_index(field: _Field) -> int | None:
    return (
        field.oneof_index if field.HasField("oneof_index") and not field.proto3_optional else None
    )


def _heading(keyword: str, declared: DescriptorProto | EnumDescriptorProto) -> str:
    visibility = ("", "local ", "export ")[declared.visibility]
    return f"{visibility}{keyword} {declared.name}"


def _block(head: str, lines: Iterable[str]) -> Iterator[str]:
    yield f"{head} {{"
    yield from (f"  {line}" for line in lines)
    yield "}"


def _bracketed(options: Sequence[str]) -> str:
    return f" [{', '.join(options)}]" if options else ""


def _range(first: int, last: int) -> str:
    if first == last:
        return str(first)
    return f"{first} to {'max' if last >= _MAX_FIELD_NUMBER else last}"


def _type_of(field: _Field) -> str:
    return str(field.type_name or _Field.Type.Name(field.type).removeprefix("TYPE_").lower())


def _default(field: _Field) -> str:
    if field.type == _Field.TYPE_STRING:
        return _quoted(field.default_value)
    # A descriptor holds a default of bytes already escaped.
    return (
        f'"{field.default_value}"' if field.type == _Field.TYPE_BYTES else str(field.default_value)
    )


def _value(field: Any, value: Any) -> str:
    if field.message_type:
        return f"{{ {text_format.MessageToString(value, as_one_line=True)} }}"
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return str(known.name if known else value)
    if isinstance(value, str | bytes):
        return _quoted(value)
    return str(value).lower()


def _quoted(value: str | bytes) -> str:
    return f'"{text_encoding.CEscape(value, as_utf8=isinstance(value, str))}"'
