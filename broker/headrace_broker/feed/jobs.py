"""The feed's work that runs in the sandbox's child processes, or in a thread.

Each function imports pyarrow only when it is called, so that a broker which merely names one, to
send it to a child, never loads pyarrow. Arguments and results are picklable, and hold no
memoryview: a PickleBuffer of one can crash Python's collector.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.connection import feed
from headrace.connection.feed import BlockRange, Decoding, DecodingReport, Query
from headrace.connection.times import TimeWindow
from headrace.mapping import map_file
from headrace_broker.feed.blocks import is_run, value_at
from headrace_broker.log.index import TableIndex

Load = Callable[[], bytes | memoryview]
"""A function that returns a table's batches, or a decoded block."""
Blocks = Sequence[tuple[BlockRange, Load]]


class Records(NamedTuple):
    """The arguments of `decode_records` that differ between a job's blocks."""

    batches: bytes | bytearray
    block: BlockRange
    window: TimeWindow
    fatal_offsets: tuple[int, ...] = ()


def decode(
    job: Iterable[Records], decoding: Decoding
) -> tuple[list[DecodingReport], bytes, list[tuple[int, int]]]:
    """Return each block's report, the decoded blocks end to end, and their positions and sizes."""
    from headrace.decoding.blocks import decode_records
    from headrace_broker.feed.projection import refusing

    reports, parts, spans, position = [], [], [], 0
    gc.disable()  # Parsed rows have no cycles, and collections would take a third of the time.
    try:
        for batches, block, window, fatal_offsets in job:
            with refusing():
                report, rows = decode_records(
                    bytes(batches), block, window, decoding, fatal_offsets
                )
            reports.append(report)
            if rows is not None:
                parts += [rows, feed.padding(rows.size)]
                spans.append((position, rows.size))
                position += feed.padded(rows.size)
    finally:
        gc.enable()
    return reports, b"".join(parts), spans


def merge_shapes(shapes: list[bytes]) -> bytes:
    from headrace.decoding import shapes as merging

    return merging.merge_shapes(map(merging.Shape.decode, shapes)).encode()


def candidates(tables: TableIndex, schemas: dict[int, bytes], query: Query) -> list[int]:
    from headrace_broker.feed import projection

    return projection.candidates(tables, schemas, query)


def count(blocks: Blocks, query: Query) -> list[tuple[int, int]]:
    from headrace_broker.feed import projection

    return projection.count(_loaded(blocks), query)


def extract(blocks: Blocks, query: Query, max_bytes: int) -> list[memoryview]:
    """Return each block as a table with the query applied, stopping once `max_bytes` is reached.

    The limit is checked again here, since a table may be far larger than it was when compressed.
    """
    tables, size_bytes = [], 0
    for block, data in _loaded(blocks):
        if query.decode or query.columns is not None or query.drops_rows or is_run(block):
            from headrace_broker.feed.projection import apply_query

            tables.append(apply_query(data, block, query))
        else:
            tables.append(value_at(data, block.start_offset))
        if (size_bytes := size_bytes + len(tables[-1])) >= max_bytes:
            break
    return tables


def extract_copies(blocks: Blocks, query: Query, max_bytes: int) -> list[bytes]:
    return list(map(bytes, extract(blocks, query, max_bytes)))


def mapped(path: Path, position: int, size_bytes: int) -> memoryview:
    """A `Load` of bytes in a slab, which the broker has leased for as long as the job runs."""
    with path.open("rb", buffering=0) as file:
        return map_file(file.fileno(), position + size_bytes, writable=False)[position:]


def _loaded(blocks: Blocks) -> Iterator[tuple[BlockRange, memoryview]]:
    return ((block, memoryview(load())) for block, load in blocks)
