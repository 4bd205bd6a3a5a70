"""Writes blocks to a file for `headrace export`, in bounded memory. The suffix sets the format."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, Error, InvalidArgument, importing_extra
from headrace.files import writers
from headrace.files.writers import Write
from headrace.stream.arrays import Array, make_columns


@contextmanager
def open_output(path: Path, schema: pa.Schema) -> Iterator[Write]:
    """Yield a function that writes one block.

    The output goes to a temporary file, which is synced and renamed to `path` only on success.
    """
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
        other = ".jsonl" if path.suffix.lower() == ".parquet" else ".parquet"
        raise DataError(f"cannot write {path}: {error}; use {other}, or choose --column") from error


@contextmanager
def _file(
    writer: writers.Writer, path: Path, schema: pa.Schema, *, compression: str | None = None
) -> Iterator[Write]:
    with (
        pa.output_stream(pa.OSFile(bytes(path), "wb"), compression=compression) as sink,
        writer(sink, schema) as write,
    ):
        yield write


@contextmanager
def ninja(path: Path, schema: pa.Schema) -> Iterator[Write]:
    """Write a mmap-ninja dataset: a folder with one memory map per column."""
    with importing_extra("a .ninja export", extra="ninja", mmap_ninja="mmap-ninja"):
        import mmap_ninja
    # mmap-ninja has no nulls. NaN stands in for a null float; other types have no substitute.
    fills = {field.name: np.nan for field in schema if pa.types.is_floating(field.type)}
    columns = make_columns(schema, fills)
    path.mkdir()

    def write(block: pa.RecordBatch) -> None:
        for name, array in zip(columns, block.columns if block.num_rows else (), strict=False):
            if array.null_count and name not in fills:
                raise DataError(
                    f"column {name!r} has nulls, which mmap-ninja cannot hold; "
                    "choose other columns with --column, or export to .parquet"
                )
            folder = path / (quote(name, safe=" ").replace(".", "%2E") or "%")
            _append(mmap_ninja, folder, name, columns[name](array))

    yield write


def _append(library: Any, folder: Path, name: str, values: Array) -> None:
    if values.dtype != object:
        (library.np_extend_dir if folder.exists() else library.np_from_ndarray)(folder, values)
    elif isinstance(values[0], str):
        library.StringsMmap(folder).extend(list(values))
    elif isinstance(values[0], bytes):
        library.RaggedMmap(folder, mode="r+").extend([np.frombuffer(v, np.uint8) for v in values])
    elif isinstance(values[0], np.ndarray) and values[0].dtype != object:
        library.RaggedMmap(folder, mode="r+").extend(list(values))
    else:
        raise DataError(f"mmap-ninja cannot hold column {name!r}; choose others with --column")


_WRITERS: dict[str, Callable[[Path, pa.Schema], AbstractContextManager[Write]]] = {
    ".parquet": partial(_file, writers.parquet),
    ".csv": partial(_file, writers.csv),
    ".csv.gz": partial(_file, writers.csv, compression="gzip"),
    ".jsonl": partial(_file, writers.json_lines),
    ".jsonl.gz": partial(_file, writers.json_lines, compression="gzip"),
    ".ninja": ninja,
}
