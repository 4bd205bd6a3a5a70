"""While the bucket is away, nothing is lost, and only those who need it notice."""

import json
from concurrent.futures import ThreadPoolExecutor

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.objects.bucket_broker import TIERED, VALUES, await_eviction, claims, evicted, files, fill
from tests.support.apis import Api, create_topic
from tests.support.commands import eventually, fails
from tests.support.records import (
    batch_of,
    fetch,
    fetch_fields,
    list_offset,
    produce,
    stored_values,
    values_in,
)
from tests.support.tables import numbered, publish, read_table

UNAVAILABLE = "kafka_storage_error"


def test_a_broker_starts_without_its_bucket_and_catches_up_later(start, refusing, shelf, tmp_path):
    evicted(start)
    broker = start(object_endpoint=refusing)
    with WireConnection(broker.address) as wire:
        for value in VALUES:
            assert not produce(wire, "t", batch_of(value)).error_code
        assert fetch(wire, "t", 0, wait_s=20).error_code.name == UNAVAILABLE
        assert list_offset(wire, "t", 0).error_code.name == UNAVAILABLE
        assert values_in(fetch(wire, "t", 9).records)[0] == VALUES[9]
    assert "broke off" in fails("backup", tmp_path / "b.tar", "--broker", broker.address)
    broker.wait_for(lambda: "will be tried again" in broker.log, "say so")
    assert "Connection refused" in broker.log
    assert (len(files(broker, ".log")), len(claims(broker))) == (4, 4)
    broker.kill()

    await_eviction(broker := start())
    assert stored_values(broker, "t") == VALUES * 2
    eventually(lambda: len(claims(broker)) == len(shelf.names()) == 6)


def test_a_broker_that_is_given_no_bucket_keeps_what_is_there(start):
    evicted(start)
    with WireConnection((broker := start(object_store="off")).address) as wire:
        assert fetch(wire, "t", 0).error_code.name == UNAVAILABLE
        assert "needs the broker's object_store" in create_topic(wire, "u", 1, TIERED).error_message
    assert "object_store is not set" in broker.log
    assert len(files(broker, ".remote")) == 3


def test_a_bucket_that_hangs_holds_up_nobody_else(start, shelf):
    fill(broker := start())
    with WireConnection(broker.address) as wire:
        create_topic(wire, "far", 1, TIERED)
    publish(broker, "far", *(numbered(200, 200 * n) for n in range(4)))
    for topic in ("t", "far"):
        await_eviction(broker, topic)
    broker.stop()
    broker = start()
    # More than there are turns or threads. Opening them reads the first table alone.
    options = {"batch_size": 800, "transport": "network"}
    streams = [headrace.Stream(broker.address, "far", **options) for _ in range(20)]
    with ThreadPoolExecutor(len(streams)) as pool, WireConnection(broker.address) as wire:
        with shelf.hanging():
            waiting = [pool.submit(list, stream) for stream in streams]
            publish(broker, "near", numbered(10))
            assert read_table(broker, "near").equals(numbered(10))
            assert "cannot be read" not in broker.log, "it had to wait until others gave up"
            for value in VALUES:
                assert not produce(wire, "t", batch_of(value)).error_code
            both = fetch_fields("t", {0: 0}, wait_s=20)
            both["topics"] += fetch_fields("near", {0: 0})["topics"]
            far, near = (each.partitions[0] for each in wire.call(Api.Fetch, 12, **both).responses)
            assert (bool(far.records), bool(near.records)) == (False, True)
            assert fetch(wire, "t", 0, wait_s=0.05).records == b""
            eventually(lambda: fetch(wire, "t", 0, wait_s=0.2).error_code.name == UNAVAILABLE)
            assert not any(each.done() for each in waiting)
        for stream, each in zip(streams, waiting, strict=True):
            assert [batch["id"].tolist() for batch in each.result()] == [list(range(800))]
            stream.close()
        await_eviction(broker)
        assert stored_values(broker, "t") == VALUES * 2
        with shelf.hanging():
            for value in VALUES:
                produce(wire, "t", batch_of(value))
            uploaded = len(files(broker, ".remote"))
            eventually(lambda: len(claims(broker)) > uploaded)
            assert broker.stop() == 0


def test_wrong_credentials_are_reported_and_shown_to_nobody(start):
    secrets = {
        "object_access_key": "WRONGACCESSKEY",
        "object_secret_key": "WRONGSECRETKEY",
        "object_session_token": "WRONGTOKEN",
    }
    fill(broker := start(log_level="debug", **secrets))
    broker.wait_for(lambda: "will be tried again" in broker.log, "say so")
    assert "403 Forbidden" in broker.log
    with WireConnection(broker.address) as wire:
        resources = [{"resource_type": 4, "resource_name": "0", "configuration_keys": None}]
        [described] = wire.call(Api.DescribeConfigs, 4, resources=resources).results
    assert described.configs
    assert "WRONG" not in broker.log + repr(described) + json.dumps(broker.report())
    assert stored_values(broker, "t") == VALUES
