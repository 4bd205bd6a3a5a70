"""Decodes records that each hold one object, in JSON or msgpack, and so have no declared types."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np
import pyarrow as pa

from headrace.connection.feed import Decoding
from headrace.decoding.conversion import bisected, check_growth, convert_rows, struct_of
from headrace.decoding.records import Ints, Records, Rejection, place_of
from headrace.decoding.registered import json_bodies
from headrace.decoding.shapes import Shape, observe_rows, partial_type
from headrace.tables.schemas import read_schema

Row = dict[str, Any]

_decode_strict_json = msgspec.json.Decoder().decode
_MALFORMED = (ValueError, TypeError, ArithmeticError, RecursionError, msgspec.DecodeError)


class Parsed(NamedTuple):
    """The rows of some of a partition's records, their offsets, and why the others have none."""

    partition: int
    offsets: Ints
    rows: list[Row]
    rejections: list[Rejection]

    def without(self, causes: dict[int, tuple[str, str]]) -> "Parsed":
        """Reject the rows with some indexes, each for a cause and with a detail."""
        if not causes:
            return self
        return Parsed(
            self.partition,
            np.delete(self.offsets, list(causes)),
            [row for index, row in enumerate(self.rows) if index not in causes],
            self.rejections + [Rejection(int(self.offsets[n]), *why) for n, why in causes.items()],
        )

    def place(self, index: int) -> str:
        return place_of(self.partition, int(self.offsets[index]))


def parse_json(text: bytes | str) -> Any:
    """Parse JSON, with the NaN and Infinity that Python writes. Raises `ValueError`."""
    try:
        return _decode_strict_json(text)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        value = json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"))
        msgspec.json.encode(value)  # This refuses half a surrogate pair, which Arrow cannot hold.
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    return value


def parse_records(records: Records, format: str) -> Parsed:
    partition, offsets = records.partition, records.offsets
    if format == "json":
        values = records.as_bytes(json_bodies(records))
        return parse_values(partition, offsets, values, parse_json, "not JSON")
    values, unpack = records.as_bytes(records.values), partial(msgpack.unpackb, timestamp=3)
    return parse_values(partition, offsets, values, unpack, "not msgpack")


def parse_values(
    partition: int,
    offsets: Ints,
    values: Sequence[bytes],
    parse: Callable[[bytes], Any],
    cause: str,
    failures: tuple[type[Exception], ...] = _MALFORMED,
) -> Parsed:
    """Parse each record's value. One that raises any of `failures` is rejected for `cause`."""
    rows, causes = [], {}
    for index, value in enumerate(values):
        try:
            if not isinstance(row := parse(value), dict):
                causes[index] = "not an object", f"it is a {type(row).__name__}"
        except failures as error:
            row, causes[index] = None, (cause, f"{type(error).__name__}: {error}")
        rows.append(row)
    return Parsed(partition, offsets, rows, []).without(causes)


def observe(parsed: Parsed) -> tuple[Parsed, Shape]:
    """Return the shape of the rows, after rejecting those that can have none."""
    try:
        return parsed, observe_rows(parsed.rows, parsed.place)
    except ValueError:
        attempts = bisected(lambda part: observe_rows(parsed.rows[part], str), len(parsed.rows))
        failed = ((part.start, error) for part, error in attempts if isinstance(error, Exception))
        parsed = parsed.without({at: ("not a row", str(error)) for at, error in failed})
        return parsed, observe_rows(parsed.rows, parsed.place)


def decode_freely(
    parsed: Parsed, decoding: Decoding, *, input_bytes: int
) -> tuple[Parsed, pa.StructArray, Shape]:
    """Decode rows in the types that they alone suggest, leaving out the fields that conflict."""
    if (wanted := decoding.fields) is not None:
        rows = [{key: row[key] for key in wanted if key in row} for row in parsed.rows]
        parsed = parsed._replace(rows=rows)
    parsed, shape = observe(parsed)
    if not shape.fields:
        return parsed, struct_of([], [], len(parsed.rows)), shape
    kind = partial_type(shape)
    check_growth(len(parsed.rows), kind, input_bytes=input_bytes)
    return parsed, pa.array(parsed.rows, kind), shape


def decode_strictly(
    parsed: Parsed, decoding: Decoding, *, input_bytes: int
) -> tuple[Parsed, pa.StructArray]:
    """Decode rows in a given schema, and reject those that do not fit it."""
    schema = read_schema(decoding.schema)
    check_growth(len(parsed.rows), pa.struct(schema), input_bytes=input_bytes)
    rows, misfits = convert_rows(parsed.rows, schema, coerced=decoding.coerced)
    return parsed.without(misfits), rows
