"""Decodes Protobuf messages into Arrow.

`proto_files.py` compiles the schemas, and `proto_resolution.py` makes the columns.

The scan is our own because ptars 0.0.25 differs from protobuf in ways that its output does not
show. It keeps two members of a oneof, drops groups, does not merge a Timestamp that is written in
two parts, and takes memory in proportion to the largest field number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from headrace.connection.feed import WriterSchema
from headrace.decoding.assembly import Conversion, buffers_of
from headrace.decoding.proto_files import load_file
from headrace.decoding.proto_resolution import Field, Resolver, Scope, TooLarge, fields_of
from headrace.decoding.proto_scalars import Values
from headrace.decoding.versions import Mismatch, Plan, PlannedDecoder
from headrace.errors import DataError

if TYPE_CHECKING:  # `proto_files` must be the first to import protobuf: it names the missing extra.
    from google.protobuf.descriptor import Descriptor


class ProtobufDecoder(PlannedDecoder):
    """A `SchemaDecoder` that reads each message with the newest version of its full name."""

    def __init__(self, versions: Sequence[WriterSchema]) -> None:
        self._readers: dict[str, _Reader] = {}
        for version in reversed(versions):
            message = _message_of(version)
            newest = _Reader(version.id, fields_of(message))
            self._readers.setdefault(message.full_name, newest).add_older(message)
        super().__init__(versions, self._make_plan)

    def _make_plan(self, writer: WriterSchema) -> Plan:
        message, resolver = _message_of(writer), Resolver()
        reader = self._readers.get(message.full_name) or _Reader(writer.id, fields_of(message))
        try:
            rows = resolver.struct(message, reader.fields, Scope((), (message.full_name,)))
        except Mismatch as error:
            raise error.between(writer.id, reader.schema_id) from None
        except TooLarge as error:
            raise DataError(
                f"schema {reader.schema_id} cannot be read as columns: {error}; decode its records "
                "with a function"
            ) from None

        def make(bodies: pa.LargeBinaryArray, length: int) -> pa.Array:
            data, offsets = buffers_of(bodies)
            return rows(Values(data, np.arange(length + 1), np.repeat(offsets, 2)[1:-1]), length)

        return Plan(Conversion(rows.type, make), resolver.unknown)


@dataclass
class _Reader:
    """The fields of a message's newest version, followed by those that only older ones have."""

    schema_id: str
    fields: list[Field]

    def add_older(self, message: "Descriptor") -> None:
        numbers = {field.descriptor.number for field in self.fields}
        names = {field.name for field in self.fields}
        for each in message.fields:
            if each.number not in numbers:
                name = each.name
                while name in names:
                    name = f"{name}_{each.number}"
                names.add(name)
                self.fields.append(Field(name, each, retired=True))


def _message_of(schema: WriterSchema) -> "Descriptor":
    try:
        messages = list(load_file(schema.text, schema.imports).message_types_by_name.values())
    except DataError as error:
        raise DataError(f"in schema {schema.id}, {error}") from None
    for index in schema.message_indexes or (0,):
        if not 0 <= index < len(messages) or messages[index].GetOptions().map_entry:
            raise DataError(
                f"schema {schema.id} has no message at the indexes {list(schema.message_indexes)}; "
                "check that the records are Protobuf, and that the registry is the producer's"
            )
        message = messages[index]
        messages = list(message.nested_types)
    return message
