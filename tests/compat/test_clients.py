"""Other people's clients, with their default settings."""

import shutil
import subprocess

import confluent_kafka
import kafka
import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from headrace.formats.batch import CODEC_BITS
from headrace.formats.compression import Codec
from headrace_bench.brokers.kafka import java
from tests.support.records import stored_values

VALUES = [b"record %d " % number * 20 for number in range(2000)]
CODECS = [None, "gzip", "snappy", "lz4", "zstd"]


def confluent_write(address, topic, codec):
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": address} | ({"compression.type": codec} if codec else {})
    )
    for value in VALUES:
        producer.produce(topic, value)
    assert producer.flush(30) == 0


def confluent_read(address, topic):
    consumer = confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": "unused"})
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, confluent_kafka.OFFSET_BEGINNING)])
    messages = consumer.consume(len(VALUES), timeout=30)
    consumer.close()
    return [message.value() for message in messages]


def python_write(address, topic, codec):
    producer = kafka.KafkaProducer(bootstrap_servers=address, compression_type=codec)
    futures = [producer.send(topic, value) for value in VALUES]
    assert [future.get(30).offset for future in futures] == list(range(len(VALUES)))
    producer.close()


def python_read(address, topic):
    consumer = kafka.KafkaConsumer(bootstrap_servers=address, consumer_timeout_ms=30_000)
    consumer.assign([kafka.TopicPartition(topic, 0)])
    consumer.seek_to_beginning()
    values = [next(consumer).value for _ in VALUES]
    consumer.close()
    return values


def kcat(address, topic, *arguments, text=b""):
    if not shutil.which("kcat"):
        pytest.skip("kcat is not installed")
    command = ["kcat", "-b", address, "-t", topic, *arguments]
    return subprocess.run(command, input=text, capture_output=True, check=True, timeout=60).stdout


def kcat_write(address, topic, codec):
    kcat(address, topic, "-P", *(["-z", codec] if codec else []), text=b"\n".join(VALUES) + b"\n")


def kcat_read(address, topic):
    return kcat(address, topic, "-C", "-p", "0", "-e").splitlines()


CLIENTS = {
    "confluent-kafka": (confluent_write, confluent_read),
    "kafka-python": (python_write, python_read),
    "kcat": (kcat_write, kcat_read),
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reads_back_what_it_wrote(broker, wire, topic, client, codec):
    write, read = CLIENTS[client]
    write(broker.address, topic, codec)
    used = {header.attributes & CODEC_BITS for header, _ in wire.read_partition(topic, 0)}
    assert Codec[(codec or "none").upper()] in used
    assert stored_values(broker, topic) == VALUES
    assert read(broker.address, topic) == VALUES


def test_confluents_admin_client_manages_topics(broker, topic):
    admin = AdminClient({"bootstrap.servers": broker.address})
    admin.create_topics([NewTopic(topic, 3, config={"retention.ms": "5000"})])[topic].result(30)
    assert len(admin.list_topics(timeout=30).topics[topic].partitions) == 3
    [config] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    assert config.result(30)["retention.ms"].value == "5000"
    admin.delete_topics([topic])[topic].result(30)
    assert topic not in admin.list_topics(timeout=30).topics


def run_java(main_class, *arguments):
    command = java(f"org.apache.kafka.tools.{main_class}", *arguments)
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.usefixtures("kafka_jars")
def test_javas_producer_writes_segments_that_kafkas_dump_tool_reads(start):
    broker = start()
    flags = ["--topic=t", "--num-records=20000", "--record-size=1024", "--throughput=-1"]
    assert "20000 records sent" in run_java(
        "ProducerPerformance", "--bootstrap-server", broker.address, *flags
    )
    assert [len(value) for value in stored_values(broker, "t")] == [1024] * 20_000
    broker.stop()
    [segment] = broker.data_dir.glob("partitions/*/*.log")
    batches = [
        line
        for line in run_java("DumpLogSegments", "--files", segment).splitlines()
        if "baseOffset" in line
    ]
    assert all("isvalid: true" in line and "producerId: 0" in line for line in batches)
    assert "lastOffset: 19999" in batches[-1]
