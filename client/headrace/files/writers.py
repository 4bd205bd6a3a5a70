"""Writers of blocks to a byte stream, as Arrow, Parquet, CSV or JSON Lines. None needs to seek."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from headrace.errors import DataError
from headrace.units import MIB

_ROW_GROUP_BYTES = 32 * MIB

Write = Callable[[pa.RecordBatch], None]
Writer = Callable[[pa.NativeFile, pa.Schema], AbstractContextManager[Write]]


@contextmanager
def arrow(sink: pa.NativeFile, schema: pa.Schema) -> Iterator[Write]:
    with pa.ipc.new_stream(sink, schema) as writer:
        yield writer.write_batch


@contextmanager
def parquet(sink: pa.NativeFile, schema: pa.Schema) -> Iterator[Write]:
    group: list[pa.RecordBatch] = []
    group_bytes = 0

    def flush() -> None:
        nonlocal group_bytes
        writer.write_table(pa.Table.from_batches(group, schema))
        group.clear()
        group_bytes = 0

    def write(block: pa.RecordBatch) -> None:
        nonlocal group_bytes
        if group_bytes >= _ROW_GROUP_BYTES:
            flush()
        group.append(block)
        group_bytes += block.nbytes

    with pyarrow.parquet.ParquetWriter(sink, schema, write_page_checksum=True) as writer:
        yield write
        flush()


@contextmanager
def csv(sink: pa.NativeFile, schema: pa.Schema) -> Iterator[Write]:
    for field in schema:
        if pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
            raise DataError(
                f"column {field.name!r} is {field.type}, which CSV cannot hold; "
                "use Parquet, or choose other columns"
            )
    with pyarrow.csv.CSVWriter(sink, schema) as writer:
        yield writer.write_batch


@contextmanager
def json_lines(sink: pa.NativeFile, schema: pa.Schema) -> Iterator[Write]:
    # Convert timestamps to text in Arrow, because Python's datetime has no nanoseconds.
    times = [field.name for field in schema if pa.types.is_timestamp(field.type)]
    plain = pa.schema([f.with_type(pa.string()) if f.name in times else f for f in schema])
    encoder = msgspec.json.Encoder(enc_hook=_nanosecond_text)

    def write(block: pa.RecordBatch) -> None:
        columns = map(_values, plain.names, block.cast(plain).columns)
        rows = [dict(zip(plain.names, row, strict=True)) for row in zip(*columns, strict=True)]
        sink.write(encoder.encode_lines(rows))

    yield write


def _values(name: str, column: pa.Array) -> list[Any]:
    """Return a column's values, with maps as objects. Headers may repeat a name, so stay pairs."""
    has_objects = "map<" in str(column.type) and name != "_headers"
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="strict" if has_objects else None)
    except (KeyError, ValueError) as error:
        raise DataError(f"JSON cannot hold column {name!r} ({error}); use Parquet") from None
    return values


def _nanosecond_text(value: Any) -> str:
    """Write pandas' times, which pyarrow gives for nanoseconds, in ISO 8601 as msgspec would."""
    if hasattr(value, "total_seconds"):
        seconds = Decimal(value.value).scaleb(-9).normalize()
        return f"{'-' * (seconds < 0)}PT{abs(seconds):f}S"
    return str(value.isoformat())
