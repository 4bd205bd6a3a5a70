import pytest

import headrace
from headrace_bench.harness import wire as api
from headrace_bench.harness.wire import WireConnection
from tests.support.commands import eventually
from tests.support.records import batch_of, fetch, list_offset, produce, stored_values

NO_OPERATIONS = {
    "include_topic_authorized_operations": False,
    "include_cluster_authorized_operations": False,
}


def describe(wire, name, version=12, **fields):
    wanted = [{"name": name, "topic_id": None}]
    return wire.call(api.METADATA, version, topics=wanted, **NO_OPERATIONS, **fields).topics[0]


@pytest.mark.parametrize("version", range(13))
def test_metadata_creates_a_topic_on_first_use(wire, topic, version):
    answer = describe(wire, topic, version)
    assert (answer.error_code, [p.leader_id for p in answer.partitions]) == (0, [0])


def test_either_side_can_turn_creation_off(start, wire, topic):
    assert describe(wire, topic, allow_auto_topic_creation=False).error_code == 3
    with WireConnection(start(auto_create_topics=False).address) as strict:
        assert describe(strict, topic).error_code == 3


@pytest.mark.parametrize("version", range(2, 8))
def test_every_version_creates_describes_and_deletes(wire, topic, version):
    config = [{"name": "retention.ms", "value": "1234"}]
    wanted = {"name": topic, "num_partitions": 3, "replication_factor": -1, "assignments": []}
    created = wire.call(api.CREATE_TOPICS, version, topics=[wanted | {"configs": config}])
    assert created.topics[0].error_code == 0
    resources = [
        {"resource_type": 2, "resource_name": topic, "configuration_keys": ("retention.ms",)}
    ]
    [result] = wire.call(api.DESCRIBE_CONFIGS, min(version - 1, 4), resources=resources).results
    assert [(c.name, c.value, c.config_source) for c in result.configs] == [
        ("retention.ms", "1234", 1)
    ]
    names = {"topic_names": (topic,), "topics": [{"name": topic, "topic_id": None}]}
    codes = [
        wire.call(api.DELETE_TOPICS, version - 1, **names).responses[0].error_code for _ in "12"
    ]
    assert codes == [0, 3]


def test_a_topic_made_again_shares_nothing_with_its_past(start):
    broker = start()
    with WireConnection(broker.address) as wire:
        ids = []
        for value in (b"old", b"new"):
            if ids:
                wire.delete_topic("t")
                eventually(lambda: not list(broker.data_dir.glob("partitions/*")))
            ids.append(describe(wire, "t").topic_id)
            assert produce(wire, "t", batch_of(value)).base_offset == 0
            broker.wait_until_spilled()
    broker.kill()
    broker = start()
    assert stored_values(broker, "t") == [b"new"]
    with WireConnection(broker.address) as wire:
        assert ids[0] != ids[1] == describe(wire, "t").topic_id


def test_retention_by_time_empties_a_quiet_topic_and_keeps_its_offsets(start):
    broker = start(retention_check_interval="20ms")
    admin = headrace.Admin(broker.address)
    admin.create_topic("t", config={"retention.ms": 200})
    with WireConnection(broker.address) as wire:
        produce(wire, "t", batch_of(b"a", b"b"))
        eventually(lambda: list_offset(wire, "t", -2).offset == 2)
        eventually(lambda: not list(broker.data_dir.glob("partitions/*/*")))
        assert fetch(wire, "t", 0).error_code == 1
    assert admin.describe_topic("t").hot_bytes == 0
    broker.kill()
    with WireConnection(start().address) as wire:
        assert produce(wire, "t", batch_of(b"c")).base_offset == 2


def test_retention_by_size_keeps_at_least_that_much_and_little_more(start):
    broker = start(retention_check_interval="20ms", retention_size="4MiB")
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        for _ in range(100):
            produce(wire, "t", batch_of(bytes(200_000)))
    admin = headrace.Admin(broker.address)
    eventually(lambda: admin.describe_topic("t").size_bytes <= 5 << 20)
    assert admin.describe_topic("t").size_bytes >= 4 << 20
    eventually(lambda: len(list(broker.data_dir.glob("partitions/*/*.log"))) <= 6)


def test_thousands_of_partitions_share_a_small_pool(start):
    broker = start(hot_size="4MiB")
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 2000)
        for _ in range(2):
            data = [{"index": n, "records": bytes(batch_of(b"%d" % n))} for n in range(2000)]
            response = wire.call(
                api.PRODUCE, 9, acks=1, topic_data=[{"name": "t", "partition_data": data}]
            )
            assert {p.error_code for p in response.responses[0].partition_responses} == {0}
    broker.kill()
    broker = start()
    assert all(stored_values(broker, "t", n) == [b"%d" % n] * 2 for n in range(0, 2000, 37))
