"""Splitting tables into blocks, and decoding blocks safely.

A *block* is the value of one Kafka record: an Arrow IPC stream. Headrace writes one Arrow record
batch per block, but reads blocks that have several.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, InvalidArgument
from headrace.tables.declared_sizes import check_schema, check_stream
from headrace.tables.failures import as_data_error
from headrace.tables.nesting import check_nesting
from headrace.tables.outline import split_messages
from headrace.tables.repeats import check_repeats
from headrace.tables.schemas import conform, with_read_types, without_views
from headrace.units import format_size

MAX_COLUMNS = 50_000
_MANY_COLUMNS = 100
_MARGIN = 0.98
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_USE_A_TENSOR = (
    'put columns of one type into one tensor column, as send_table does with {"x": matrix} and '
    "`headrace load` with an .npy file"
)


def encode_block(batch: pa.RecordBatch) -> pa.Buffer:
    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return int(sink.tell())

    # Measure first and allocate once, because a growing buffer would be copied several times.
    block = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(block))
    return block


def decode_block(value: pa.Buffer, columns: Collection[str] | None = None) -> pa.RecordBatch:
    """Validate an untrusted block and return its rows. Raises `DataError`.

    The result shares `value`'s memory, unless the block is compressed or has several batches. Only
    `columns` are kept, and only their offsets, indices and text are validated in full.
    """
    with as_data_error("a record is not a valid Arrow table", foreign=True):
        repeats = check_stream(memoryview(value).cast("B"))
        reader = pa.ipc.open_stream(value)
        batches = list(reader) or [empty_batch(reader.schema)]
        if columns is not None and len(columns) < batches[0].num_columns:
            kept = [index for index, name in enumerate(reader.schema.names) if name in columns]
            batches = [batch.select(kept) for batch in batches]
        if repeats:
            check_repeats(batches)
        for batch in batches:
            batch.validate(full=True)
        if repeats:
            batches = list(map(_joinable, batches))
        if len(batches) == 1:
            return batches[0]
        schema = with_read_types(batches[0].schema)
        return pa.concat_batches([conform(batch, schema) for batch in batches])


def decode_run(values: Sequence[bytes], schema: pa.Schema) -> tuple[pa.RecordBatch, list[int]]:
    """Validate untrusted blocks, and return their rows in `schema`, and how many each block has.

    Raises `DataError`. Call this only under a memory limit: for speed, it may skip the limits on
    the sizes that the blocks declare.
    """
    names = frozenset(schema.names)
    with as_data_error("a record is not a valid Arrow table", foreign=True):
        if (batches := _read_as_one_stream(values)) is None:
            batches = [conform(decode_block(pa.py_buffer(each), names), schema) for each in values]
        return conform(pa.concat_batches(batches), schema), list(map(len, batches))


def _read_as_one_stream(values: Sequence[bytes]) -> list[pa.RecordBatch] | None:
    """Parse the schema once, if all blocks have the same plain one and a single batch each."""
    schema = values[0][: split_messages(memoryview(values[0]))[0][-1]]
    start, end = len(schema), -len(_END_OF_STREAM)
    bodies = [v[start:end] for v in values if v.startswith(schema) and v.endswith(_END_OF_STREAM)]
    if len(bodies) < len(values) or not all(bodies) or check_schema(schema):
        return None
    batches = list(pa.ipc.open_stream(b"".join([schema, *bodies])))
    pa.Table.from_batches(batches).validate(full=True)
    return batches if len(batches) == len(values) else None


def _joinable(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Move nulls from dictionaries to their indices, so that pyarrow can concatenate the batch."""
    for place, array in enumerate(batch.columns):
        if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
            is_valid = array.dictionary.is_valid()
            kept = pc.subtract(pc.cumulative_sum(is_valid.cast(pa.int64())), 1)
            indices = pc.if_else(is_valid, kept, None).take(array.indices)
            array = pa.DictionaryArray.from_arrays(
                indices.cast(array.type.index_type),
                array.dictionary.cast(without_views(array.type.value_type)).drop_null(),
                ordered=array.type.ordered,
            )
            batch = batch.set_column(place, batch.schema.field(place).with_type(array.type), array)
    return batch


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def split_table(table: pa.Table, max_bytes: int) -> Iterator[tuple[pa.Buffer, pa.RecordBatch]]:
    """Split a table into blocks of at most `max_bytes`, and yield each with the rows in it.

    An empty table gives one block, which carries the schema. Raises `DataError` if a single row
    does not fit.
    """
    check_column_count(table.num_columns)
    if not table.num_rows:
        empty = empty_batch(table.schema)
        yield encode_block(empty), empty
    # Chunks need types in which they can be concatenated. View types must go too, because a slice
    # of a view column would carry the whole column's text into its block.
    if any(c.num_chunks > 1 or without_views(c.type) != c.type for c in table.columns):
        table = _with_joinable_chunks(table)
    encoded = [n for n, kind in enumerate(table.schema.types) if pa.types.is_dictionary(kind)]
    start = 0
    rows = max(1, int(table.num_rows * _MARGIN * max_bytes / max(table.nbytes, 1)))
    while start < table.num_rows:
        [batch] = table.slice(start, rows).combine_chunks().to_batches()
        for place in encoded:
            array = _without_unused(batch.column(place), max_bytes)
            batch = batch.set_column(place, table.schema.field(place), array)
        block = encode_block(batch)
        if block.size <= max_bytes:
            if not _is_within_limits(block, batch):
                rows = batch.num_rows // 2
                continue
            yield block, batch
            start += batch.num_rows
        elif batch.num_rows == 1:
            check_columns(table.schema, row_bytes=batch.nbytes, max_bytes=max_bytes)
            raise DataError(
                f"row {start} takes {format_size(block.size)}, and a block holds "
                f"{format_size(max_bytes)}; raise the block size and the topic's max.message.bytes"
            )
        rows = max(1, int(batch.num_rows * _MARGIN * max_bytes / block.size))


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise DataError(f"a table may have {MAX_COLUMNS:,} columns, not {count:,}; {_USE_A_TENSOR}")


def check_columns(schema: pa.Schema, *, row_bytes: int, max_bytes: int) -> None:
    """For a row that does not fit a block, raise `DataError` if its columns' number is why."""
    header_bytes = encode_block(empty_batch(schema.remove_metadata())).size
    if header_bytes > max(row_bytes, max_bytes // 2) and len(schema) >= _MANY_COLUMNS:
        raise DataError(
            f"{len(schema):,} columns are too many for a block of {format_size(max_bytes)}: every "
            f"block spends {format_size(header_bytes)} on their names and types, beside rows of "
            f"{format_size(row_bytes)}; {_USE_A_TENSOR}, or raise the block size and "
            "the topic's max.message.bytes"
        )


def _with_joinable_chunks(table: pa.Table) -> pa.Table:
    schema = with_read_types(table.schema)
    if schema == table.schema and not any(map(pa.types.is_dictionary, schema.types)):
        return table
    batches = (conform(_joinable(batch), schema) for batch in table.to_batches())
    return pa.Table.from_batches(batches, schema)


def _is_within_limits(block: pa.Buffer, batch: pa.RecordBatch) -> bool:
    """Return whether a block is within the size limits that `decode_block` enforces.

    Raises `DataError` if it is not and has only one row, since splitting it cannot help.
    """
    try:
        if check_stream(memoryview(block).cast("B")):
            check_repeats([batch])
    except ValueError as error:
        if batch.num_rows == 1:
            raise DataError(f"no stream could read this table: {error}") from None
        return False
    return True


def _without_unused(array: pa.DictionaryArray, max_bytes: int) -> pa.Array:
    """Return a slice of a dictionary column without the unused entries, if it has many."""
    kind = array.type
    if array.dictionary.nbytes > max_bytes // 8:
        used = array.indices.unique().drop_null().sort()
        indices = pc.index_in(array.indices, used).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(
            indices, array.dictionary.take(used), ordered=kind.ordered
        )
    return array


def as_table(data: Any) -> pa.Table:
    """Convert anything that `Producer.send_table` accepts to a table. Raises `InvalidArgument`."""
    try:
        if isinstance(data, Mapping):
            table = pa.table({name: _as_array(values) for name, values in data.items()})
        elif type(data).__module__.startswith("pandas"):
            named_index = any(name is not None for name in data.index.names)
            table = pa.Table.from_pandas(data, preserve_index=named_index).replace_schema_metadata()
        else:
            table = pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidArgument(
            f"cannot make a table of this {type(data).__name__} ({error}); pass a pyarrow table, "
            "a pandas DataFrame, or a dict of equally long arrays"
        ) from error
    names = table.column_names
    if not names or len(set(names)) < len(names):
        raise InvalidArgument(f"a table needs columns with distinct names, not {names}")
    return table


def _as_array(values: Any) -> Any:
    """Prepare one column for pyarrow. A multidimensional array becomes a tensor column."""
    check_nesting(values)
    if getattr(values, "ndim", 1) < 2:
        return np.asarray(values) if hasattr(values, "detach") else values
    values = np.ascontiguousarray(values)
    flat = pa.array(values.reshape(-1))
    storage = pa.FixedSizeListArray.from_arrays(flat, prod(values.shape[1:]))
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(flat.type, values.shape[1:]), storage
    )
