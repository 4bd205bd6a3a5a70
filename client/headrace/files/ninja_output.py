"""A topic as a mmap-ninja dataset: a folder with one memory map per column."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, importing_extra
from headrace.stream.arrays import Array, make_columns


@contextmanager
def ninja(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
    with importing_extra("a .ninja export", extra="ninja", mmap_ninja="mmap-ninja"):
        import mmap_ninja
    # It has no nulls. NaN says the same of a float, and nothing does of the other types.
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
