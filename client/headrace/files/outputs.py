"""Writing blocks to a file, in bounded memory."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from headrace.errors import DataError, Error, InvalidArgument
from headrace.units import MIB

Write = Callable[[pa.RecordBatch], None]
_ROW_GROUP_BYTES = 32 * MIB


@contextmanager
def open_output(path: Path, schema: pa.Schema) -> Iterator[Write]:
    """Yield a function that takes the blocks. `path` is untouched unless all goes well."""
    writer = next((w for end, w in _WRITERS.items() if path.name.lower().endswith(end)), None)
    if writer is None:
        raise InvalidArgument(f"cannot tell the format of {path}; end it in {', '.join(_WRITERS)}")
    draft = path.with_name(f".headrace-{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            with writer(os.fsencode(draft), schema) as write:
                yield write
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
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def _parquet(path: bytes, schema: pa.Schema) -> Iterator[Write]:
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

    with pa.OSFile(path, "wb") as sink, pyarrow.parquet.ParquetWriter(sink, schema) as writer:
        yield write
        flush()


@contextmanager
def _csv(path: bytes, schema: pa.Schema, *, compression: str | None = None) -> Iterator[Write]:
    for field in schema:
        if pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
            raise DataError(
                f"column {field.name!r} is {field.type}, which CSV cannot hold; "
                "export to .parquet, or choose other columns with --column"
            )
    with (
        pa.output_stream(pa.OSFile(path, "wb"), compression=compression) as sink,
        pyarrow.csv.CSVWriter(sink, schema) as writer,
    ):
        yield writer.write_batch


_WRITERS: dict[str, Callable[[bytes, pa.Schema], AbstractContextManager[Write]]] = {
    ".parquet": _parquet,
    ".csv": _csv,
    ".csv.gz": partial(_csv, compression="gzip"),
}
