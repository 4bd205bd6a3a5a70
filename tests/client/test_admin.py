import json
import subprocess
import sys

import pytest

import headrace
from tests.support.commands import fails, succeeds
from tests.support.tables import numbered, publish


def test_a_topic_is_created_described_and_deleted(broker, topic):
    with headrace.Admin(broker.address) as admin:
        created = admin.create_topic(topic, partitions=2, config={"retention.ms": -1})
        assert (len(created.partitions), created.config["retention.ms"]) == (2, "-1")
        with pytest.raises(headrace.TopicExists):
            admin.create_topic(topic)
        assert admin.create_topic(topic, exist_ok=True) == created
        publish(broker, topic, numbered(10))
        [listed] = [each for each in admin.list_topics() if each.name == topic]
        assert listed.records == 1
        assert listed.hot_bytes == listed.size_bytes > 160
        admin.delete_topic(topic)
        with pytest.raises(headrace.TopicNotFound):
            admin.delete_topic(topic)


def test_the_topic_command_does_the_same(broker, topic):
    at = ("--broker", broker.address)
    succeeds("topic", "create", topic, "--partitions", 2, "--config", "retention.ms=2h", *at)
    described = json.loads(succeeds("topic", "describe", topic, "--json", *at))
    assert (len(described["partitions"]), described["config"]["retention.ms"]) == (2, "7200000")
    assert "7200000" in succeeds("topic", "describe", topic, *at)
    assert topic in succeeds("topic", "list", *at)
    assert f"did you mean {topic!r}?" in fails("topic", "delete", topic + "x", *at)
    succeeds("topic", "delete", topic, *at)
    assert topic not in succeeds("topic", "list", "--json", *at)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("retention.sm=1", "did you mean 'retention.ms'?"),
        ("cleanup.policy=x", "must be delete, compact or both"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(broker, topic, config, message):
    assert message in fails(
        "topic", "create", topic, "--config", config, "--broker", broker.address
    )


def test_the_http_port_is_not_mistaken_for_the_kafka_port(broker):
    assert "Kafka port" in fails("topic", "list", "--broker", f"127.0.0.1:{broker.http_port}")


def test_the_command_helps():
    assert "did you mean 'serve'?" in fails("serv")
    for command in ("serve", "demo", "load", "export", "topic", "bench"):
        assert f"\n  {command} " in succeeds("--help")
        assert f"headrace {command}" in succeeds(command, "--help")


@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), (">/dev/full", 1)])
def test_a_command_whose_output_has_nowhere_to_go_ends_in_a_line_at_most(
    broker, redirection, status
):
    script = f'"$0" -m headrace topic list --json --broker {broker.address} {redirection}'
    result = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    said = ["headrace: cannot write its output: No space left on device"] * status
    assert (result.returncode, result.stderr.splitlines()) == (status, said)
