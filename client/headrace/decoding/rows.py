"""Decodes records that each hold one JSON or msgpack row into Arrow, a block at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import msgpack
import msgspec
import pyarrow as pa

from headrace.connection import feed
from headrace.errors import DataError
from headrace.records.batch import CODEC_BITS, records_of, split_batches
from headrace.records.kernel import list_records
from headrace.tables.blocks import empty_batch
from headrace.tables.declared_sizes import MAX_GROWTH_BYTES
from headrace.tables.nesting import infer_array
from headrace.tables.repeats import null_bytes
from headrace.units import format_size

Row = dict[str, Any]
Record = tuple[int, memoryview]
"""An offset and a value."""

_DECODERS: dict[str, Callable[[memoryview], Any]] = {
    "json": msgspec.json.Decoder().decode,
    "msgpack": partial(msgpack.unpackb, timestamp=3),
}
_BAD = (
    ValueError,
    TypeError,
    ArithmeticError,
    NotImplementedError,
    RecursionError,
    pa.ArrowException,
    msgspec.DecodeError,
)
"""The exceptions that mean a record is malformed or does not fit the schema."""


def records_in(batches: memoryview, block: feed.BlockRange) -> list[Record]:
    """Return the records of some Kafka batches that lie within a block's offsets."""
    found = []
    for header, batch in split_batches(batches):
        data = records_of(header, batch)
        if header.attributes & CODEC_BITS:
            data = memoryview(bytes(data))  # A view would keep 256 MiB of address space per batch.
        found += [
            (offset, data[at : at + max(size, 0)])
            for delta, _, at, size in list_records(data)
            if block.start_offset <= (offset := header.base_offset + delta) < block.end_offset
        ]
    return found


def infer_schema(records: Iterable[Record], codec: str) -> pa.Schema:
    """Infer each field's type from the majority of its values. Undecodable records are ignored."""
    values: dict[str, list[Any]] = {}
    for _, value in records:
        try:
            for name, cell in _row(value, codec).items():
                values.setdefault(name, []).append(cell)
        except _BAD:
            continue
    return pa.schema([(name, _usual_type(cells)) for name, cells in values.items()])


def _usual_type(cells: list[Any]) -> pa.DataType:
    kinds: dict[type, list[Any]] = {}
    for cell in cells:
        if cell is not None:
            kinds.setdefault(float if type(cell) is int else type(cell), []).append(cell)
    usual = max(kinds.values(), key=len, default=[])
    for sample in (usual, usual[:1]):
        try:
            return infer_array(sample).type
        except _BAD:
            continue
    return pa.null()


def decode_rows(
    records: Sequence[Record], codec: str, schema: pa.Schema, *, partition: int, skip_bad: bool
) -> pa.RecordBatch:
    """Decode records into one batch, ignoring fields outside `schema`.

    A bad record raises `DataError`, or is left out with `skip_bad`.
    """
    # Bound the memory first: a row takes room in every column, even those that its record lacks.
    least_bytes = len(records) * sum(null_bytes(field.type) for field in schema)
    if least_bytes > MAX_GROWTH_BYTES + sum(len(value) for _, value in records):
        raise DataError(
            f"{len(records):,} rows of this schema take {format_size(least_bytes)}, and a block "
            f"may grow by {format_size(MAX_GROWTH_BYTES)}; ask for fewer or narrower columns"
        )
    return _decode_rows(records, codec, schema, partition=partition, skip_bad=skip_bad)


def _decode_rows(
    records: Sequence[Record], codec: str, schema: pa.Schema, *, partition: int, skip_bad: bool
) -> pa.RecordBatch:
    """Decode all the records at once. On failure, bisect to isolate the bad ones."""
    try:
        return _to_batch([_row(value, codec) for _, value in records], schema)
    except MemoryError:
        raise  # pyarrow's MemoryError matches `_BAD`, but must not get a good record skipped.
    except _BAD as error:
        if len(records) > 1:
            half = len(records) // 2
            decode = partial(
                _decode_rows, codec=codec, schema=schema, partition=partition, skip_bad=skip_bad
            )
            return pa.concat_batches([decode(records[:half]), decode(records[half:])])
        if skip_bad:
            return empty_batch(schema)
        raise DataError(
            f"the record at partition {partition}, offset {records[0][0]} is not a {codec} row of "
            f'this stream ({error}); give the right schema=, or on_error="skip"'
        ) from None


def _row(value: memoryview, codec: str) -> Row:
    if not value:
        raise ValueError("it is empty, or a tombstone")
    row = _DECODERS[codec](value)
    if type(row) is not dict:
        raise ValueError(f"it holds a {type(row).__name__}")
    return row


def _to_batch(rows: list[Row], schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for field in schema:
        name = field.name
        try:
            arrays.append(_to_array([row.get(name) for row in rows], field.type))
        except MemoryError:
            raise
        except _BAD as error:
            raise ValueError(f"{name!r} should be {field.type}: {error}") from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _to_array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    """Convert values to a type without loss.

    The type is inferred and then cast, since direct conversion would truncate 1.5 to fit an
    integer.
    """
    if pa.types.is_uint64(kind) and float not in map(type, cells):
        return pa.array(cells, kind)
    array = infer_array(cells)
    if array.type == pa.null():
        return pa.nulls(len(cells), kind)
    if _family(array.type) != _family(kind) and not pa.types.is_temporal(kind):
        raise ValueError(f"it is {array.type}")
    return array.cast(kind)


def _family(kind: pa.DataType) -> str:
    """Return the class of types within which a cast is allowed."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_dictionary(kind):
        return _family(kind.value_type)
    if hasattr(kind, "value_type"):
        return "list"
    return str(kind).removeprefix("large_").partition("<")[0].partition("[")[0]
