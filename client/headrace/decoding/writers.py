"""The schemas that records were written with, and the interface of the decoders that use them."""

from typing import Protocol

import pyarrow as pa

from headrace.connection.feed import WriterSchema

RETIRED = b"headrace.retired"
"""The metadata key that marks a column which the newest schema version has dropped."""


class SchemaDecoder(Protocol):
    """A decoder for a format with registered schemas, made from the versions that a stream has.

    The constructor takes those versions as a sequence of `WriterSchema`, oldest first. It raises
    `DataError` if one does not parse, or if they cannot share an Arrow schema.
    """

    schema: pa.Schema
    """The columns of every decoded batch. They are nullable, and some may be marked `RETIRED`."""

    def decode(self, writer: WriterSchema, bodies: pa.LargeBinaryArray) -> pa.RecordBatch:
        """Decode record values of one schema, without their framing, into one row each.

        `writer` need not be among the constructor's versions. Raises `ValueError` if any value is
        malformed, and `DataError` if no value of that schema can be read as `schema`.
        """

    def unknown_fields(self, writer: WriterSchema) -> list[str]:
        """Return the dotted names of a writer's fields that `schema` has no place for."""
