"""Consumers and trainers read from a replica in their rack, or on their host."""

import json
import re
from pathlib import Path

import confluent_kafka
import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.access import ask
from tests.support.apis import Api
from tests.support.clusters import client_settings, create_on, wait_until_whole, write
from tests.support.commands import eventually
from tests.support.records import fetch_fields
from tests.support.tables import ids_of, numbered, publish
from tests.support.tools import run_tool


@pytest.fixture(scope="module")
def _racks(_module_cluster):
    for node_id, broker in _module_cluster.brokers.items():
        broker.stop()
        _module_cluster.start(node_id, rack=f"rack-{node_id}")
        wait_until_whole(_module_cluster)


@pytest.fixture
def brokers(_racks, cluster, topic):
    create_on(cluster.brokers[0], topic, (0, 1, 2))
    return cluster.brokers


def served_bytes(broker, topic):
    text = ask(broker, "GET", "/metrics")[1].decode()
    found = re.search(rf'^headrace_fetched_bytes_total{{topic="{topic}"}} (.+)', text, re.MULTILINE)
    return float(found[1]) if found else 0


def fetched(broker, topic, rack, offset=0):
    with WireConnection(broker.address) as wire:
        fields = fetch_fields(topic, {0: offset}) | {"rack_id": rack}
        return wire.call(Api.Fetch, 12, **fields).responses[0].partitions[0]


def test_a_leader_redirects_and_a_follower_serves_only_what_it_can(brokers, topic):
    write(brokers[0].address, topic, [b"a"])
    racks = ("rack-2", "rack-0", "elsewhere", "")
    answers = [fetched(brokers[0], topic, rack) for rack in racks]
    assert [(a.preferred_read_replica, bool(a.records)) for a in answers] == [(2, False)] + [
        (-1, True)
    ] * 3
    assert eventually(lambda: fetched(brokers[2], topic, "rack-2").records) == answers[1].records
    for rack, offset in (("", 0), ("rack-2", 5)):
        assert fetched(brokers[2], topic, rack, offset).error_code == Code.NOT_LEADER_OR_FOLLOWER


def test_librdkafka_reads_committed_records_in_its_rack_and_outlasts_that_broker(brokers, topic):
    producer = confluent_kafka.Producer(client_settings(brokers[0].address, transactional_id=topic))
    producer.init_transactions()
    for value, end in ((b"no", producer.abort_transaction), (b"yes", producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush()
        end()
    settings = client_settings(
        brokers[0].address, group_id=topic, client_rack="rack-2", enable_auto_commit=False
    )
    consumer = confluent_kafka.Consumer(settings)
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, -2)])
    assert consumer.poll(30).value() == b"yes"
    assert [served_bytes(each, topic) > 0 for each in brokers.values()] == [False, False, True]
    brokers[2].stop()
    write(brokers[0].address, topic, [b"later"])
    assert eventually(lambda: (m := consumer.poll(1)) and not m.error() and m.value()) == b"later"
    consumer.close()


@pytest.mark.usefixtures("kafka_jars")
def test_javas_consumer_reads_in_its_rack(brokers, topic):
    write(brokers[0].address, topic, [b"first", b"second"])
    line = f"--topic {topic} --partition 0 --offset 0 --max-messages 2"
    line += f" --bootstrap-server {brokers[0].address} --command-property client.rack=rack-1"
    assert run_tool("consumer.ConsoleConsumer", *line.split()).split()[-2:] == ["first", "second"]
    assert [served_bytes(each, topic) > 0 for each in brokers.values()] == [False, True, False]


def test_a_trainer_reads_in_its_rack_and_from_the_leader_once_that_fails(
    brokers, topic, monkeypatch
):
    publish(brokers[0], topic, numbered(1000))
    eventually(lambda: fetched(brokers[1], topic, "rack-1").records)
    monkeypatch.setenv("HEADRACE_RACK", "rack-1")
    with headrace.Stream(brokers[0].address, topic, batch_size=1000, transport="network") as stream:
        assert ids_of(stream) == [list(range(1000))]
        assert [served_bytes(each, topic) > 0 for each in brokers.values()] == [False, True, False]
        brokers[1].kill()
        assert ids_of(stream) == [list(range(1000))]


def test_a_trainer_maps_the_replica_on_its_host(brokers, topic):
    publish(brokers[0], topic, numbered(1000))
    eventually(lambda: fetched(brokers[2], topic, "rack-2").records)
    for elsewhere in (0, 1):  # A broker on another host is one whose socket cannot be reached.
        hot_folder = json.loads((brokers[elsewhere].data_dir / "run.json").read_text())[
            "hot_folder"
        ]
        Path(hot_folder, "feed.sock").unlink()
    [batch] = headrace.Stream(brokers[0].address, topic, batch_size=1000, transport="local")
    assert batch["id"].tolist() == list(range(1000))
    assert brokers[2].report()["hot_tier"]["leased_bytes"] > 0
