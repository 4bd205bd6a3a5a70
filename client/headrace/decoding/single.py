"""Decodes one Avro, Protobuf or JSON record to Python values, for a person to read."""

from typing import Any

import pyarrow as pa

from headrace.connection.feed import WriterSchema
from headrace.decoding.registered import schema_decoder
from headrace.decoding.rows import parse_json


def decode_one(format: str, writer: WriterSchema | None, body: bytes) -> Any:
    """Decode a value without its framing, by its own schema. Raises `ValueError`."""
    if writer is None:
        return parse_json(body)
    rows = schema_decoder(format, (writer,)).decode(writer, pa.array([body], pa.large_binary()))
    try:
        return rows.to_pylist(maps_as_pydicts="lossy")[0]
    except ArithmeticError as error:  # A date that Python cannot hold.
        raise ValueError(str(error)) from None
