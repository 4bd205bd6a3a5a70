"""Writing blocks to a file, in bounded memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from headrace.errors import DataError, Error, InvalidArgument
from headrace.files import writers
from headrace.files.ninja_output import ninja
from headrace.files.writers import Write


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
def _file(
    writer: writers.Writer, path: Path, schema: pa.Schema, *, compression: str | None = None
) -> Iterator[Write]:
    with (
        pa.output_stream(pa.OSFile(bytes(path), "wb"), compression=compression) as sink,
        writer(sink, schema) as write,
    ):
        yield write


_WRITERS: dict[str, Callable[[Path, pa.Schema], AbstractContextManager[Write]]] = {
    ".parquet": partial(_file, writers.parquet),
    ".csv": partial(_file, writers.csv),
    ".csv.gz": partial(_file, writers.csv, compression="gzip"),
    ".jsonl": partial(_file, writers.json_lines),
    ".jsonl.gz": partial(_file, writers.json_lines, compression="gzip"),
    ".ninja": ninja,
}
