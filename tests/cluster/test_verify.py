"""`headrace verify` on the folders of a cluster, where each election raises a leader epoch."""

from tests.support.clusters import create_on, stored_bytes, wait_until_whole, write
from tests.support.commands import headrace_command, succeeds

_EPOCH_AT = 12


def test_batches_of_later_leaders_are_not_damage_and_a_flipped_epoch_is(start_cluster):
    cluster = start_cluster(2)
    topic_id = create_on(cluster.brokers[0], "t", (0, 1))
    write(cluster.address, "t", [b"before"])
    assert cluster.brokers[0].stop() == 0
    cluster.start(0)
    wait_until_whole(cluster)
    write(cluster.address, "t", [b"one", b"two", b"three"])
    stopped, killed = cluster.brokers.values()
    assert stopped.stop() == 0
    killed.wait_until_spilled()
    killed.kill()  # Its last segment has no index that covers the new epoch.
    original = stored_bytes(stopped, topic_id)
    for broker in (stopped, killed):
        assert "No damage." in succeeds("verify", broker.data_dir, "--repair")
        assert stored_bytes(broker, topic_id) == original

    [segment] = (stopped.data_dir / "partitions" / f"{topic_id.hex}-0").glob("*.log")
    second_batch_at = _EPOCH_AT + int.from_bytes(original[8:12])
    flipped = bytearray(original)
    flipped[_EPOCH_AT + 1] ^= 0x10
    flipped[second_batch_at + _EPOCH_AT] ^= 0x80
    segment.write_bytes(flipped)
    assert headrace_command("verify", stopped.data_dir).returncode == 1
    assert "Mended 2 place(s) and gave up 0" in succeeds("verify", stopped.data_dir, "--repair")
    assert stored_bytes(stopped, topic_id) == original
