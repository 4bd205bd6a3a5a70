"""What a client hands to pyarrow or RE2 is limited, in the client and again in the broker."""

import json
from functools import reduce

import msgpack
import psutil
import pyarrow as pa
import pytest

import headrace
from headrace.tables.filters import encode_filters
from headrace_bench.harness.wire import WireConnection
from tests.support.access import ask
from tests.support.apis import Api, ms
from tests.support.records import batch_of, produce
from tests.support.tables import numbered, publish, read_table


def survey(broker, topic, schema, **query):
    """Ask for a manifest as a client with no checks of its own would."""
    opening = msgpack.packb({"token": "f" * 32, "topic": topic})
    snapshot = msgpack.unpackb(ask(broker, "POST", "/api/v1/feed/open", opening)[1])["snapshot"]
    query["schema"] = pa.schema(schema).serialize().to_pybytes()
    body = msgpack.packb({"snapshot": snapshot, "query": query})
    status, answer = ask(broker, "POST", "/api/v1/feed/manifest", body)
    return status, json.loads(answer)["error"] if status != 200 else None


def condition(column, operator, value):
    [[encoded]] = encode_filters([(column, operator, value)])
    return [encoded.column, encoded.operator, encoded.values]


def test_filters_work_up_to_their_limit_and_are_refused_past_it(start):
    broker = start()
    publish(broker, "t", numbered(1030))
    many = [condition("id", "!=", 1)] * 1000
    for filters in ([many * 10], [many] * 10, [many[:1]] * 10_000):
        status, error = survey(broker, "t", {"id": pa.int64()}, filters=filters)
        assert status == 400
        assert "1024" in error.replace(",", "")
    with pytest.raises(headrace.InvalidArgument, match=r'10,000 conditions.*"not in"'):
        read_table(broker, "t", filters=[("id", "!=", n) for n in range(10_000)])
    for transport in ("local", "network"):
        filters = [("id", "!=", n) for n in range(1024)]
        assert read_table(broker, "t", filters=filters, transport=transport) == numbered(6, 1024)
    assert read_table(broker, "t", filters=[("id", "not in", range(100_000))]).num_rows == 0


def test_a_query_cannot_multiply_a_column_or_name_a_type_that_crashes_pyarrow(start):
    broker = start()
    publish(broker, "t", numbered(10))
    status, error = survey(broker, "t", {"id": pa.int64()}, columns=["id"] * 50_000)
    assert status == 400
    assert "twice" in error
    schema = {"id": pa.int64(), "x": pa.dense_union([])}
    status, error = survey(broker, "t", schema, filters=[[condition("id", ">", 1)]])
    assert status == 422
    assert "a union of no types" in error


def test_a_query_that_exhausts_or_outlives_its_worker_harms_no_other(start):
    broker = start()
    publish(broker, "t", numbered(10))
    # Each null becomes 1 MiB of zeros, so the second record needs more than a worker may have.
    schema = pa.schema(
        {"id": pa.int64()} | dict.fromkeys("abcdefghij", pa.list_(pa.binary(1 << 20)))
    )
    rows = [{"id": 0}, dict.fromkeys("abcdefghij", [None] * 250), {"id": 2}]
    with WireConnection(broker.address) as wire:
        wire.create_topic("rows", 1)
        produce(wire, "rows", batch_of(*(json.dumps(row).encode() for row in rows)))
    with pytest.raises(headrace.DataError, match=r"offset 1 .*fatal to the decoder"):
        read_table(broker, "rows", decode="json", schema=schema)
    kept = read_table(broker, "rows", decode="json", schema=schema, on_error="skip")
    assert kept["id"].to_pylist() == [0, 2]
    for _ in range(2):
        assert read_table(broker, "t", filters=[("id", ">", 7)], transport="network").num_rows == 2
        for worker in psutil.Process(broker.process.pid).children():
            worker.kill()
    assert broker.stop() == 0


def test_rows_whose_objects_share_no_keys_do_not_take_quadratic_memory(broker, wire, topic):
    wire.create_topic(topic, 1)
    sparse = {"id": 1, "tags": [{str(n): n} for n in range(5000)]}
    rows = [{"id": 0, "tags": [{"0": 0}]}, sparse]
    produce(wire, topic, batch_of(*(json.dumps(row).encode() for row in rows)))
    table = read_table(broker, topic, decode="json")
    assert table.to_pylist(maps_as_pydicts="strict") == rows
    assert table.nbytes < 200_000


def test_json_arguments_are_limited_and_records_are_not_held_to_that(broker, topic):
    config = {"max.message.bytes": 3 << 20}
    padded = json.dumps({"name": topic, "config": config}).ljust(2 << 20)
    status, answer = ask(broker, "POST", "/api/v1/topics", padded)
    assert status == 413
    assert b"1 MiB" in answer
    assert ask(broker, "POST", "/api/v1/topics", padded.strip())[0] == 201
    assert ask(broker, "POST", f"/api/v1/topics/{topic}/records", padded)[0] == 200


def test_deep_python_values_never_reach_pyarrow(broker, topic):
    deep = reduce(lambda inner, _: [inner], range(100), 1)
    for filters in ([("id", "==", deep)], [("id", "in", deep)]):
        with pytest.raises(headrace.InvalidArgument, match="nested more than 32 deep"):
            encode_filters(filters)
    with pytest.raises(headrace.InvalidArgument, match="nested more than 32 deep"):
        publish(broker, topic, {"id": deep})


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a|" * 5000, "characters"),
        ("(?i)" + r"\PL" * 1000, "Unicode classes"),
        ("(.?){1000}" * 4, "instructions"),
        ("|".join(f"topic-{n * 7919}" for n in range(500)), None),
    ],
    ids=["long", "slow to parse", "slow to match", "500 names"],
)
def test_a_subscription_pattern_that_would_hold_up_the_broker_is_refused(
    wire, topic, pattern, cause
):
    answer = wire.call(
        Api.ConsumerGroupHeartbeat,
        1,
        group_id=topic,
        member_id="m",
        member_epoch=0,
        rebalance_timeout=ms(1000),
        topic_partitions=[],
        subscribed_topic_regex=pattern,
    )
    assert answer.error_code == (128 if cause else 0)
    assert (cause or "") in (answer.error_message or "")
