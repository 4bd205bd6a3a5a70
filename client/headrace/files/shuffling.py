"""Shuffles a load's rows in bounded memory, by an external sort on a hash of each row's number.

The order depends on the number of rows alone, not on memory or on how the files were read in parts.
A resumed load relies on that, since it knows its missing rows only by their places in this order.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np
import pyarrow as pa

from headrace.errors import Error
from headrace.tables.failures import as_data_error
from headrace.tables.hashing import Words, splitmix64
from headrace.tables.numbers import arrow_of, view_of
from headrace.units import MIB

_MEMORY_BYTES = 64 * MIB
_BUCKET_BITS = 6


def shuffled(
    tables: Iterable[pa.Table], *, memory_bytes: int = _MEMORY_BYTES
) -> Iterator[pa.Table]:
    """Yield the rows of some tables of one schema, shuffled. Raises `headrace.Error`."""
    with as_data_error("pyarrow cannot shuffle these rows"):
        try:
            for table in _sorted(_with_keys(tables), 64, memory_bytes):
                yield table.remove_column(0)
        except OSError as error:
            raise Error(
                f"cannot shuffle in {gettempdir()} ({error}); set TMPDIR to a folder with room for "
                "the rows"
            ) from error


def _with_keys(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Put a distinct random key before each row."""
    first = 0
    for table in tables:
        numbers = np.arange(first, first := first + table.num_rows, dtype=np.uint64)
        yield table.add_column(0, "", arrow_of(splitmix64(numbers)))


def _sorted(tables: Iterator[pa.Table], bits: int, memory_bytes: int) -> Iterator[pa.Table]:
    """Sort tables whose keys differ only in their lowest `bits`."""
    held, held_bytes = [], 0
    for table in tables:
        held.append(table)
        if (held_bytes := held_bytes + table.nbytes) > memory_bytes and sum(map(len, held)) > 1:
            break
    else:
        if held:
            yield _in_order(pa.concat_tables(held))[0]
        return
    bits = max(bits - _BUCKET_BITS, 0)
    with TemporaryDirectory(prefix="headrace-") as scratch:
        paths = [Path(scratch, str(number)) for number in range(2**_BUCKET_BITS)]
        _spill(chain((held.pop() for _ in range(len(held))), tables), table.schema, paths, bits)
        for path in paths:
            with pa.OSFile(bytes(path)) as file:
                parts = (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
                yield from _sorted(parts, bits, memory_bytes)
            path.unlink()


def _spill(tables: Iterable[pa.Table], schema: pa.Schema, paths: list[Path], bits: int) -> None:
    """Write each row to the file that the bits of its key above `bits` choose."""
    with ExitStack() as stack:
        files = [stack.enter_context(pa.OSFile(bytes(path), "wb")) for path in paths]
        writers = [stack.enter_context(pa.ipc.new_stream(file, schema)) for file in files]
        for table, keys in map(_in_order, tables):
            buckets = (keys >> np.uint64(bits)).astype(np.int64) % len(paths)
            bounds = buckets.searchsorted(np.arange(len(paths) + 1)).tolist()
            for writer, (start, end) in zip(writers, pairwise(bounds), strict=True):
                if start < end:
                    writer.write_table(table[start:end])


def _in_order(table: pa.Table) -> tuple[pa.Table, Words]:
    keys = view_of(table.column(0).combine_chunks())
    order = keys.argsort()
    return table.take(arrow_of(order)), keys[order]
