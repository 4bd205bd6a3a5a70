"""Whatever types a producer or a query names, the pyarrow code in the broker's own process copes.

A schema needs no data, so it can have types of which pyarrow could not make an array.
"""

import pyarrow as pa

from headrace.connection import feed
from headrace.errors import DataError
from headrace.records.batch import build_batch
from headrace_broker.admin.previews import preview
from headrace_broker.errors import ApiError
from headrace_broker.feed import projection
from headrace_broker.web.conversion import Converter, columns_of
from tests.fuzz.arguments import TABLE, some_type
from tests.fuzz.streams import stream_of


def case(rng):
    kind = some_type(rng)
    schema = pa.schema({"odd": kind}).serialize().to_pybytes()
    plain = TABLE.select([rng.choice(TABLE.schema.names)])
    schemas = [schema, plain.schema.serialize().to_pybytes()]
    values = [schema, stream_of(plain)]  # A schema alone is a table of no rows.
    if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        bits = rng.choice([b"\1".ljust(kind.byte_width, b"\0"), rng.randbytes(kind.byte_width)])
        column = pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(bits)])
        values.append(stream_of(pa.record_batch({"odd": column})))
    try:
        for value in values:
            preview(memoryview(value))
        for value in values:
            projection.apply_query(
                build_batch([value], timestamp=0),
                feed.BlockRange(0, 0, 1),
                feed.Query(schema, ("odd",)),
            )
        columns_of(schemas, "t")
        converter = Converter(schemas, "t", (), rng.choice(["arrow", "parquet", "csv", "jsonl"]))
        for value in values:
            list(converter.add(bytes(build_batch([value], timestamp=0)), 0))
        converter.finish()
    except (DataError, ApiError):
        return "refused"
    return "converted"
