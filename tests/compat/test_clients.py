"""Other people's clients, with their default settings."""

import shutil
import subprocess

import confluent_kafka
import kafka
import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

import headrace
from headrace.records.batch import CODEC_BITS
from headrace.records.compression import Codec
from tests.support.commands import eventually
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


def test_kcat_writes_a_transaction_and_reads_it_in_a_group_that_rebalances(broker, topic):
    admin = headrace.Admin(broker.address)
    admin.create_topic(topic, partitions=2)
    kcat(broker.address, topic, "-P", "-X", f"transactional.id={topic}", text=b"a\nb\n")
    assert b"with 2 partitions" in kcat(broker.address, topic, "-L")
    command = ["kcat", "-b", broker.address, "-G", topic, "-X", "auto.offset.reset=earliest", topic]

    def owners():
        groups = [group for group in admin.list_groups() if group.name == topic]
        return {each.member_id for group in groups for each in group.offsets} - {None}

    members = []
    try:
        for count in (1, 2):
            members.append(subprocess.Popen(command, stdout=subprocess.PIPE))
            eventually(lambda count=count: len(owners()) == count)
        eventually(lambda: admin.describe_group(topic).lag <= 2)
    finally:
        for member in members:
            member.terminate()
        read = b"".join(member.communicate(timeout=30)[0] for member in members)
    assert set(read.split()) == {b"a", b"b"}
