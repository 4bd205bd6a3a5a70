"""Very small and very wide tables, which take paths of their own to the same rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.stream.gather_twin import ROW_BITS
from headrace.tables.blocks import as_table, encode_block
from headrace.tables.fixed_width import ColumnLocator
from tests.support.tables import ids_of, numbered, publish, read_table

OLD_STATES = Path(__file__).parents[1] / "upkeep/formats/epochs/1.json"


def test_runs_of_small_tables_give_the_rows_and_metadata_of_each(broker, topic):
    tables = [
        numbered(3, at).append_column("s", pa.array(["a", None, "b" * at]))
        for at in range(0, 450, 3)
    ]
    tables[70] = pa.concat_tables([tables[70]] * 300)
    tables[100:] = [
        table.append_column("new", pa.array(["x", "y", "x"]).dictionary_encode())
        for table in tables[100:]
    ]
    publish(broker, topic, *tables, partition=0)
    wanted = pa.concat_tables(tables, promote_options="default").to_pylist()
    with headrace.Stream(broker.address, topic, batch_size=1) as stream:
        assert len(stream._cursor.sources(stream._progress.position)[0].rows) < 20
    assert read_table(broker, topic).to_pylist() == wanted
    found = read_table(
        broker, topic, filters=[("s", "==", "a"), ("id", ">", 300)], metadata=["offset"]
    )
    assert (
        found["id"].to_pylist()
        == [3 * offset for offset in found["_offset"].to_pylist()]
        == list(range(303, 450, 3))
    )


def test_a_state_of_the_release_finishes_its_epoch_exactly(broker, topic):
    """The release's client saved these states, and listed the batches that followed."""
    sample = json.loads(OLD_STATES.read_text())
    starts = np.cumsum([0, *sample["table_rows"]])
    publish(broker, topic, *map(numbered, sample["table_rows"], starts), partition=0)
    with headrace.Stream(broker.address, topic, snapshot="all", batch_size=1) as stream:
        snapshot = stream.state_dict()["position"]["snapshot"]
    for case in sample["cases"]:
        state = case["state"]
        state["identity"]["topic"], state["position"]["snapshot"] = topic, snapshot
        with headrace.Stream(broker.address, topic, snapshot="all", **case["options"]) as stream:
            stream.load_state_dict(state)
            first, state = next(iter(stream)), stream.state_dict()
        with headrace.Stream(broker.address, topic, snapshot="all", **case["options"]) as stream:
            stream.load_state_dict(state)
            assert ids_of([first, *stream]) == case["rest"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_wide_table_keeps_each_value_in_its_row_and_column(broker, topic, shuffle):
    kinds = ["int8", "float32", "int64", "uint16"]
    columns = {f"c{n}": ((np.arange(120) + n) % 120).astype(kinds[n % 4]) for n in range(400)}
    publish(broker, topic, columns, block_size="60KiB")
    with headrace.Stream(broker.address, topic, batch_size=50, shuffle=shuffle) as stream:
        batches = list(stream)
    order = np.concatenate([batch["c0"] for batch in batches])
    assert sorted(order) == list(range(120))
    for name, values in columns.items():
        found = np.concatenate([batch[name] for batch in batches])
        assert (found.dtype, found.tolist()) == (values.dtype, values[order].tolist())


def test_too_many_columns_are_named_as_the_cause(broker, topic):
    for count, message in (
        (9000, "9,000 columns are too many"),
        (50_001, "may have 50,000 columns"),
    ):
        table = pa.table([pa.array([1], pa.float32())] * count, [f"f{n}" for n in range(count)])
        with pytest.raises(headrace.DataError, match=f"{message}.*one tensor column"):
            publish(broker, f"{topic}-{count}", table)


def test_columns_are_located_only_in_a_block_that_holds_them_plainly():
    matrix = np.arange(12.0).reshape(3, 4)
    [batch] = as_table({"s": ["a", "bb", None], "x": matrix, "n": [1, None, 3]}).to_batches()
    block = memoryview(encode_block(batch)).cast("B")
    rows, [position] = ColumnLocator(batch.select(["x"]).schema).locate(block)
    assert (rows, block[position : position + matrix.nbytes]) == (3, matrix.tobytes())
    for wanted in (
        batch.select(["n"]).schema,
        pa.schema({"x": pa.int8()}),
        pa.schema({"y": pa.int8()}),
    ):
        assert ColumnLocator(wanted).locate(block) is None
    assert ColumnLocator(batch.select(["x"]).schema).locate(block[:-16]) is None


@pytest.mark.parametrize("module", ["_gather", "gather_twin"])
@pytest.mark.parametrize("counts", [None, [2, 1, 3, 1]])
def test_rows_are_copied_from_any_blocks(module, counts):
    copy_rows = pytest.importorskip(f"headrace.stream.{module}").copy_rows
    random, widths = np.random.default_rng(0), np.array([1, 2, 4, 8, 100])
    blocks = [[random.integers(256, size=(9, w), dtype=np.uint8) for w in widths] for _ in range(3)]
    runs = [(2, 5), (0, 8), (2, 0), (1, 3)]
    rows = [
        (b, r + n)
        for (b, r), count in zip(runs, counts or [1] * 4, strict=True)
        for n in range(count)
    ]
    target, positions = bytearray(len(rows) * widths.sum()), len(rows) * (widths.cumsum() - widths)
    sources = np.array([[column.ctypes.data for column in block] for block in blocks])
    places = np.array([(block << ROW_BITS) + row for block, row in runs])
    copy_rows(memoryview(target), positions, widths, sources, places, counts and np.array(counts))
    assert target == b"".join(blocks[b][c][r].tobytes() for c in range(5) for b, r in rows)


@pytest.mark.parametrize(("block_size", "memory"), [("4KiB", "128KiB"), ("900KiB", "1MiB")])
def test_sorted_rows_are_mixed_in_little_memory_whatever_their_blocks(
    broker, topic, block_size, memory
):
    publish(broker, topic, numbered(40_000), block_size=block_size)
    options = {"batch_size": 200, "shuffle": True, "shuffle_memory": memory}
    with headrace.Stream(broker.address, topic, **options) as stream:
        assert np.mean([len(set(batch["id"] // 4000)) for batch in stream]) > 9
