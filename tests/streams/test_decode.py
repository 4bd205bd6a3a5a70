"""Topics that other applications fill with one row per record."""

import json

import pyarrow as pa
import pytest

import headrace
from tests.support.tables import publish, read_table

ROWS = [
    {"id": n, "x": n / 2 if n % 2 else n, "tags": ["a"] * (n % 3), "name": None if n % 5 else "é"}
    for n in range(20_000)
]


def send(broker, topic, values, **options):
    with headrace.Producer(broker.address, **options) as producer:
        for value in values:
            producer.send(topic, value)


@pytest.mark.parametrize(
    ("codec", "compression"), [("json", None), ("json", "zstd"), ("msgpack", "lz4")]
)
def test_rows_are_decoded_filtered_and_shared(broker, topic, codec, compression):
    send(broker, topic, map(json.dumps, ROWS) if codec == "json" else ROWS, compression=compression)
    assert read_table(broker, topic, decode=codec) == pa.Table.from_pylist(ROWS)
    options = {
        "decode": codec,
        "filters": [("x", "<", 100)],
        "shuffle": True,
        "snapshot": "s",
        "transport": "network",
    }
    halves = [
        read_table(broker, topic, **options, rank=rank, world_size=2, columns=["id"])
        for rank in (0, 1)
    ]
    assert sorted(pa.concat_tables(halves)["id"].to_pylist()) == [
        r["id"] for r in ROWS if r["x"] < 100
    ]


@pytest.mark.parametrize("bad", ["{oops", "[1]", '{"id": "seven"}', '{"id": true}', b"", b"\xff"])
def test_a_bad_record_is_named_or_else_skipped_and_counted(broker, topic, bad):
    good = [json.dumps({"id": number}) for number in range(10)]
    send(broker, topic, [*good[:7], bad, *good[7:]])
    with pytest.raises(headrace.DataError, match="partition 0, offset 7"):
        read_table(broker, topic, decode="json")
    with headrace.Stream(
        broker.address, topic, batch_size=5, decode="json", on_error="skip"
    ) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
        assert (len(stream), stream.skipped) == (2, 1)


def test_a_given_schema_is_applied_without_loss(broker, topic):
    send(broker, topic, ['{"n": 1, "at": "2020-01-02", "other": 0}', '{"n": 1.5}', '{"n": 300}'])
    schema = pa.schema({"n": pa.int8(), "at": pa.timestamp("s")})
    table = read_table(broker, topic, decode="json", schema=schema, on_error="skip")
    assert (table.schema, table["n"].to_pylist(), table["at"][0].as_py().day) == (schema, [1], 2)


def test_the_wrong_codec_is_named(broker, topic):
    send(broker, topic, [{"id": 1}])
    with pytest.raises(headrace.DataError, match="not a json row"):
        read_table(broker, topic, decode="json")


@pytest.mark.parametrize(
    ("table", "difference"),
    [
        ({"a": ["x"], "b": [1]}, "'a' is string, not int64"),
        ({"b": [1]}, "it lacks 'a'"),
        (
            pa.table([[1], [1]], pa.schema([("a", "int64"), pa.field("c", "int8", False)])),
            "'c', which is not nullable",
        ),
    ],
)
def test_a_table_that_does_not_fit_its_topic_is_refused_with_the_difference(
    broker, topic, table, difference
):
    with headrace.Producer(broker.address) as producer:
        for fitting in ({"a": [1]}, {"a": [2], "b": [3]}, {"a": [4]}):
            producer.send_table(topic, fitting)
    with pytest.raises(headrace.DataError, match=difference):
        headrace.Producer(broker.address).send_table(topic, table)
    assert read_table(broker, topic).to_pydict() == {"a": [1, 2, 4], "b": [None, 3, None]}


def test_the_original_schema_still_fits_whichever_partition_has_the_wider_one(broker, topic):
    headrace.Admin(broker.address).create_topic(topic, partitions=2)
    for table, partition in [({"a": [1]}, 1), ({"a": [2], "b": [2]}, 0), ({"a": [3]}, 1)]:
        publish(broker, topic, table, partition=partition)
    assert read_table(broker, topic)["a"].to_pylist() == [2, 1, 3]
