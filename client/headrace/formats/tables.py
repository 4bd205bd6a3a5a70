"""Tables as blocks: Arrow IPC streams of one record batch, each the value of one record."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, InvalidArgument
from headrace.units import format_size

_MARGIN = 0.98


def encode_block(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def decode_block(value: pa.Buffer) -> pa.RecordBatch:
    """Return a batch that shares `value`'s memory. Raises `DataError`."""
    try:
        reader = pa.ipc.open_stream(value)
        batches = list(reader) or [pa.RecordBatch.from_pylist([], reader.schema)]
        for batch in batches:
            batch.validate()
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"a record is not a valid Arrow table: {error}") from None


def split_table(table: pa.Table, max_bytes: int) -> Iterator[tuple[pa.Buffer, pa.RecordBatch]]:
    """Yield blocks of at most `max_bytes`, and their rows. An empty table makes one."""
    if not table.num_rows:
        empty = pa.RecordBatch.from_pylist([], table.schema)
        yield encode_block(empty), empty
    start = 0
    rows = max(1, int(table.num_rows * _MARGIN * max_bytes / max(table.nbytes, 1)))
    while start < table.num_rows:
        columns = table.slice(start, rows).columns
        arrays = [_standalone(column, max_bytes) for column in columns]
        batch = pa.RecordBatch.from_arrays(arrays, schema=table.schema)
        block = encode_block(batch)
        if block.size <= max_bytes:
            yield block, batch
            start += batch.num_rows
        elif batch.num_rows == 1:
            raise DataError(
                f"row {start} takes {format_size(block.size)}, and a block holds "
                f"{format_size(max_bytes)}; raise the block size and the topic's max.message.bytes"
            )
        rows = max(1, int(batch.num_rows * _MARGIN * max_bytes / block.size))


def _standalone(column: pa.ChunkedArray, max_bytes: int) -> pa.Array:
    """Return a slice as one array, without the data that it shares with the rest of its table."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = array.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return array.cast(pa.large_binary()).cast(kind)
    if pa.types.is_dictionary(kind) and array.dictionary.nbytes > max_bytes // 8:
        used = array.indices.unique().drop_null().sort()
        indices = pc.index_in(array.indices, used).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(
            indices, array.dictionary.take(used), ordered=kind.ordered
        )
    return array


def as_table(data: Any) -> pa.Table:
    """Convert what `send_table` accepts. Raises `InvalidArgument`."""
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
    if getattr(values, "ndim", 1) < 2:
        return np.asarray(values) if hasattr(values, "detach") else values
    values = np.ascontiguousarray(values)
    flat = pa.array(values.reshape(-1))
    storage = pa.FixedSizeListArray.from_arrays(flat, prod(values.shape[1:]))
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(flat.type, values.shape[1:]), storage
    )
