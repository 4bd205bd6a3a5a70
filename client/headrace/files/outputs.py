"""Writing blocks to a file, in bounded memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from headrace.errors import DataError, Error, InvalidArgument
from headrace.files.ninja_output import ninja
from headrace.units import MIB

Write = Callable[[pa.RecordBatch], None]
_ROW_GROUP_BYTES = 32 * MIB


@contextmanager
def open_output(path: Path, schema: pa.Schema) -> Iterator[Write]:
    """Yield a function that takes the blocks. `path` is untouched unless all goes well."""
    writer = next((w for end, w in _WRITERS.items() if path.name.lower().endswith(end)), None)
    if writer is None:
        raise InvalidArgument(f"cannot tell the format of {path}; end it in {', '.join(_WRITERS)}")
    if path.is_dir():
        raise InvalidArgument(f"{path} is a folder already; remove it, or choose another name")
    try:
        with TemporaryDirectory(prefix=".headrace-", dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            with writer(draft, schema) as write:
                yield write
            for written in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with written.open("rb") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    except Error:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Error(f"cannot write {path}: {cause}; choose another place") from error
    except pa.ArrowException as error:
        raise DataError(
            f"cannot write {path}: {error}; use .parquet, or choose --column"
        ) from error


@contextmanager
def _parquet(path: Path, schema: pa.Schema) -> Iterator[Write]:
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

    with (
        pa.OSFile(bytes(path), "wb") as sink,
        pyarrow.parquet.ParquetWriter(sink, schema) as writer,
    ):
        yield write
        flush()


@contextmanager
def _csv(path: Path, schema: pa.Schema, *, compression: str | None = None) -> Iterator[Write]:
    for field in schema:
        if pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
            raise DataError(
                f"column {field.name!r} is {field.type}, which CSV cannot hold; "
                "export to .parquet, or choose other columns with --column"
            )
    with (
        pa.output_stream(pa.OSFile(bytes(path), "wb"), compression=compression) as sink,
        pyarrow.csv.CSVWriter(sink, schema) as writer,
    ):
        yield writer.write_batch


@contextmanager
def _json_lines(
    path: Path, schema: pa.Schema, *, compression: str | None = None
) -> Iterator[Write]:
    # As text already, because Python's own times have no nanoseconds.
    times = [field.name for field in schema if pa.types.is_timestamp(field.type)]
    plain = pa.schema([f.with_type(pa.string()) if f.name in times else f for f in schema])
    encoder = msgspec.json.Encoder()
    with pa.output_stream(pa.OSFile(bytes(path), "wb"), compression=compression) as sink:
        yield lambda block: sink.write(encoder.encode_lines(block.cast(plain).to_pylist()))


_WRITERS: dict[str, Callable[[Path, pa.Schema], AbstractContextManager[Write]]] = {
    ".parquet": _parquet,
    ".csv": _csv,
    ".csv.gz": partial(_csv, compression="gzip"),
    ".jsonl": _json_lines,
    ".jsonl.gz": partial(_json_lines, compression="gzip"),
    ".ninja": ninja,
}
