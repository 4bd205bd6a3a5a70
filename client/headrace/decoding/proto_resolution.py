"""Protobuf's schema resolution: how messages are read by field number, with a reader's fields.

Messages are scanned a level at a time. A message field's scan gives spans, which are then scanned
with that message's own fields. A singular message that is written twice is the merge of both, so
its spans are scanned as one.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from headrace.decoding import assembly, proto_well_known
from headrace.decoding.assembly import MAX_RECURSION, MAX_TYPES, Conversion, words_of
from headrace.decoding.proto_scalars import (
    ENCODINGS,
    Values,
    convert_scalars,
    default_of,
    describe,
    is_compatible,
    label_of,
    takes_span,
)
from headrace.decoding.scan import scan_protobuf
from headrace.decoding.scan_twin import Label
from headrace.decoding.versions import FieldPath, Mismatch, column
from headrace.tables.declared_sizes import MAX_DEPTH


class Field(NamedTuple):
    """A reader's field, and the name of its column."""

    name: str
    descriptor: FieldDescriptor
    retired: bool = False


class TooLarge(Exception):
    """A message type has too many columns, or is nested too deep."""


class Scope(NamedTuple):
    path: FieldPath
    messages: tuple[str, ...]
    """The full names of the enclosing messages."""
    depth: int = 1
    """How deep the Arrow type is nested here."""


def fields_of(message: Descriptor) -> list[Field]:
    return [Field(each.name, each) for each in message.fields]


class Resolver:
    """Makes conversions. Raises `Mismatch` for a type that protobuf cannot read, or `TooLarge`.

    A writer of None stands for a field or a message that the writer's schema does not describe.
    """

    def __init__(self) -> None:
        self.unknown: list[str] = []
        """The dotted names of the writer's fields that the conversions leave out."""
        self._count = 0

    def struct(
        self, writer: Descriptor | None, fields: Sequence[Field], scope: Scope
    ) -> Conversion[Values]:
        """Convert each message's spans to a struct."""
        written = {each.number: each for each in writer.fields} if writer else {}
        columns: dict[Field, Conversion[Values]] = {}
        for field in fields:
            source = written.get(field.descriptor.number)
            if field.retired and source is None:
                continue
            try:
                inner = scope._replace(path=(*scope.path, field.name))
                columns[field] = self._field(source, field.descriptor, inner)
            except Mismatch:
                if not field.retired:
                    raise
            else:
                written.pop(field.descriptor.number, None)
        self.unknown += [".".join((*scope.path, each.name)) for each in written.values()]
        kind = pa.struct([column(f.name, c.type, retired=f.retired) for f, c in columns.items()])
        scanner = _Scanner([field.descriptor for field in columns])

        def make(spans: Values, length: int) -> pa.Array:
            scanned = zip(columns.values(), scanner.scan(spans), strict=True)
            return assembly.struct_array(kind, [each(of, length) for each, of in scanned], length)

        return Conversion(kind, make)

    def _field(
        self, writer: FieldDescriptor | None, reader: FieldDescriptor, scope: Scope
    ) -> Conversion[Values]:
        if reader.message_type and reader.message_type.GetOptions().map_entry:
            self._check(writer, reader, scope)
            return self._map(writer and writer.message_type, reader.message_type, scope)
        if reader.is_repeated:
            return _list(self._values(writer, reader, scope._replace(depth=scope.depth + 1)))
        values = self._values(writer, reader, scope)
        if reader.message_type:
            return _if_present(values)
        if reader.containing_oneof or (reader.has_presence and not reader.has_default_value):
            return _last(values, pa.nulls(1, values.type))
        return _or_default(values, reader)

    def _check(self, writer: FieldDescriptor | None, reader: FieldDescriptor, scope: Scope) -> None:
        self._count += 1
        if self._count > MAX_TYPES:
            raise TooLarge(
                f"it has over {MAX_TYPES:,} types, with {scope.messages[-1]} written out"
            )
        if scope.depth > MAX_DEPTH:
            raise TooLarge(f"it is nested more than {MAX_DEPTH} deep, in {scope.messages[-1]}")
        if writer and not is_compatible(writer, reader):
            raise Mismatch(scope.path, describe(writer), describe(reader))

    def _values(
        self, writer: FieldDescriptor | None, reader: FieldDescriptor, scope: Scope
    ) -> Conversion[Values]:
        """Convert each of a scalar field's values, or merge the spans between each two offsets."""
        self._check(writer, reader, scope)
        if not reader.message_type:
            return convert_scalars(writer, reader)
        name = reader.message_type.full_name
        if name in proto_well_known.JSON_TYPES:
            return Conversion(
                pa.string(), lambda of, _: proto_well_known.json_texts(name, _join(of))
            )
        if scope.messages.count(name) == MAX_RECURSION:
            return Conversion(pa.null(), _refuse_depth)
        inner = Scope(scope.path, (*scope.messages, name), scope.depth + 1)
        rows = self.struct(writer and writer.message_type, fields_of(reader.message_type), inner)
        if simpler := proto_well_known.simplify(name, rows.type):
            return Conversion(simpler.type, lambda of, length: simpler.convert(rows(of, length)))
        if not rows.type.num_fields:
            return Conversion(pa.bool_(), lambda of, length: rows(of, length).is_valid())
        return rows

    def _map(
        self, writer: Descriptor | None, entry: Descriptor, scope: Scope
    ) -> Conversion[Values]:
        written = writer.fields_by_number if writer else {}
        fields, parts = [entry.fields_by_number[1], entry.fields_by_number[2]], []
        for field in fields:
            inner = scope._replace(depth=scope.depth + 2)
            values = self._values(written.get(field.number), field, inner)
            # An entry's missing key or value is never null: it is the default, or an empty message.
            parts.append(values if field.message_type else _or_default(values, field))
        kind, scanner = pa.map_(parts[0].type, parts[1].type), _Scanner(fields, strict=True)

        def make(entries: Values, _: int) -> pa.Array:
            count = int(entries.offsets[-1])
            scanned = scanner.scan(entries._replace(offsets=np.arange(count + 1)))
            keys, items = (each(of, count) for each, of in zip(parts, scanned, strict=True))
            return assembly.map_array(kind, entries.offsets, keys, items)

        return Conversion(kind, make)


class _Scanner:
    """Scans messages for some fields, and skips the rest unless it is `strict`."""

    def __init__(self, fields: Sequence[FieldDescriptor], *, strict: bool = False) -> None:
        ordered, oneofs = sorted(fields, key=lambda field: field.number), {None: -1}
        self._table = b"".join(
            struct.pack(
                "4q",
                field.number,
                ENCODINGS[field.type].wire_type,
                label_of(field),
                oneofs.setdefault(field.containing_oneof, len(oneofs) - 1),
            )
            for field in ordered
        )
        indexes = {field.number: index for index, field in enumerate(ordered)}
        self._places = [(2 * indexes[field.number], takes_span(field)) for field in fields]
        self._strict = strict

    def scan(self, spans: Values) -> Iterator[Values]:
        """Yield the values of each field, in the order in which the fields were given."""
        data = memoryview(spans.data).cast("B")
        vectors = scan_protobuf(
            data, spans.words.data, spans.offsets.data, self._table, self._strict
        )
        for index, is_span in self._places:
            offsets = words_of(vectors[index])
            yield Values(
                spans.data, offsets >> 1 if is_span else offsets, words_of(vectors[index + 1])
            )


def _list(items: Conversion[Values]) -> Conversion[Values]:
    kind = pa.list_(items.type)

    def make(values: Values, _: int) -> pa.Array:
        count = int(values.offsets[-1])
        apart = values._replace(offsets=np.arange(count + 1))
        return assembly.list_array(kind, values.offsets, items(apart, count))

    return Conversion(kind, make)


def _or_default(scalars: Conversion[Values], field: FieldDescriptor) -> Conversion[Values]:
    return scalars if label_of(field) == Label.IMPLICIT else _last(scalars, default_of(field))


def _last(scalars: Conversion[Values], default: pa.Array) -> Conversion[Values]:
    """Give each message the last of its values, or the default if it has none."""

    def make(values: Values, length: int) -> pa.Array:
        starts, ends = values.offsets[:-1], values.offsets[1:]
        every, is_set = scalars(values, int(ends[-1])), ends > starts
        if len(every) == length and is_set.all():
            return every
        return assembly.take(pa.concat_arrays([default, every]), ends * is_set)

    return Conversion(scalars.type, make, value_bytes=default.nbytes)


def _if_present(messages: Conversion[Values]) -> Conversion[Values]:
    def make(values: Values, _: int) -> pa.Array:
        starts, ends = values.offsets[:-1], values.offsets[1:]
        is_set = ends > starts
        offsets = np.append(starts[is_set], ends[-1])
        present = messages(values._replace(offsets=offsets), len(offsets) - 1)
        return assembly.interleave(messages.type, {True: present}, is_set)

    return Conversion(messages.type, make)


def _join(values: Values) -> Iterator[bytes]:
    """Yield the bytes of each message."""
    data, spans = memoryview(values.data), values.words.reshape(-1, 2).tolist()
    for first, end in pairwise(values.offsets.tolist()):
        yield b"".join(data[start:stop] for start, stop in spans[first:end])


def _refuse_depth(_: Values, __: int) -> pa.Array:
    raise ValueError("a recursive type is nested too deep")
