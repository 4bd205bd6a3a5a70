"""Streams over topics in which not every offset is a row."""

import json
import random

import pytest

import headrace
from headrace.tables.blocks import encode_block
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import Transactor, create_topic, delete_records
from tests.support.commands import eventually
from tests.support.records import batch_of, produce
from tests.support.tables import ids_of, numbered, publish, read_table


def encode(decode, first, count):
    if decode:
        return [
            json.dumps({"id": id, "pad": "x" * 9000}).encode() for id in range(first, first + count)
        ]
    return [encode_block(numbered(count, first).to_batches()[0]).to_pybytes()]


@pytest.mark.parametrize("decode", [None, "json"])
def test_only_committed_rows_come_from_either_tier_by_either_transport(start, decode):
    broker, rng, kept = start(), random.Random(0), []
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.bytes": 500_000})
        pending = {Transactor(wire, name): [] for name in "abc"}
        for first in range(0, 1500, 10):
            producer, count = rng.choice([*pending, None]), rng.randint(1, 9)
            if producer is None:
                produce(wire, "t", batch_of(*encode(decode, first, count)))
                kept += range(first, first + count)
                continue
            outcome = rng.choice([True, False, None, None])
            producer.write("t", *encode(decode, first, count), commit=outcome)
            pending[producer] += range(first, first + count)
            if outcome is not None:
                kept += pending[producer] * outcome
                pending[producer] = []
    stable = min(id for ids in pending.values() for id in ids)
    expected = sorted(id for id in kept if id < stable)
    assert len(expected) > 200
    for _ in ("hot", "on disk"):
        for transport in ("local", "network"):
            options = {"decode": decode, "transport": transport, "columns": ["id"]}
            assert read_table(broker, "t", **options)["id"].to_pylist() == expected
            some = read_table(broker, "t", filters=[("id", ">", 700)], shuffle=True, **options)
            assert sorted(some["id"].to_pylist()) == [id for id in expected if id > 700]
        broker.stop()
        broker = start()


def test_a_later_transaction_does_not_change_a_snapshots_order(broker, wire, topic):
    create_topic(wire, topic)
    for first in range(0, 500, 50):
        produce(wire, topic, batch_of(*encode("json", first, 50)))
    options = {"decode": "json", "shuffle": True, "shuffle_memory": "1MiB", "snapshot": "s"}
    before = read_table(broker, topic, **options)
    Transactor(wire, topic).write(topic, b"{}", commit=False)
    assert read_table(broker, topic, **options) == before


def test_a_follower_waits_for_a_commit_and_takes_in_new_partitions(broker, wire, topic):
    publish(broker, topic, numbered(2))
    producer = Transactor(wire, topic)
    with headrace.Stream(
        broker.address, topic, batch_size=9, follow=True, idle_timeout=0.3
    ) as stream:
        producer.write(topic, *encode(None, 10, 2), commit=False)
        producer.write(topic, *encode(None, 20, 2), commit=None)
        assert ids_of(stream) == [[0, 1]]
        producer.end(True)
        headrace.Admin(broker.address).alter_topic(topic, partitions=2)
        publish(broker, topic, numbered(2, 30), partition=1)
        assert ids_of(stream) == [[20, 21, 30, 31]]


@pytest.mark.parametrize("decode", [None, "json"])
def test_a_stream_starts_where_records_were_deleted(broker, wire, topic, decode):
    create_topic(wire, topic)
    produce(wire, topic, batch_of(*(value for id in range(5) for value in encode(decode, id, 1))))
    delete_records(wire, topic, 2)
    assert read_table(broker, topic, decode=decode)["id"].to_pylist() == [2, 3, 4]


@pytest.mark.parametrize("transport", ["local", "network"])
def test_a_table_that_was_compacted_away_unheld_is_an_error_and_never_another(start, transport):
    broker = start(retention_check_interval="50ms")
    admin = headrace.Admin(broker.address)
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.ms": 50})
        tables = [encode(None, id, 1)[0] for id in range(3)]
        produce(wire, "t", batch_of(*tables, keys=[b"a", b"a", b"b"]))
    stream = headrace.Stream(broker.address, "t", batch_size=1, transport=transport)
    stream._cursor.topics[0].remote.release()  # As when its trainer is suspended for long.
    admin.alter_topic("t", config={"cleanup.policy": "compact"})
    eventually(lambda: ids_of([read_table(broker, "t")]) == [[1, 2]])
    with pytest.raises(headrace.SnapshotUnavailable, match="compacted"):
        list(stream)
