"""Kafka's own tools, and Kafka Streams."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import headrace
from headrace_bench.harness.kafka import java
from headrace_bench.harness.process import free_ports
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import Transactor, commit, create_topic
from tests.support.commands import eventually
from tests.support.tools import run_tool

pytestmark = pytest.mark.usefixtures("kafka_jars")


@pytest.fixture
def tool(broker):
    return lambda name, line, **options: run_tool(
        name, "--bootstrap-server", broker.address, *line.split(), **options
    )


def test_topics_and_configs(tool, topic):
    tool("TopicCommand", f"--create --topic {topic} --config cleanup.policy=compact")
    tool("TopicCommand", f"--alter --topic {topic} --partitions 3")
    tool("ConfigCommand", f"--alter --topic {topic} --add-config retention.ms=5000,durability=disk")
    described = tool("TopicCommand", f"--describe --topic {topic}")
    assert "PartitionCount: 3" in described
    assert "cleanup.policy=compact" in described
    assert "durability=disk" in tool("ConfigCommand", f"--describe --topic {topic}")
    assert "num.partitions=1" in tool("ConfigCommand", "--describe --entity-type brokers --all")
    tool("TopicCommand", f"--delete --topic {topic}")
    assert topic not in tool("TopicCommand", "--list")


def test_console_offsets_and_groups(tool, topic):
    groups = "consumer.group.ConsumerGroupCommand"
    tool("ConsoleProducer", f"--topic {topic}", text="a\nb\nc\n")
    assert tool("GetOffsetShell", f"--topic {topic}") == f"{topic}:0:3\n"
    read = f"--topic {topic} --group {topic} --from-beginning --max-messages 2"
    assert tool("consumer.ConsoleConsumer", read).split()[-2:] == ["a", "b"]
    assert re.search(r" 0 +2 +3 +1 ", tool(groups, f"--describe --group {topic}"))
    tool(groups, f"--reset-offsets --group {topic} --all-topics --shift-by -1 --execute")
    modern = f"{read} --command-property group.protocol=consumer"
    assert tool("consumer.ConsoleConsumer", modern).split()[-2:] == ["b", "c"]
    assert re.search(rf"{topic} +Consumer +Empty", tool(groups, "--list --type --state"))
    assert "successful" in tool(groups, f"--delete --group {topic}")


def test_transactions_and_log_dirs(tool, wire, topic):
    create_topic(wire, topic)
    (producer := Transactor(wire, topic)).write(topic, b"a", commit=None)
    assert re.search(rf"{topic}\s.*Ongoing", tool("TransactionsCommand", "list"))
    assert f"{topic}-0" in tool("TransactionsCommand", f"describe --transactional-id {topic}")
    assert '"size":69' in tool("LogDirsCommand", f"--describe --topic-list {topic}")
    assert producer.end(False) == 0


def test_perf_tools_and_the_dump_tool(start):
    broker = start()
    at = ["--bootstrap-server", broker.address, "--topic=t", "--num-records=20000"]
    flags = ["--record-size=1024", "--throughput=-1", "--transactional-id=perf"]
    assert "20000 records sent" in run_tool("ProducerPerformance", *at, *flags)
    assert re.search(r", 19\.\d+, [\d.]+, 20000, ", run_tool("ConsumerPerformance", *at))
    with WireConnection(broker.address) as wire:
        assert commit(wire, "watched", "t", 12345, metadata="note") == 0
    topic_id = headrace.Admin(broker.address).describe_topic("t").id.replace("-", "")
    broker.stop()
    [segment] = broker.data_dir.glob(f"partitions/{topic_id}-0/*.log")
    dump = run_tool("DumpLogSegments", "--files", segment, "--deep-iteration")
    assert set(re.findall(r"isvalid: (\w+)", dump)) == {"true"}
    assert dump.count("valueSize: 1024") == 20_000
    assert "endTxnMarker: COMMIT" in dump
    logs = [
        path
        for path in broker.data_dir.glob("partitions/*/*.log")
        if b"watched" in path.read_bytes()
    ]
    decoded = run_tool("DumpLogSegments", "--offsets-decoder", "--files", *logs)
    assert re.search(r'"group":"watched".*"offset":12345.*"metadata":"note"', decoded)


@pytest.mark.timeout(400)
def test_kafka_streams_counts_exactly_once_across_kill_9(start, tmp_path):
    settings = {"port": free_ports(1)[0], "num_partitions": 3, "hot_size": "32MiB"}
    broker, expected, totals = start(**settings), Counter(), {}
    for name in ("words", "totals"):
        headrace.Admin(broker.address).create_topic(name)

    def write_words():
        words = [f"word-{number * number % 37}" for number in range(30_000)]
        expected.update(words)
        with headrace.Producer(broker.address) as producer:
            for word in words:
                producer.send("words", word)

    def counted():
        while record := consumer.poll(0):
            totals[record.key.decode()] = int(record.value)
        assert application.poll() is None
        return sum(totals.values())

    program = Path(__file__).with_name("programs") / "Counts.java"
    command = java(str(program), broker.address, tmp_path / "state")
    command.insert(1, f"-Djava.io.tmpdir={tmp_path}")  # RocksDB unpacks itself there.
    with (
        headrace.Consumer(broker.address, "totals") as consumer,
        subprocess.Popen(command) as application,
    ):
        try:
            for _ in range(2):
                before = sum(totals.values())
                write_words()
                eventually(lambda before=before: counted() > before, timeout_s=120)
                write_words()
                broker.kill()
                broker = start(**settings)
            write_words()
            eventually(lambda: counted() >= expected.total(), timeout_s=120)
            admin = headrace.Admin(broker.address)
            eventually(lambda: admin.describe_group("counts").lag <= 6)  # Markers.
            counted()
        finally:
            application.kill()
    assert totals == expected
    assert "Traceback" not in broker.log


def test_quotas_broker_configs_and_features(start):
    broker = start()

    def configs(line):
        return run_tool("ConfigCommand", "--bootstrap-server", broker.address, *line.split())

    configs("--alter --user ada --add-config producer_byte_rate=1024")
    assert "producer_byte_rate=1024" in configs("--describe --entity-type users")
    configs("--alter --broker-defaults --add-config log.retention.ms=5000")
    configs("--alter --broker-logger 0 --add-config root=DEBUG")
    described = configs("--describe --broker 0 --all")
    for each in ("log.retention.ms=5000 ", "log.level=debug ", f"=PLAINTEXT://{broker.address} "):
        assert each in described
    features = run_tool("FeatureCommand", "--bootstrap-server", broker.address, "describe")
    assert re.search(r"group.version .*FinalizedVersionLevel: 1", features)
