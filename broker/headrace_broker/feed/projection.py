"""Column projection and row filtering: the part of the feed that needs pyarrow.

This module is imported on first use, in a worker thread or a sandbox process.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import pyarrow as pa

from headrace.connection.feed import BlockRange, Query
from headrace.decoding.metadata import metadata_of
from headrace.decoding.records import Records
from headrace.decoding.selection import Selection
from headrace.errors import DataError, InvalidArgument, MissingExtra
from headrace.tables.blocks import encode_block
from headrace.tables.schemas import read_schema
from headrace.tables.statistics import may_match
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.blocks import compacted_away, is_run, value_at
from headrace_broker.log.index import TableIndex

_selection = lru_cache(maxsize=8)(Selection)


@contextmanager
def refusing() -> Iterator[None]:
    """Translate errors that a client's query or data causes into `ApiError`."""
    try:
        yield
    except InvalidArgument as error:
        raise ApiError(Code.INVALID_REQUEST, str(error)) from None
    except MemoryError:
        raise
    except (DataError, MissingExtra, pa.ArrowException) as error:
        raise ApiError(Code.INVALID_RECORD, str(error)) from None


def _flat_rows(selection: Selection, data: memoryview, block: BlockRange) -> pa.RecordBatch:
    """Return the rows of a decoded block, or of the tables in some batches."""
    query, metadata = selection.query, None
    if query.decode:
        return selection.decode(pa.py_buffer(data), block)
    if not (query.metadata or is_run(block)):
        return selection.decode(pa.py_buffer(value_at(data, block.start_offset)), block)
    records = Records.of(data, block)
    if len(records) < block.end_offset - block.start_offset:
        raise compacted_away(
            min({*range(block.start_offset, block.end_offset)} - {*records.offsets})
        )
    if query.metadata:
        metadata = metadata_of(records, with_headers="headers" in query.metadata)
    values = records.as_bytes(records.values)
    if is_run(block):
        return selection.decode_run(values, block, metadata)
    return selection.decode(pa.py_buffer(values[0]), block, metadata)


def apply_query(data: memoryview, block: BlockRange, query: Query) -> memoryview:
    """Return a block as a serialised table with only the query's columns and rows."""
    with refusing():
        selection = _selection(query)
        rows = selection.filter_and_project(_flat_rows(selection, data, block))
        return memoryview(encode_block(rows)).cast("B")


def count(blocks: Iterable[tuple[BlockRange, memoryview]], query: Query) -> list[tuple[int, int]]:
    """Return, for each block, how many rows it has and `Selection.count` of them."""
    with refusing():
        selection = _selection(query)
        decoded = (_flat_rows(selection, data, block) for block, data in blocks)
        return [(rows.num_rows, selection.count(rows)) for rows in decoded]


def candidates(tables: TableIndex, schemas: Mapping[int, bytes], query: Query) -> list[int]:
    """Return the indexes in `tables` of the tables whose statistics may match the filters."""
    by_schema = defaultdict(list)
    for place, schema_id in enumerate(tables.schema_ids):
        by_schema[schema_id].append(place)
    found = []
    with refusing():
        for schema_id, places in by_schema.items():
            statistics = [tables.statistics[place] for place in places]
            possible = may_match(
                statistics, read_schema(schemas[schema_id]), _selection(query).filters
            )
            found += [places[number] for number in possible.nonzero()[0]]
    return sorted(found)
