"""Decodes records that each hold one object, in JSON or msgpack, and so have no declared types."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np
import pyarrow as pa

from headrace.connection.feed import Decoding
from headrace.decoding.conversion import check_growth, convert_rows
from headrace.decoding.records import Ints, Records, Rejection, place_of
from headrace.decoding.registered import json_bodies
from headrace.decoding.shapes import Shape, observe_rows, partial_type
from headrace.errors import DataError
from headrace.tables.schemas import read_schema

Row = dict[str, Any]
_Tree = dict[str, Any]
"""The wanted keys of an object, each with a `_Tree` of its own, or None for its whole value."""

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
    values = records.as_bytes(records.values)
    return parse_values(partition, offsets, values, _parse_msgpack, "not msgpack")


def _parse_msgpack(value: bytes) -> Any:
    try:
        row = msgpack.unpackb(value, timestamp=3)
    except ValueError:  # The hook is slow, so it is kept for the records that may need it.
        row = msgpack.unpackb(value, timestamp=3, strict_map_key=False, object_pairs_hook=_named)
    return with_text_keys(row)


def _named(pairs: Iterable[tuple[Any, Any]]) -> Row:
    """Make a map's integer keys text, as they would be in JSON."""
    return {str(key) if type(key) is int else key: value for key, value in pairs}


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


def with_text_keys(row: Any) -> Any:
    """Return a parsed value. Raises `ValueError` if it is a dict with a key that is no name."""
    if isinstance(row, dict) and not all(isinstance(key, str) for key in row):
        raise ValueError("it has a key that is not text")
    return row


def decode_freely(
    parsed: Parsed, decoding: Decoding, *, input_bytes: int
) -> tuple[pa.StructArray | None, Shape]:
    """Decode rows in the types that they alone suggest, leaving out the fields that conflict.

    Returns no array if the rows have too many fields between them for one.
    """
    rows = parsed.rows
    if decoding.fields is not None:
        wanted = _tree_of(decoding.fields)
        rows = [_pruned(row, wanted) for row in rows]
    shape = observe_rows(rows, parsed.place)
    if shape.map_values:
        return None, shape
    kind = partial_type(shape) if rows else pa.struct([])
    try:
        check_growth(len(rows), kind, input_bytes=input_bytes)
    except DataError:
        return None, shape
    return pa.array(rows, kind), shape


def _tree_of(names: Sequence[str]) -> _Tree:
    """Return the keys that some names could lead through, since a key may have dots itself."""
    within = defaultdict(list)
    for name in names:
        for at in (at for at, character in enumerate(name) if character == "."):
            within[name[:at]].append(name[at + 1 :])
    return {key: _tree_of(rest) for key, rest in within.items()} | dict.fromkeys(names)


def _pruned(value: Any, wanted: _Tree | None) -> Any:
    if wanted is None or not isinstance(value, dict):
        return value
    return {key: _pruned(value[key], inner) for key, inner in wanted.items() if key in value}


def decode_strictly(
    parsed: Parsed, decoding: Decoding, *, input_bytes: int
) -> tuple[Parsed, pa.StructArray]:
    """Decode rows in a given schema, and reject those that do not fit it."""
    schema = read_schema(decoding.schema)
    check_growth(len(parsed.rows), pa.struct(schema), input_bytes=input_bytes)
    rows, misfits = convert_rows(parsed.rows, schema, coerced=decoding.coerced)
    return parsed.without(misfits), rows
