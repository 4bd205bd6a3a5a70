"""Client quotas bind Kafka clients, HTTP and trainers, and spare everyone else.

A test here asserts only that something takes at least so long, which a slow host cannot fail.
"""

import json
import time
from contextlib import ExitStack

import numpy as np
import pytest

import headrace
from headrace_bench.harness.wire import WireConnection, produce_fields
from headrace_broker.access.acls import Op, Resource
from tests.support.access import GUARDED, ROOT, acl, add_root, ask, grant, logged_in, new_user
from tests.support.apis import Api, create_topic, set_quota
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, fetch_fields, produce
from tests.support.tables import numbered, publish

EVERYONE = {"user": None}


def throttle_s(wire, size_bytes, version=9):
    answer = wire.call(Api.Produce, version, **produce_fields("t", 0, batch_of(bytes(size_bytes))))
    assert not answer.responses[0].partition_responses[0].error_code
    return answer.throttle_time.total_seconds()


@pytest.fixture
def broker(start):
    with WireConnection((broker := start()).address) as wire:
        create_topic(wire, "t")
    yield broker
    assert "Traceback" not in broker.log


@pytest.mark.parametrize("version", [3, 9])
def test_a_producer_is_told_its_throttle_and_cannot_reconnect_its_way_out(broker, wire, version):
    set_quota(wire, EVERYONE, producer_byte_rate=100_000)
    began = time.monotonic()
    assert throttle_s(wire, 100_000, version) == pytest.approx(0.5, abs=0.1)
    with WireConnection(broker.address) as other:
        throttle_s(other, 1)
    assert time.monotonic() - began > 0.45
    set_quota(wire, EVERYONE, producer_byte_rate=None)
    assert throttle_s(wire, 500_000, version) == 0


def test_a_quota_that_is_far_too_small_can_be_undone_and_its_clients_go_on(broker, wire):
    set_quota(wire, EVERYONE, producer_byte_rate=1, request_percentage=0.0001)
    assert throttle_s(wire, 10_000) > 9000
    ask(broker, "GET", "/api/v1/topics")
    succeeds("quota", "remove", "--default-user", "--broker", broker.address)
    assert throttle_s(wire, 10_000) == 0


def test_a_consumer_gets_small_responses_and_is_muted(wire):
    for _ in range(20):
        produce(wire, "t", batch_of(bytes(10_000)))
    set_quota(wire, {"client-id": None}, consumer_byte_rate=200_000)
    began, read_bytes, told_s = time.monotonic(), 0, 0
    while read_bytes < 300_000:
        answer = wire.call(Api.Fetch, 12, **fetch_fields("t", {0: 0}))
        size_bytes = len(answer.responses[0].partitions[0].records)
        assert 0 < size_bytes < 20_000
        read_bytes, told_s = read_bytes + size_bytes, told_s + answer.throttle_time.total_seconds()
    assert told_s > 0
    assert time.monotonic() - began > 0.7


def test_time_on_the_event_loop_is_limited(wire):
    set_quota(wire, EVERYONE, request_percentage=0.1)
    eventually(lambda: wire.call(Api.ListGroups, 4).throttle_time)


def test_the_most_specific_quota_wins_and_each_user_has_a_default_to_itself(start, tmp_path):
    add_root(tmp_path / "broker")
    broker = start(**GUARDED)
    with logged_in(broker.address, ROOT) as root, ExitStack() as stack:
        create_topic(root, "t")
        grant(root, acl("*", Op.WRITE, Resource.TOPIC, "t"))
        users = [new_user(root) for _ in range(3)]
        wires = [stack.enter_context(logged_in(broker.address, each)) for each in users]
        set_quota(root, {"client-id": None}, producer_byte_rate=1)
        set_quota(root, EVERYONE, producer_byte_rate=1000)
        set_quota(root, {"user": users[2].user}, producer_byte_rate=500, max_connections=1)
        told = [throttle_s(each, 10_000) for each in wires]
        assert told == pytest.approx([9.6, 9.6, 19.7], abs=0.3)
        with pytest.raises(ConnectionError), logged_in(broker.address, users[2]):
            pass
        stack.enter_context(logged_in(broker.address, users[0]))


@pytest.mark.parametrize("transport", ["local", "network"])
def test_a_trainer_is_held_to_its_rate_and_gets_every_row(broker, wire, transport):
    publish(broker, "rows", numbered(200_000), block_size="64KiB")
    set_quota(wire, {"client-id": "headrace-trainer"}, consumer_byte_rate=2_000_000)
    began = time.monotonic()
    with headrace.Stream(broker.address, "rows", batch_size=5000, transport=transport) as stream:
        batches = list(stream)
    size_bytes = sum(column.nbytes for batch in batches for column in batch.values())
    assert np.array_equal(np.concatenate([each["id"] for each in batches]), np.arange(200_000))
    assert time.monotonic() - began > size_bytes / 2_000_000 - 0.8 > 0.3


def test_http_writers_and_readers_wait(broker, wire):
    set_quota(wire, EVERYONE, producer_byte_rate=100_000, consumer_byte_rate=100_000)
    for method, body in (("POST", b"x" * 100_000), ("GET", None)):
        began = time.monotonic()
        assert [ask(broker, method, "/api/v1/topics/t/records", body)[0] for _ in "ab"] == [200] * 2
        assert time.monotonic() - began > 0.45


def test_a_user_past_its_lease_bytes_gets_copies(broker, wire):
    publish(broker, "rows", numbered(1000))
    set_quota(wire, EVERYONE, lease_bytes=0)
    [batch] = headrace.Stream(broker.address, "rows", batch_size=1000, transport="local")
    assert (len(batch["id"]), broker.report()["hot_tier"]["leased_bytes"]) == (1000, 0)


def test_a_name_that_keeps_too_much_expired_data_gives_way_unless_it_is_pinned(start):
    broker = start(retention_check_interval="20ms")
    admin = headrace.Admin(broker.address)
    admin.create_topic("rows", config={"segment.bytes": 4096})
    publish(broker, "rows", numbered(10_000), block_size="16KiB")
    admin.create_snapshot("rows", "loose")
    admin.create_snapshot("rows", "pinned")
    admin.pin_snapshot("rows", "pinned")
    admin.alter_topic("rows", config={"retention.bytes": 1})
    succeeds("quota", "set", "--default-user", "snapshot_bytes=10KB", "--broker", broker.address)
    eventually(lambda: [s.name for s in admin.list_snapshots("rows") if s.expired] == ["loose"])
    with pytest.raises(headrace.SnapshotUnavailable, match="snapshot_bytes"):
        headrace.read_table(broker.address, "rows", snapshot="loose")


def test_quotas_outlast_a_restart_and_a_backup(start, tmp_path):
    broker = start()
    at = ("--broker", broker.address)
    succeeds("quota", "set", "--user", "ada", "consumer_byte_rate=1MiB/s", "lease_bytes=1kB", *at)
    succeeds("quota", "remove", "--user", "ada", "lease_bytes", *at)
    assert "producer_byte_rate" in fails("quota", "set", "--user", "a", "producer_byte_rat=1", *at)
    assert "no quota" in fails("quota", "remove", "--default-user", *at)
    assert "for a user" in fails("quota", "set", "--client-id", "a", "max_connections=1", *at)
    succeeds("backup", tmp_path / "backup.tar", *at)
    broker.stop()
    succeeds("restore", tmp_path / "backup.tar", tmp_path / "copy" / "data")
    for folder in ("broker", "copy"):
        listed = succeeds("quota", "list", "--json", "--broker", start(folder).address)
        assert json.loads(listed) == [
            {"entity": {"user": "ada"}, "values": {"consumer_byte_rate": 2**20}}
        ]
