"""Replicas that have compacted at different times."""

from contextlib import suppress

from headrace.records.batch import build_batch, read_pairs
from headrace_bench.harness.wire import WireConnection
from tests.faults.cluster.networks import loopback
from tests.faults.cluster.site import NODES, Site
from tests.support.clusters import create_on, placement, stored_bytes
from tests.support.commands import eventually
from tests.support.records import produce


def is_compacted(broker, topic_id):
    with suppress(FileNotFoundError):  # A segment is being replaced.
        stored = stored_bytes(broker, topic_id)
        return b"kept" in stored and b"last" in stored and b"doomed" not in stored


def test_a_deletion_reaches_a_replica_whose_leader_only_copied_its_result(tmp_path, hot_dir):
    def write(key, value):
        with WireConnection(site.brokers[0].address) as wire:
            batch = build_batch([value], keys=[key], timestamp=1)
            assert not produce(wire, "t", batch).error_code

    def hand_over(leader, follower):
        eventually(lambda: follower in placement(site.brokers[leader], "t").isr_nodes)
        site.stop(leader)

    with (
        loopback(len(NODES)) as places,
        Site(tmp_path, places, hot_dir=hot_dir, retention_check_interval="50ms") as site,
    ):
        config = {"cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0}
        config |= {"delete_retention_ms": 0, "segment_bytes": 1024, "retention_ms": -1}
        topic_id = create_on(site.brokers[0], "t", (0, 1, 2), min_insync_replicas=1, **config)
        write(b"doomed", b"value")
        write(b"kept", b"value")
        site.stop(1)
        site.stop(2)
        write(b"doomed", None)
        write(b"large", bytes(900))
        write(b"last", bytes(200))
        eventually(lambda: is_compacted(site.brokers[0], topic_id))

        site.start(1, retention_check_interval="1h")
        hand_over(0, 1)
        site.start(2, retention_check_interval="1h")
        hand_over(1, 2)
        with WireConnection(site.brokers[2].address) as wire:
            eventually(lambda: wire.is_led("t", 0))
            keys = [key for pair in wire.read_partition("t", 0) for key, _ in read_pairs(*pair)]
        assert keys == [b"kept", b"large", b"last"]
