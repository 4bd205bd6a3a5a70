"""Whatever a producer calls a table, the feed and the trainer give sound rows or a typed error."""

from functools import partial

import numpy as np
import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.selection import Selection
from headrace.errors import Error
from headrace.records.batch import build_batch
from headrace.stream.formats import FormatChoice
from headrace.tables.blocks import decode_block
from headrace.tables.filters import encode_filters
from headrace.tables.outline import read_outline
from headrace.tables.schemas import merge_schemas, read_schema
from headrace_broker.errors import ApiError
from headrace_broker.feed import projection
from headrace_broker.log.index import TableIndex
from tests.fuzz.streams import some_stream, spoiled, stream_of

_BLOCK = feed.BlockRange(0, 0, 1)
_NEIGHBOUR = stream_of(pa.record_batch({"id": range(100)}))
"""A sound table in the same topic, which takes on the other's columns as nulls."""
_FILTERS = [*[None] * 4, *[[("id", ">", 1)]] * 4, [("a", "!=", 2)], [("a", "in", ["a", "z"])]]


def _typed(error, step):
    try:
        step()
    except error as refusal:
        cause = refusal
        while cause := cause.__context__:
            assert not isinstance(cause, MemoryError), "only a failed allocation stopped it"
        return False
    return True


def _query(rng, value):
    schemas = [read_schema(bytes(read_outline(memoryview(v)).schema)) for v in (value, _NEIGHBOUR)]
    schema = merge_schemas(schemas, of="the topic")
    columns = rng.choice([None, (rng.choice(schema.names),)])
    return feed.Query(
        schema.serialize().to_pybytes(), columns, encode_filters(rng.choice(_FILTERS))
    )


def _serve(rng, value, query):
    outline = read_outline(memoryview(value))
    if outline and query.filters:
        (tables := TableIndex.empty()).extend([[0]] * 5 + [[rng.randbytes(16 * rng.randrange(5))]])
        projection.candidates(tables, {0: bytes(outline.schema)}, query)
    batch = build_batch([value], timestamp=0)
    projection.count([(_BLOCK, batch)], query)
    projection.apply_query(batch, _BLOCK, query)


def _train(rng, values, query):
    selection = Selection(query)
    # A view is tried first, so it must be safe on any bytes.
    FormatChoice("numpy").make(selection.schema).view(pa.py_buffer(values[0]))
    blocks = [
        selection.filter_and_project(selection.decode(pa.py_buffer(value), _BLOCK))
        for value in values
    ]
    for block in blocks:
        block.validate(full=True)
    form = FormatChoice(rng.choice(["numpy", "arrow"]), rng.choice([0, 0, ""])).make(
        selection.schema
    )
    converted = list(map(form.convert, blocks))
    viewed = [form.view(pa.py_buffer(value)) for value in values if not query.filters]
    for found, block in zip(viewed, converted, strict=False):
        for name, array in found.arrays.items() if found else ():
            assert array.tobytes() == block.arrays[name].tobytes()
    parts = [(block, slice(0, block.num_rows)) for block in converted]
    form.join([(block, slice(0, min(rows.stop, 4))) for block, rows in parts])
    order = np.arange(sum(map(len, blocks)))[::-1].copy()
    list(form.mix(parts, order, range(4, len(order), 4)))


def case(rng):
    sound = some_stream(rng)
    value = spoiled(rng, sound)
    assert len(decode_block(pa.py_buffer(sound))) == read_outline(memoryview(sound)).rows
    # A read by offset reaches any record, so the feed cannot rely on the log's verdict.
    _typed(ApiError, partial(_serve, rng, value, _query(rng, sound)))
    if not read_outline(memoryview(value)):
        return "not tables"

    def read():
        query = _query(rng, value)
        for each in (value, _NEIGHBOUR):
            _typed(ApiError, partial(_serve, rng, each, query))
        _train(rng, [value, _NEIGHBOUR][: rng.randint(1, 2)], query)

    return "read" if _typed(Error, read) else "refused"
