"""With default settings, an acknowledged write outlives its leader's hot tier."""

import os
from unittest import mock

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection, produce_fields
from headrace_broker.errors import Code
from tests.support.apis import Api, config_of, create_topic
from tests.support.clusters import (
    create_on,
    paused,
    placement,
    read,
    wait_until_whole,
    wipe_hot_tier,
)
from tests.support.commands import eventually
from tests.support.records import batch_of, produce

# A disk that has nothing of a write for a while, so that a kill finds it still in the hot tier.
_SLOW_WRITES = """
import os, time
def slow(write):
    def slowly(*arguments):
        time.sleep(0.3 * os.path.exists({switch!r}))
        return write(*arguments)
    return slowly
os.pwrite, os.pwritev = slow(os.pwrite), slow(os.pwritev)
"""


def test_three_replicas_need_two_in_sync_and_the_settings_say_so(cluster, topic):
    leader, pair = cluster.brokers[0], f"{topic}-pair"
    create_on(leader, topic, (0, 1, 2))
    create_on(leader, pair, (0, 1))
    with WireConnection(leader.address) as wire:
        assert config_of(wire, topic)["min.insync.replicas"].value == "2"
        assert config_of(wire, pair)["min.insync.replicas"].value == "1"
        created = create_topic(wire, f"{topic}-new", factor=3).configs
        assert {each.name: each.value for each in created}["min.insync.replicas"] == "2"
        described = headrace.Admin(leader.address).describe_topic(topic)
        assert described.config["min.insync.replicas"] == "2"
        assert cluster.brokers[1].stop() == 0
        assert not produce(wire, topic, batch_of(b"on two")).error_code
        assert cluster.brokers[2].stop() == 0
        assert produce(wire, topic, batch_of(b"on one")).error_code == Code.NOT_ENOUGH_REPLICAS
        assert not produce(wire, pair, batch_of(b"on one")).error_code


@pytest.fixture
def slow_leader(cluster, tmp_path):
    """Broker 0, whose disk is slow until the test ends."""
    switch = tmp_path / "slow"
    (tmp_path / "sitecustomize.py").write_text(_SLOW_WRITES.format(switch=str(switch)))
    assert cluster.brokers[0].stop() == 0
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        leader = cluster.start(0)
    wait_until_whole(cluster)
    switch.touch()
    yield leader
    switch.unlink()


def restart_without_hot_tier(cluster, node_id):
    cluster.brokers[node_id].kill()
    wipe_hot_tier(cluster.brokers[node_id])
    return cluster.start(node_id)


@pytest.mark.parametrize("acks", [-1, 1])
def test_the_only_in_sync_replica_syncs_before_it_acknowledges(cluster, slow_leader, topic, acks):
    create_on(slow_leader, topic, (0, 1))
    assert cluster.brokers[1].stop() == 0
    with WireConnection(slow_leader.address) as wire:
        assert not produce(wire, topic, batch_of(b"kept"), acks=acks).error_code
    leader = restart_without_hot_tier(cluster, 0)
    assert read(leader.address, topic) == [b"kept"]


def test_a_write_that_waited_for_the_last_follower_is_synced_too(cluster, slow_leader, topic):
    create_on(slow_leader, topic, (0, 1))
    values = []
    with WireConnection(slow_leader.address) as wire, paused(cluster.brokers[1]):
        answers = []
        while len(placement(slow_leader, topic).isr_nodes) == 2:
            values.append(b"%d" % len(values))
            fields = produce_fields(topic, 0, batch_of(values[-1]))
            answers.append(wire.send(Api.Produce, 9, **fields))
            eventually(lambda: slow_leader.report()["unspilled_bytes"])
        for answer in answers[:-1]:  # The last may have been sent after the follower had left.
            assert not answer().responses[0].partition_responses[0].error_code
        slow_leader.kill()
        cluster.brokers[1].kill()
    leader = restart_without_hot_tier(cluster, 0)
    assert read(leader.address, topic)[: len(values) - 1] == values[:-1]
