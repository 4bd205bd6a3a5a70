"""Each replica has its own objects, and a follower can copy what its leader has evicted."""

from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.wire import WireConnection
from tests.objects.bucket_broker import TIERED, VALUES, files
from tests.support.clusters import create_on, placement
from tests.support.commands import eventually
from tests.support.records import batch_of, produce, stored_values


def test_a_follower_copies_evicted_segments_and_then_leads_from_its_own(shelf, tmp_path, hot_dir):
    settings = shelf.settings | {"hot_dir": hot_dir, "hot_size": "8MiB", "min_insync_replicas": 1}

    def await_eviction(broker):
        eventually(lambda: (len(files(broker, ".remote")), len(files(broker, ".log"))) == (3, 1))

    with HeadraceCluster(tmp_path, 2, retention_check_interval="20ms", **settings) as cluster:
        create_on(cluster.brokers[0], "t", (0, 1), **TIERED)
        cluster.brokers[1].stop()
        with WireConnection(cluster.brokers[0].address) as wire:
            for value in VALUES:
                assert not produce(wire, "t", batch_of(value)).error_code
        await_eviction(cluster.brokers[0])
        cluster.brokers[0].stop()
        leader, leaders = cluster.start(0), shelf.names()  # With nothing hot.
        await_eviction(follower := cluster.start(1))
        followers = sorted(set(shelf.names()) - set(leaders))
        assert list(map(shelf.read, followers)) == list(map(shelf.read, leaders))

        eventually(lambda: 1 in placement(leader, "t").isr_nodes)
        leader.stop()
        shelf.store.delete(leaders)
        eventually(lambda: placement(follower, "t").leader_id == 1)
        assert stored_values(follower, "t") == VALUES
        assert "Traceback" not in leader.log + follower.log
