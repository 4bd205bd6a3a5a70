"""Settings that Kafka lacks, or whose effect no answer shows."""

import shutil
import time

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import create_topic, delete_records
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, fetch, produce, stored_values
from tests.support.tables import numbered, publish, read_table


@pytest.mark.parametrize("config", [{"durability": "disk"}, {"flush.messages": 1}])
def test_a_topic_on_disk_outlives_the_hot_tier_of_a_broker_that_acknowledges_hot(
    start, hot_dir, config
):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config=config)
        for number in range(20):
            assert produce(wire, "t", batch_of(b"x")).base_offset == number
        broker.kill()
    shutil.rmtree(hot_dir)
    assert len(stored_values(start(), "t")) == 20


def test_a_hot_topic_makes_a_lost_hot_tier_matter_to_a_broker_on_disk(start, hot_dir):
    broker = start(durability="disk")
    headrace.Admin(broker.address).create_topic("t", config={"durability": "hot"})
    broker.kill()
    shutil.rmtree(hot_dir)
    assert "may have been lost" in start(durability="disk").log


def test_the_hot_policy_decides_whose_blocks_go_first(start):
    broker = start(hot_size="16MiB")
    admin = headrace.Admin(broker.address)

    def hot_share(policy):
        topic = admin.describe_topic(policy)
        return topic.hot_bytes / topic.size_bytes

    for policy in ("keep", "cache", "drain"):
        admin.create_topic(policy, config={"hot.policy": policy})
        publish(broker, policy, numbered(150_000))
        broker.wait_until_spilled()
    while hot_share("drain") == 1:
        publish(broker, "other", numbered(50_000))
    assert hot_share("cache") == 1
    publish(broker, "other", numbered(3_000_000))
    assert (hot_share("keep"), hot_share("cache")) == (1, 0)
    assert read_table(broker, "drain").num_rows == 150_000
    assert hot_share("drain") == 0


def test_append_time_replaces_the_producers(broker, wire, topic):
    create_topic(wire, topic, config={"message.timestamp.type": "LogAppendTime"})
    before_ms = int(time.time() * 1000)
    produce(wire, topic, batch_of(b"a", timestamp=5))
    with headrace.Consumer(broker.address, topic) as consumer:
        assert before_ms <= consumer.poll(30).timestamp_ms <= time.time() * 1000


def test_deleted_records_stay_deleted_and_their_files_go(start):
    broker = start(retention_check_interval="20ms")
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.bytes": 2500})
        for _ in range(6):
            produce(wire, "t", batch_of(b"x" * 1000))
        assert delete_records(wire, "t", 3).low_watermark == 3
    eventually(lambda: len(list(broker.data_dir.glob("partitions/*/*.log"))) == 2)
    broker.kill()
    with WireConnection(start().address) as wire:
        assert [fetch(wire, "t", offset).error_code for offset in (2, 3)] == [1, 0]


def test_a_topic_is_altered_from_the_command_line(broker, topic):
    at, admin = ("--broker", broker.address), headrace.Admin(broker.address)
    admin.create_topic(topic, config={"segment.ms": 5})
    succeeds(
        "topic",
        "alter",
        topic,
        "--partitions=3",
        "--config=retention.ms=2h",
        "--unset=segment.ms",
        *at,
    )
    found = admin.describe_topic(topic)
    assert len(found.partitions) == 3
    assert (found.config["retention.ms"], found.config["segment.ms"]) == ("7200000", "604800000")
    assert "none can be removed" in fails("topic", "alter", topic, "--partitions=2", *at)
    assert "did you mean 'durability'" in fails(
        "topic", "alter", topic, "--config=durabilty=disk", *at
    )
