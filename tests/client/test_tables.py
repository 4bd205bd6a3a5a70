import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import DataError
from headrace.tables.blocks import decode_block, encode_block, split_table
from headrace.tables.outline import read_outline

WORDS = [f"word-{number:020}" for number in range(5000)]


def view(block):
    return memoryview(block.to_pybytes())


@pytest.mark.parametrize(
    "column",
    [
        pa.array(np.arange(5000)),
        pa.array(WORDS),
        pa.array(WORDS, pa.string_view()),
        pa.array([[word] for word in WORDS], pa.list_(pa.string_view())),
        pa.array(WORDS, pa.string_view()).dictionary_encode(),
        pa.array([*WORDS, None]).dictionary_encode(),
        pa.array([b""] * 5000 + [bytes(9000)] * 20),
        pa.chunked_array([[[n, None]] * 10 for n in range(500)]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_table_is_cut_into_blocks_that_fit_and_join_up(column):
    table = pa.table({"x": column})
    blocks = list(split_table(table, 16_384))
    assert 1 < len(blocks) < 100
    assert all(block.size <= 16_384 for block, _ in blocks)
    assert [read_outline(view(block)).rows for block, _ in blocks] == [
        len(rows) for _, rows in blocks
    ]
    joined = pa.Table.from_batches(decode_block(block) for block, _ in blocks)
    assert joined.to_pylist() == table.to_pylist()
    assert str(joined["x"].type) == str(column.type).replace("string_view", "large_string")


def test_a_row_that_cannot_fit_is_named():
    with pytest.raises(DataError, match="row 1 takes"):
        list(split_table(pa.table({"x": [b"", bytes(5000)]}), 4096))


def test_an_outline_counts_every_batch_of_a_stream():
    batch = pa.record_batch({"x": [1, 2, 3]})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write(batch)
        writer.write(batch)
    outline = read_outline(view(sink.getvalue()))
    assert (outline.rows, pa.ipc.read_schema(pa.py_buffer(outline.schema))) == (6, batch.schema)


@given(st.integers(0, 10**4), st.integers(0, 255), st.integers(0, 40))
def test_an_outline_of_damaged_bytes_is_none_or_sane(position, byte, cut):
    data = bytearray(view(encode_block(pa.record_batch({"x": [1, 2, 3]}))))
    data[position % len(data)] = byte
    outline = read_outline(memoryview(data)[: len(data) - cut])
    assert outline is None or 0 <= outline.rows < 2**31
