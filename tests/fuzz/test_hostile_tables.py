"""Records that would have pyarrow read out of bounds, or allocate without end."""

import struct
from contextlib import closing
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.errors import DataError
from headrace.stream.transports import HttpTransport
from headrace.tables import flatbuffers
from headrace.tables.blocks import decode_block, split_table
from headrace.tables.outline import HEADER, split_messages
from headrace.tables.schemas import conform, read_schema
from headrace.units import KIB, MIB
from headrace_bench.harness.wire import METADATA
from tests.fuzz.streams import COLUMNS, stream_of
from tests.support.records import batch_of, compressed, produce
from tests.support.tables import publish, read_table

LONG = pa.array(["x" * 100 * KIB])
ZEROS = pa.array(np.zeros(10_000, np.int32))


def table_of(column, **options):
    return stream_of(pa.record_batch({"a": column}), **options)


def swapped(stream, old, new):
    assert old in stream
    return stream.replace(old, new)


def ints(*values, code="i"):
    return struct.pack(f"<{len(values)}{code}", *values)


def repeated_views():
    one = LONG.cast(pa.string_view()).buffers()
    views = pa.py_buffer(one[1].to_pybytes()[:16] * len(ZEROS))
    return pa.Array.from_buffers(pa.string_view(), len(ZEROS), [None, views, one[2]])


def overlapping_buffers():
    columns = {str(n): pa.array([b"x" * (MIB if n == 0 else 8)]) for n in range(300)}
    stream = bytearray(stream_of(pa.record_batch(columns)))
    _, metadata, root, _, _ = split_messages(memoryview(stream))[1]
    buffers = flatbuffers.vector(metadata, flatbuffers.child(metadata, root, HEADER), 2, 16)
    for at in buffers[5::3]:
        metadata[at : at + 16] = metadata[buffers[2] : buffers[3]]
    return bytes(stream)


def fields_that_share_a_name():
    names = ["x" * 100 * KIB, *map(str, range(1000))]
    stream = bytearray(stream_of(pa.record_batch({name: [1] for name in names})))
    _, metadata, root, _, _ = split_messages(memoryview(stream))[0]
    fields = flatbuffers.vector(metadata, flatbuffers.child(metadata, root, HEADER), 1, 4)
    for at in fields:
        metadata[at : at + 4] = ints(flatbuffers.follow(metadata, fields[0]) - at)
    return bytes(stream)


def growing_dictionary():
    words = pa.array(["x" * MIB, *map(str, range(300))])
    columns = (pa.DictionaryArray.from_arrays([1], words[:end]) for end in range(2, 302))
    return stream_of(*(pa.record_batch({"a": c}) for c in columns), emit_dictionary_deltas=True)


def variadic_count():
    stream = bytearray(table_of(pa.array(["more than twelve bytes"], pa.string_view())))
    _, metadata, root, _, _ = split_messages(memoryview(stream))[1]
    (at,) = flatbuffers.vector(metadata, flatbuffers.child(metadata, root, HEADER), 4, 8)
    metadata[at : at + 8] = ints(2**31 - 3, code="q")
    return bytes(stream)


def old_compression():
    batch, sink = pa.record_batch({"a": [1]}), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V4)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch, custom_metadata={"ARROW:experimental_compression": "zstd"})
    return sink.getvalue().to_pybytes()


def wild_offset():
    return swapped(table_of(["ab", "cd", "ef"]), ints(0, 2, 4, 6), ints(0, 2**30, 4, 6))


def wild_index():
    column = pa.DictionaryArray.from_arrays(pa.array([1, 0, 1, 1], pa.int32()), ["a", "b"])
    return swapped(table_of(column), ints(1, 0, 1, 1), ints(1, 2**30, 1, 1))


def compressed_body():
    stream = table_of(np.zeros(12345, np.int8), compression="zstd")
    return swapped(stream, ints(12345, code="q") + b"\x28", ints(2**40, code="q") + b"\x28")


def dense_union():
    return table_of(pa.UnionArray.from_dense(ZEROS.cast(pa.int8()), ZEROS, [LONG]))


def deep_type():
    return table_of(pa.nulls(1, reduce(lambda kind, _: pa.list_(kind), range(40), pa.int8())))


HOSTILE = {
    "offset": (wild_offset, "[Oo]ffset"),
    "index": (wild_index, "out of bounds"),
    "text": (lambda: swapped(table_of(["word"]), b"word", b"wo\xffd"), "UTF8"),
    "name": (lambda: swapped(table_of([{"word": 1}]), b"word", b"wo\xffd"), "utf-8"),
    "rows without bytes": (
        lambda: table_of(pa.Array.from_buffers(pa.null(), 2**30, [None])),
        "values",
    ),
    "compressed body": (compressed_body, "expands"),
    "old compression": (old_compression, "predates"),
    "overlapping buffers": (overlapping_buffers, "expands"),
    "variadic count": (variadic_count, "more buffers"),
    "dictionary": (lambda: table_of(pa.DictionaryArray.from_arrays(ZEROS, LONG)), "expands"),
    "dictionary deltas": (growing_dictionary, "expands"),
    "run": (lambda: table_of(pa.RunEndEncodedArray.from_arrays([10_000], LONG)), "expands"),
    "views": (lambda: table_of(repeated_views()), "expands"),
    "list views": (
        lambda: table_of(pa.ListViewArray.from_arrays(ZEROS, [1] * 10_000, LONG)),
        "expands",
    ),
    "dense union": (dense_union, "expands"),
    "shared name": (fields_that_share_a_name, "schema expands"),
    "depth": (deep_type, "nested"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_table_is_refused_with_its_cause(name):
    make, cause = HOSTILE[name]
    with pytest.raises(DataError, match=cause):
        decode_block(pa.py_buffer(make()))


@pytest.mark.parametrize("transport", ["local", "network"])
@pytest.mark.parametrize("filters", [None, [("a", "!=", "z")]], ids=["whole", "filtered"])
@pytest.mark.parametrize("name", ["offset", "index"])
def test_a_stream_raises_and_the_broker_goes_on(broker, wire, topic, name, filters, transport):
    wire.create_topic(topic, 1)
    assert produce(wire, topic, batch_of(HOSTILE[name][0]())).error_code == 0
    with pytest.raises(DataError, match="not a valid Arrow table"):
        read_table(broker, topic, filters=filters, transport=transport, format="numpy")
    assert wire.is_led(topic, 0)


def test_columns_need_names_of_their_own():
    with pytest.raises(DataError, match="one name"):
        read_schema(pa.schema([("a", pa.int8())] * 2).serialize().to_pybytes())


def test_one_tables_wide_column_does_not_become_endless_nulls_in_another():
    with pytest.raises(DataError, match="expands"):
        conform(pa.record_batch({"a": ZEROS}), pa.schema({"b": pa.list_(pa.int8(), 2**30)}))


def test_a_table_with_a_tensor_column_can_be_filtered(broker, topic):
    tensors = next(each for each in COLUMNS if isinstance(each, pa.FixedShapeTensorArray))
    publish(broker, topic, pa.table({"id": range(len(tensors)), "image": tensors}))
    assert read_table(broker, topic, filters=[("id", "<", 2)])["id"].to_pylist() == [0, 1]


def test_one_long_entry_in_a_dictionary_counts_only_where_it_is_used():
    column = pa.DictionaryArray.from_arrays(ZEROS, ["short", LONG[0].as_py()])
    assert len(decode_block(pa.py_buffer(table_of(column)))) == len(ZEROS)


@pytest.mark.parametrize(
    "column",
    [pa.DictionaryArray.from_arrays(ZEROS, LONG), pa.nulls(10**7)],
    ids=["repeats", "nulls"],
)
def test_the_producer_cuts_tables_to_what_a_reader_accepts(column):
    blocks = split_table(pa.table({"a": column}), 900 * KIB)
    assert sum(len(decode_block(block)) for block, _ in blocks) == len(column)


def test_an_answer_ends_early_when_its_tables_decompress_to_much(broker, wire, topic):
    wire.create_topic(topic, 1)
    for _ in range(3):
        produce(wire, topic, compressed(batch_of(table_of([bytes(5 * MIB)])), 4))
    target = Bootstrap(broker.address)
    with closing(HttpTransport(target.find_http(), target.credentials)) as network:
        ranges = [feed.BlockRange(0, offset, offset + 1) for offset in range(3)]
        topic_id = (
            wire.call(
                METADATA,
                12,
                topics=[{"name": topic, "topic_id": None}],
                include_topic_authorized_operations=False,
            )
            .topics[0]
            .topic_id
        )
        assert len(network.read(feed.ReadRequest(topic_id, ranges, feed.Query())).blocks) == 2
    assert len(read_table(broker, topic, batch_size=1)) == 3


def test_a_topics_schemas_are_limited_together(broker, wire, topic):
    wire.create_topic(topic, 1)
    for letter in "ab":
        rows = pa.record_batch({"a": [1]}, metadata={letter: bytes(33 * MIB)})
        assert produce(wire, topic, compressed(batch_of(stream_of(rows)), 4)).error_code == 0
    with pytest.raises(DataError, match="the schemas in"):
        read_table(broker, topic)
