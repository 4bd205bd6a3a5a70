"""Growing a cluster, shrinking it, and the ways into it that must be refused."""

import json
import shutil

import confluent_kafka.admin
import pytest

from headrace.errors import Error
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.apis import (
    Api,
    Transactor,
    commit,
    committed,
    config_of,
    create_topic,
    set_config,
)
from tests.support.clusters import (
    coordinator_of,
    create_on,
    is_ready,
    metadata,
    paused,
    placement,
    read,
    status,
    stored_bytes,
    wait_until_whole,
    wipe_hot_tier,
    write,
)
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, produce

VALUES = [b"%d" % n for n in range(50)]


def reassign(broker, topic, replicas):
    topics = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": replicas}]}]
    with WireConnection(broker.address) as wire:
        answer = wire.call(Api.AlterPartitionReassignments, 0, topics=topics)
    return answer.responses[0].partitions[0].error_code


def moves(broker):
    with WireConnection(broker.address) as wire:
        topics = wire.call(Api.ListPartitionReassignments, 0, topics=None).topics
    return [(t.name, p.adding_replicas, p.removing_replicas) for t in topics for p in t.partitions]


def test_a_change_to_a_topic_is_known_everywhere_once_it_is_answered(cluster, topic):
    first, second, third = (WireConnection(each.address) for each in cluster.brokers.values())
    with first, second, third:
        topic_id = create_topic(first, topic, factor=3).topic_id
        assert create_topic(second, topic).error_code == Code.TOPIC_ALREADY_EXISTS
        assert not set_config(second, topic, "retention.ms", "12345678")
        assert config_of(third, topic)["retention.ms"].value == "12345678"
        wanted = [{"name": topic, "count": 2, "assignments": None}]
        assert (
            not third.call(Api.CreatePartitions, 3, topics=wanted, validate_only=False)
            .results[0]
            .error_code
        )
        assert len(placement(cluster.brokers[0], topic, 1).isr_nodes) == 3
        write(cluster.address, topic, VALUES)
        assert cluster.brokers[2].stop() == 0
        second.delete_topic(topic)
        assert metadata(cluster.brokers[0], topic).topics[0].error_code
        create_on(cluster.brokers[0], topic, (2, 0))
    cluster.start(2)
    wait_until_whole(cluster)
    assert read(cluster.address, topic) == []
    assert not any(stored_bytes(each, topic_id) for each in cluster.brokers.values())


def test_kafkas_calls_move_a_partition_and_cancel_a_move(cluster, topic):
    topic_id = create_on(broker := cluster.brokers[0], topic, (0,))
    write(cluster.address, topic, VALUES)
    assert reassign(broker, topic, (0, 7)) == Code.INVALID_REPLICA_ASSIGNMENT
    assert reassign(broker, topic, None) == Code.NO_REASSIGNMENT_IN_PROGRESS
    assert cluster.brokers[2].stop() == 0
    assert not reassign(broker, topic, (2,))
    assert moves(broker) == [(topic, (2,), (0,))]
    assert not reassign(broker, topic, None)
    assert (moves(broker), placement(broker, topic).replica_nodes) == ([], (0,))
    assert not reassign(broker, topic, (1,))
    eventually(lambda: placement(broker, topic).replica_nodes == (1,))
    assert read(cluster.address, topic) == VALUES
    eventually(lambda: not stored_bytes(broker, topic_id))


def test_leadership_goes_back_to_the_first_replica_on_request(cluster, topic):
    create_on(broker := cluster.brokers[0], topic, (1, 0))
    assert cluster.brokers[1].stop() == 0
    eventually(lambda restarted=cluster.start(1): is_ready(restarted))  # noqa: B008
    assert placement(cluster.brokers[1], topic).isr_nodes == (1, 0)
    assert placement(broker, topic).leader_id == 0
    admin = confluent_kafka.admin.AdminClient({"bootstrap.servers": cluster.address})
    wanted = [confluent_kafka.TopicPartition(topic, 0)]
    answer = admin.elect_leaders(confluent_kafka.ElectionType.PREFERRED, wanted).result()
    assert list(answer.values()) == [None]
    assert placement(broker, topic).leader_id == 1


def test_a_broker_that_lost_its_disk_is_filled_again(cluster, topic):
    topic_id = create_on(cluster.brokers[0], topic, (0, 1, 2))
    write(cluster.address, topic, VALUES)
    cluster.brokers[0].kill()
    wipe_hot_tier(cluster.brokers[0])
    shutil.rmtree(cluster.brokers[0].data_dir)
    cluster.start(0)
    wait_until_whole(cluster)
    assert read(cluster.address, topic) == VALUES
    eventually(lambda: len({stored_bytes(b, topic_id) for b in cluster.brokers.values()}) == 1)


def test_writes_go_on_while_etcd_is_down(cluster, topic):
    create_on(broker := cluster.brokers[0], topic, (0, 1, 2))
    cluster.etcd.kill()
    eventually(lambda: not status(broker)["is_current"])
    with WireConnection(broker.address) as wire:
        assert not produce(wire, topic, batch_of(b"meanwhile")).error_code
        cluster.etcd.restart()
        eventually(lambda: not create_topic(wire, topic + "-later", factor=3).error_code)
    assert read(cluster.address, topic) == [b"meanwhile"]


def test_a_controller_that_was_paused_past_its_lease_yields(cluster, topic):
    old = status(cluster.brokers[0])["controller"]
    other = cluster.brokers[(old + 1) % 3]
    create_on(other, topic, (old, (old + 1) % 3))
    with WireConnection(cluster.brokers[old].address) as stale:
        with paused(cluster.brokers[old]):
            eventually(lambda: placement(other, topic).leader_id == (old + 1) % 3)
            write(other.address, topic, [b"new"])
        assert produce(stale, topic, batch_of(b"stale")).error_code == Code.NOT_LEADER_OR_FOLLOWER
    wait_until_whole(cluster)
    assert status(cluster.brokers[old])["controller"] == status(other)["controller"] != old
    assert read(cluster.address, topic) == [b"new"]


def test_a_broker_is_refused_a_place_that_is_not_its_own(cluster, tmp_path, hot_dir, topic):
    def start(folder, **settings):
        Headrace(folder, hot_dir=hot_dir, hot_size="8MiB", lease_time="2s", **settings).stop()

    create_on(cluster.brokers[0], topic, (0,))
    with Headrace(tmp_path, hot_dir=hot_dir, hot_size="8MiB") as single:
        write(single.address, topic, VALUES)
    with pytest.raises(Error, match=f"each have a topic '{topic}'"):
        start(tmp_path, etcd=cluster.etcd.url, node_id=5)
    with Headrace(tmp_path, hot_dir=hot_dir, hot_size="8MiB") as single:
        assert read(single.address, topic) == VALUES
    with pytest.raises(Error, match="broker 1 is already running"):
        start(tmp_path / "twin", etcd=cluster.etcd.url, node_id=1)
    assert cluster.brokers[2].stop() == 0
    member = cluster.brokers[2].data_dir
    with pytest.raises(Error, match="start it with its --etcd"):
        start(tmp_path / "again", data_dir=member)
    with pytest.raises(Error, match="not broker 9's; correct --node-id"):
        start(tmp_path / "again", data_dir=member, etcd=cluster.etcd.url, node_id=9)
    with pytest.raises(Error, match="and the store has none"):
        start(
            tmp_path / "again", data_dir=member, etcd=cluster.etcd.url, node_id=2, etcd_prefix="/x"
        )
    assert "leave out --data-dir" in fails("user", "list", "--data-dir", member)


def test_a_single_broker_becomes_a_cluster_and_is_then_drained(start_cluster, tmp_path, hot_dir):
    cluster = start_cluster(0)
    with (
        Headrace(tmp_path / "cluster" / "0", hot_dir=hot_dir, hot_size="8MiB") as single,
        WireConnection(single.address) as wire,
    ):
        create_topic(wire, "old", 4, {"retention.ms": 987654321})
        Transactor(wire, "writer").write("old", *VALUES)
        assert not commit(wire, "readers", "old", 7)
    for node_id in range(4):
        cluster.start(node_id, rack="ab"[node_id % 2])
    wait_until_whole(cluster)
    at = ("--broker", cluster.brokers[1].address)
    assert "Would move" in succeeds("cluster", "rebalance", "--dry-run", *at)
    succeeds("cluster", "rebalance", *at)
    holds = [
        each["holds"]
        for each in json.loads(succeeds("cluster", "status", "--json", *at))["brokers"]
    ]
    assert max(holds) - min(holds) <= 1
    assert sum(holds) == (4 + 2 * 8) * 3  # Every topic has been given three replicas.
    assert "drain it first" in fails("cluster", "remove", 0, *at)
    assert "add a broker first" in fails("cluster", "drain", 0, 1, *at)
    succeeds("cluster", "drain", 0, *at)
    assert cluster.brokers.pop(0).stop() == 0
    succeeds("cluster", "remove", 0, *at)
    assert "All 20 partition(s) have a leader" in succeeds("cluster", "status", *at)
    assert read(cluster.address, "old") == VALUES
    with WireConnection(
        cluster.brokers[coordinator_of(cluster.brokers[1], "readers")].address
    ) as wire:
        assert committed(wire, "readers", "old").committed_offset == 7
        assert config_of(wire, "old")["retention.ms"].value == "987654321"
