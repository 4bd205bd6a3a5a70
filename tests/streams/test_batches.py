import datetime
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.tables.blocks import encode_block
from tests.support.commands import fails, headrace_command
from tests.support.records import batch_of, compressed, produce
from tests.support.tables import numbered, publish, read_table

TRANSPORTS = ["local", "network"]


def first_batch(broker, topic, **options):
    with headrace.Stream(broker.address, topic, **{"batch_size": 100} | options) as stream:
        return next(iter(stream))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("batch_size", "drop_last"), [(1, False), (333, False), (333, True), (5000, False)]
)
def test_batches_ignore_block_boundaries(broker, topic, transport, batch_size, drop_last):
    publish(broker, topic, numbered(700), numbered(0), numbered(300, 700), block_size="2KiB")
    options = {"batch_size": batch_size, "drop_last": drop_last, "transport": transport}
    expected = [list(range(at, min(at + batch_size, 1000))) for at in range(0, 1000, batch_size)]
    with headrace.Stream(broker.address, topic, **options) as stream:
        assert stream.transport == transport
        publish(broker, topic, numbered(5))  # Too late for this stream.
        for _ in range(2):
            assert [batch["id"].tolist() for batch in stream] == expected[
                : -1 if drop_last else None
            ]
        assert len(stream) == len(expected) - drop_last


def test_batches_are_the_same_from_either_tier_by_either_transport(start, flights):
    columns = ["tailnum", "dep_delay", "time_hour"]
    expected = flights.select(columns).slice(0, 30_000)
    broker = start(hot_size="32MiB")
    publish(broker, "t", flights.slice(0, 30_000))
    for hot in (True, False):
        assert bool(headrace.Admin(broker.address).describe_topic("t").hot_bytes) == hot
        for transport in TRANSPORTS:
            table = read_table(broker, "t", columns=columns, transport=transport, batch_size=4096)
            assert table.to_batches() == expected.combine_chunks().to_batches(4096)
        broker.stop()
        broker = start()


def test_partitions_are_read_in_turn(broker, topic):
    headrace.Admin(broker.address).create_topic(topic, partitions=3)
    publish(broker, topic, numbered(10, 10), partition=2)
    publish(broker, topic, numbered(10), partition=0)
    assert read_table(broker, topic) == numbered(20)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tables_from_any_kafka_client_are_read_and_aligned(broker, wire, topic, transport):
    blocks = [
        encode_block(numbered(10, at).to_batches()[0]).to_pybytes() for at in range(0, 50, 10)
    ]
    wire.create_topic(topic, 1)
    for batch in (batch_of(*blocks[:3]), compressed(batch_of(*blocks[3:]), 3)):
        produce(wire, topic, batch)
    with headrace.Stream(broker.address, topic, batch_size=10, transport=transport) as stream:
        ids = [batch["id"] for batch in stream]
    assert np.concatenate(ids).tolist() == list(range(50))
    assert all(array.flags.aligned for array in ids)


def test_a_column_that_some_tables_lack_is_null_in_those(broker, topic):
    publish(broker, topic, {"a": [1]}, {"b": ["x"], "a": [2]})
    assert read_table(broker, topic).to_pydict() == {"a": [1, 2], "b": [None, "x"]}
    assert read_table(broker, topic, columns=["b"], transport="network")["b"].to_pylist() == [
        None,
        "x",
    ]


def test_an_empty_topic_has_no_batches(broker, topic):
    headrace.Admin(broker.address).create_topic(topic)
    stream = headrace.Stream(broker.address, topic, batch_size=4, columns=["x"])
    assert (len(stream), list(stream)) == (0, [])


MIXED = {
    "flag": [True, False],
    "word": pa.array(["a", "b"]).dictionary_encode(),
    "when": [datetime.datetime(2013, 1, 1), datetime.datetime(2013, 1, 2)],
    "image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
    "tokens": [[1, 2], []],
}


def test_numpy_batches_have_the_natural_dtypes(broker, topic):
    publish(broker, topic, MIXED, MIXED)
    batch = first_batch(broker, topic, batch_size=3)
    assert [str(array.dtype) for array in batch.values()] == [
        "bool",
        "object",
        "datetime64[us]",
        "uint8",
        "object",
    ]
    assert batch["word"].tolist() == ["a", "b", "a"]
    assert np.array_equal(batch["image"], MIXED["image"][[0, 1, 0]])
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1, 2], [], [1, 2]]


def test_torch_batches_are_the_trainers_own(broker, topic):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    publish(broker, topic, MIXED)
    stream = headrace.Stream(broker.address, topic, batch_size=2, format="torch")
    for _ in range(2):
        [batch] = stream
        assert torch.equal(batch["image"], torch.from_numpy(MIXED["image"]))
        assert (batch["word"], batch["when"].dtype) == (["a", "b"], torch.int64)
        batch["image"].zero_()
        batch["tokens"][0].zero_()


@pytest.mark.parametrize(
    ("column", "fill_null", "expected"),
    [
        ([1, None], 0, [1, 0]),
        ([1, None], {"x": 0.5}, [1.0, 0.5]),
        ([1.5, None], -1, [1.5, -1.0]),
        ([True, None], 0, [True, False]),
        (["a", None], {"x": ""}, ["a", ""]),
        ([None, None], 7, [7, 7]),
        (pa.array([[1, None], None], pa.list_(pa.int8(), 2)), 9, [[1, 9], [9, 9]]),
    ],
)
def test_a_null_raises_unless_it_is_filled(broker, topic, column, fill_null, expected):
    publish(broker, topic, {"x": column})
    with pytest.raises(headrace.DataError, match=r"column 'x' .* has nulls; pass fill_null"):
        first_batch(broker, topic)
    assert first_batch(broker, topic, fill_null=fill_null)["x"].tolist() == expected


@pytest.mark.parametrize(
    ("column", "fill_null"), [([1, None], np.nan), (["a", None], 0), ([[1, None]], None)]
)
def test_a_null_never_becomes_what_the_user_did_not_choose(broker, topic, column, fill_null):
    publish(broker, topic, {"x": column})
    with pytest.raises(headrace.DataError, match="has nulls"):
        first_batch(broker, topic, fill_null=fill_null)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": ["halve"]}, headrace.ColumnNotFound, "did you mean 'half'"),
        ({"columns": ["zzz"]}, headrace.ColumnNotFound, "its columns are id, half"),
        ({"columns": "id"}, headrace.InvalidArgument, "a list of distinct names"),
        ({"fill_null": {"zzz": 0}}, headrace.ColumnNotFound, "fill_null names 'zzz'"),
        ({"fill_null": {"id": "x"}}, headrace.InvalidArgument, "cannot hold"),
        ({"batch_size": 0}, headrace.InvalidArgument, "1 or more"),
        ({"format": "jax"}, headrace.InvalidArgument, "use numpy, torch or arrow"),
        ({"transport": "rdma"}, headrace.InvalidArgument, "use auto, local, network"),
    ],
)
def test_a_bad_argument_is_named_at_once(broker, topic, options, error, message):
    publish(broker, topic, numbered(3))
    with pytest.raises(error, match=message):
        headrace.Stream(broker.address, topic, **{"batch_size": 1} | options)


def test_a_missing_topic_is_named_and_not_created(broker, topic):
    publish(broker, topic, numbered(3))
    for _ in range(2):
        with pytest.raises(headrace.TopicNotFound, match=f"did you mean '{topic}'"):
            headrace.Stream(broker.address, topic + "s", batch_size=1)


def test_a_record_that_is_no_table_is_named(broker, wire, topic):
    publish(broker, topic, numbered(3))
    produce(wire, topic, batch_of(b"\xff\xff\xff\xffplain"))
    with pytest.raises(headrace.DataError, match=r"partition 0, offset 1 .* not an Arrow table"):
        headrace.Stream(broker.address, topic, batch_size=1)


def test_records_that_are_no_tables_can_be_skipped(broker, wire, topic, tmp_path):
    publish(broker, topic, numbered(3))
    produce(wire, topic, batch_of(b"one", b"two"))
    publish(broker, topic, numbered(3, 3))
    produce(wire, topic, batch_of(b"three"))
    for filters, wanted in ((None, [0, 1, 2, 3, 4, 5]), ([("id", ">", 1)], [2, 3, 4, 5])):
        with headrace.Stream(
            broker.address, topic, batch_size=9, filters=filters, on_error="skip"
        ) as stream:
            assert ([batch["id"].tolist() for batch in stream], stream.skipped) == ([wanted], 3)
    assert headrace.read_table(broker.address, topic, on_error="skip") == numbered(6)
    export = ("export", topic, tmp_path / "out.csv", "--broker", broker.address)
    assert "--on-error skip" in fails(*export)
    result = headrace_command(*export, "--on-error", "skip")
    assert result.stdout.startswith("Exported 6 rows")
    assert result.stderr == "note: skipped 3 record(s) (3 not a table)\n"


@pytest.mark.parametrize(
    ("filters", "cause"),
    [(("id", ">", 1), "a condition is a column"), ([("id", ">", "1")], "'id' is int64")],
)
def test_a_bad_filter_is_explained(broker, topic, filters, cause):
    publish(broker, topic, numbered(3))
    with pytest.raises(headrace.InvalidArgument, match=cause):
        headrace.Stream(broker.address, topic, batch_size=1, filters=filters)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_topic_that_was_replaced_is_not_read_in_its_place(broker, topic, transport):
    publish(broker, topic, numbered(3))
    stream = headrace.Stream(broker.address, topic, batch_size=1, transport=transport)
    headrace.Admin(broker.address).delete_topic(topic)
    publish(broker, topic, numbered(3))
    with pytest.raises(headrace.SnapshotUnavailable, match="has been deleted"):
        list(stream)


def test_a_trainer_imports_neither_the_broker_nor_a_kafka_library():
    check = "import headrace, sys; headrace.Stream; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert not {"headrace_broker", "confluent_kafka", "torch"} & set(modules)
