"""`serve --shards N`."""

import json
import shutil

import psutil
import pytest

from headrace.errors import Error
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import commit, committed, create_topic
from tests.support.clusters import metadata, read, status, write
from tests.support.commands import eventually, succeeds

VALUES = [b"%d" % n for n in range(20)]


@pytest.fixture
def start(tmp_path, hot_dir):
    started = []

    def start(**settings):
        settings = {"hot_dir": hot_dir, "hot_size": "24MiB", "lease_time": "2s"} | settings
        started.append(Headrace(tmp_path, **settings))
        return started[-1]

    yield start
    for broker in started:
        broker.stop()
        assert "Traceback" not in broker.log


def shard_process(broker, number):
    folder = broker.data_dir / "shards" / str(number) if number else broker.data_dir
    return psutil.Process(int((folder / "lock").read_text()))


def test_shards_are_a_cluster_that_shares_the_hot_tier_and_outlives_a_death(start, topic, hot_dir):
    broker = start(shards=3)
    assert broker.report()["hot_tier"]["size_bytes"] == 8 << 20
    with WireConnection(broker.address) as wire:
        assert create_topic(wire, topic, 3, factor=-1).replication_factor == 1
    partitions = metadata(broker, topic).topics[0].partitions
    assert sorted(each.leader_id for each in partitions) == [0, 1, 2]
    for index in range(3):
        write(broker.address, topic, VALUES, index)
    shard_process(broker, 1).kill()
    for index in range(3):
        write(broker.address, topic, [b"after"], index)
        assert read(broker.address, topic, index) == [*VALUES, b"after"]
    assert "shard 1 has stopped" in broker.log
    assert status(broker)["partitions"] == []
    shards = [shard_process(broker, number) for number in range(3)]
    assert broker.stop() == 0
    assert not any(each.is_running() for each in shards)
    assert list(hot_dir.iterdir()) == []


def test_shards_stop_cleanly_when_their_supervisor_is_killed(start, hot_dir):
    broker = start(shards=2)
    shards = [shard_process(broker, number) for number in range(2)]
    broker.kill()
    eventually(lambda: all(not s.is_running() or s.status() == "zombie" for s in shards))
    assert list(hot_dir.iterdir()) == []


def test_a_single_broker_grows_shards_and_gives_one_up(start, topic):
    with start() as single, WireConnection(single.address) as wire:
        create_topic(wire, topic, 4)
        for index in range(4):
            write(single.address, topic, VALUES, index)
        assert not commit(wire, "readers", topic, 7)
        cluster_id = single.report()["cluster_id"]
    with start(shards=2) as broker:
        assert broker.report()["cluster_id"] == cluster_id
        moves = json.loads(succeeds("cluster", "rebalance", "--json", "--broker", broker.address))
        assert len(moves) == (4 + 8) // 2
        assert [read(broker.address, topic, index) for index in range(4)] == [VALUES] * 4
        succeeds("cluster", "drain", 1, "--broker", broker.address)
    with pytest.raises(Error, match="has 2 shards; start it with --shards 2"):
        start()
    shutil.rmtree(broker.data_dir / "shards" / "1")
    broker = start()
    succeeds("cluster", "remove", 1, "--broker", broker.address)
    assert [read(broker.address, topic, index) for index in range(4)] == [VALUES] * 4
    with WireConnection(broker.address) as wire:
        assert committed(wire, "readers", topic).committed_offset == 7


def test_a_shard_that_cannot_start_stops_the_others_and_says_why(start, tmp_path, hot_dir):
    with pytest.raises(Error, match="8 shards need a --hot-size of at least 32"):
        start(shards=8)
    (tmp_path / "data" / "shards").write_text("in the way")
    with pytest.raises(Error, match=r"shard 1: cannot use \S+ for data"):
        start(shards=2)
    assert list(hot_dir.iterdir()) == []
