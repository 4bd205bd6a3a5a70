"""Outside clients and Kafka's own tools, on three brokers."""

import json
import re

import pytest

from tests.compat import python_clients
from tests.support.clusters import create_on, placement, read, write
from tests.support.commands import eventually
from tests.support.tools import run_tool


@pytest.mark.parametrize(
    ("client", "setting"),
    [
        (python_clients.confluent, "group.protocol=consumer"),
        (python_clients.kafka_python, None),
        (python_clients.aio, None),
    ],
)
def test_a_client_writes_commits_and_reads_in_a_group(cluster, topic, client, setting):
    seen = client(cluster.address, topic, ["lz4"], setting)
    assert set(seen) == {b"committed", *python_clients.values_for("lz4")}


@pytest.mark.usefixtures("kafka_jars")
def test_kafkas_tool_widens_a_partition(cluster, topic, tmp_path):
    create_on(broker := cluster.brokers[0], topic, (0,))
    write(cluster.address, topic, [b"moved"])
    wanted = {"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": [2, 1]}]}
    (plan := tmp_path / "plan.json").write_text(json.dumps(wanted))
    tool = ["reassign.ReassignPartitionsCommand", "--bootstrap-server", cluster.address]
    run_tool(*tool, "--reassignment-json-file", str(plan), "--execute")
    eventually(lambda: placement(broker, topic).replica_nodes == (2, 1))
    report = run_tool(*tool, "--reassignment-json-file", str(plan), "--verify")
    assert re.search(rf"{topic}-0 is complete", report)
    assert read(cluster.address, topic) == [b"moved"]
