"""`headrace load --resume` on a cluster."""

import numpy as np

import headrace
from tests.support.clusters import wipe_hot_tier
from tests.support.commands import fails, succeeds
from tests.support.loads import ROWS, loading, stored_ids, write_ids


def test_a_load_resumes_after_a_leader_and_its_hot_tier_are_lost(start_cluster, tmp_path):
    cluster, path = start_cluster(), write_ids(tmp_path / "in.parquet")
    topic = headrace.Admin(cluster.address).create_topic("t", partitions=6, replication_factor=3)
    leader = cluster.brokers[topic.partitions[0].leader]
    with loading(cluster.address, "t", path):
        leader.kill()
    wipe_hot_tier(leader)
    at = ("--broker", cluster.address)
    assert "give --resume" in fails("load", "t", path, *at)
    succeeds("load", "t", path, "--resume", *at)
    assert np.array_equal(stored_ids(cluster.address, "t"), np.arange(ROWS))
