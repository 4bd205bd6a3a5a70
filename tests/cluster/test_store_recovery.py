"""A metadata store that is restored or lost does no harm, and is rebuilt from the data folders."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import headrace
from headrace.errors import Error
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from tests.support.access import (
    GUARDED,
    ROOT,
    acl,
    add_root,
    ask,
    basic,
    grant,
    log_in,
    logged_in,
    new_user,
)
from tests.support.apis import Api, commit, committed, config_of, create_topic, set_config
from tests.support.clusters import (
    coordinator_of,
    create_on,
    metadata,
    paused,
    placement,
    read,
    status,
    stored_bytes,
    wait_until_whole,
    write,
)
from tests.support.commands import eventually, succeeds
from tests.support.etcd_backups import back_up, bump_revision, etcdctl, restore
from tests.support.records import batch_of, produce

OLD, NEW = ([b"%s-%d" % (age, n) for n in range(20)] for age in (b"old", b"new"))


def stop_all(cluster):
    with ThreadPoolExecutor() as threads:
        assert not any(threads.map(Headrace.stop, cluster.brokers.values()))


def start_all(cluster, order=None, **settings):
    """Start brokers one by one, each after the one before is ready."""
    for node_id in order or list(cluster.brokers):
        cluster.start(node_id, **settings)
    wait_until_whole(cluster)


def topics_of(broker):
    with headrace.Admin(broker.address) as admin:
        return {topic.name for topic in admin.list_topics()}


def files_of(broker):
    folder = broker.data_dir
    kept = [folder / "metadata.db", *folder.glob("partitions/*/*"), *folder.glob("journal/*")]
    return {path: path.read_bytes() for path in kept}


def drop_image(broker):
    """Make a stopped broker's folder as one that was last used before images were saved."""
    with closing(sqlite3.connect(broker.data_dir / "metadata.db")) as db, db:
        db.execute("DELETE FROM facts WHERE kind = 'store'")
    succeeds("verify", broker.data_dir, "--repair")


@pytest.mark.parametrize("is_lost", [False, True], ids=["restored", "lost"])
def test_all_that_was_done_since_a_backup_comes_back(start_cluster, tmp_path, is_lost):
    cluster = start_cluster(2, replication_factor=2)
    first = cluster.brokers[0]
    with WireConnection(first.address) as wire:
        create_topic(wire, "moved", 3, factor=2)
        create_topic(wire, "deleted", factor=2)
    for index in range(3):
        write(cluster.address, "moved", OLD, index)
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")

    cluster.start(2)
    succeeds("cluster", "rebalance", "--broker", first.address)
    stop_all(cluster)
    start_all(cluster)
    with WireConnection(cluster.brokers[coordinator_of(cluster.brokers[0], "g")].address) as wire:
        create_topic(wire, "later", factor=2)
        assert not set_config(wire, "moved", "retention.ms", "987654321")
        wire.delete_topic("deleted")
        eventually(lambda: not commit(wire, "g", "moved", 7))
        producer_ids = [wire.new_producer()["producer_id"]]
    for index in range(3):
        write(cluster.address, "moved", NEW, index)
    write(cluster.address, "later", NEW)
    before = metadata(cluster.brokers[0], "moved").topics[0].partitions
    stop_all(cluster)

    restore(cluster.etcd, None if is_lost else backup)
    if is_lost:
        files = files_of(cluster.brokers[1])
        with pytest.raises(Error, match="start every broker with --recover"):
            cluster.start(1)
        assert files_of(cluster.brokers[1]) == files
    alone = cluster.start(1, recover=is_lost)
    eventually(lambda: status(alone)["recovery"] == {"waiting_for": [0, 2]})
    assert "waits for broker 0, 2" in succeeds("cluster", "status", "--broker", alone.address)
    assert placement(alone, "moved").error_code == Code.LEADER_NOT_AVAILABLE
    cluster.start(2, recover=True)
    cluster.start(0, recover=True)
    wait_until_whole(cluster)

    assert topics_of(cluster.brokers[0]) == {"moved", "later"}
    for old, new in zip(before, metadata(alone, "moved").topics[0].partitions, strict=True):
        assert new.replica_nodes == old.replica_nodes
        assert new.leader_epoch > old.leader_epoch
    for value in (b"a", b"b", b"c"):  # Each has a producer of its own, whose sequence starts at 0.
        write(cluster.address, "later", [value])
    assert read(cluster.address, "later") == [*NEW, b"a", b"b", b"c"]
    assert [read(cluster.address, "moved", index) for index in range(3)] == [OLD + NEW] * 3
    with WireConnection(cluster.brokers[coordinator_of(alone, "g")].address) as wire:
        assert eventually(lambda: committed(wire, "g", "moved").committed_offset == 7)
        assert config_of(wire, "moved")["retention.ms"].value == "987654321"
        assert wire.new_producer()["producer_id"] > max(producer_ids)
    assert status(alone)["partitions"] == []


def test_running_brokers_stop_even_if_the_restored_store_has_passed_their_revision(
    start_cluster, tmp_path
):
    cluster = start_cluster(2)
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")
    write(cluster.address, "later", NEW)
    with paused(*cluster.brokers.values()):
        restore(cluster.etcd, backup)
        bump_revision(cluster.etcd, 300)
    for broker in cluster.brokers.values():
        assert broker.process.wait(60) == 1
        assert "everything is on disk" in broker.log
        assert "--recover" in broker.log.splitlines()[-1]
    start_all(cluster)
    assert read(cluster.address, "later") == NEW

    etcdctl(cluster.etcd, "del", "/headrace/state/topics/later")
    for broker in cluster.brokers.values():
        assert broker.process.wait(60) == 1
    with pytest.raises(Error, match="lacks topic 'later', and has no record of its deletion"):
        cluster.start(0)
    start_all(cluster, recover=True)
    assert read(cluster.address, "later") == NEW

    # On a cluster that is running, the flag does nothing.
    assert cluster.brokers[0].stop() == 0
    assert "recovered" not in cluster.start(0, recover=True).log
    wait_until_whole(cluster)


def test_a_broker_stops_although_a_commit_waits_for_a_follower_that_is_gone(
    start_cluster, tmp_path
):
    cluster = start_cluster(2, lease_time="60s", replica_lag_time="60s")
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")
    write(cluster.address, "t", NEW)
    leader = cluster.brokers[node_id := coordinator_of(cluster.brokers[0], "g")]
    with WireConnection(leader.address) as wire, ThreadPoolExecutor(1) as threads:
        eventually(lambda: not commit(wire, "g", "t", 1))
        wait_until_whole(cluster)
        cluster.brokers[1 - node_id].kill()
        threads.submit(commit, wire, "g", "t", 2)
        restore(cluster.etcd, backup)
        assert leader.process.wait(30) == 1


def with_a_stale_broker(cluster, tmp_path):
    """Leave every broker stopped, and the store as broker 2 last saw it, when 2 was the leader."""
    topic_id = create_on(cluster.brokers[0], "t", (2, 0, 1), min_insync_replicas=1)
    write(cluster.address, "t", OLD)
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")
    cluster.brokers[2].kill()
    write(cluster.brokers[0].address, "t", NEW)
    write(cluster.brokers[0].address, "same-name", NEW)
    for node_id in (0, 1):
        cluster.brokers[node_id].kill()
    restore(cluster.etcd, backup)
    return topic_id


def test_a_broker_that_has_seen_no_more_than_the_backup_waits_for_the_others(
    start_cluster, tmp_path
):
    cluster = start_cluster(3)
    with_a_stale_broker(cluster, tmp_path)
    stale = cluster.start(2, recover=True)
    with WireConnection(stale.address) as wire:
        assert produce(wire, "t", batch_of(b"early")).error_code == Code.NOT_LEADER_OR_FOLLOWER
        assert create_topic(wire, "same-name").error_code == Code.REQUEST_TIMED_OUT
    start_all(cluster, [1, 0], recover=True)
    assert read(cluster.address, "t") == OLD + NEW
    assert status(stale)["partitions"] == []


def test_what_a_broker_wrote_on_the_restored_store_is_set_aside(start_cluster, tmp_path):
    cluster = start_cluster(3)
    topic_id = with_a_stale_broker(cluster, tmp_path)
    stale = cluster.start(2)
    write(stale.address, "t", [b"on the branch"] * 50)
    create_on(stale, "same-name", (2,))
    write(stale.address, "same-name", [b"namesake"])
    cluster.start(0)
    assert stale.process.wait(60) == 1
    start_all(cluster, [1, 2])

    assert read(cluster.address, "t") == OLD + NEW
    assert read(cluster.address, "same-name") == NEW
    [renamed] = topics_of(cluster.brokers[0]) - {"t", "same-name"}
    assert read(cluster.address, renamed) == [b"namesake"]
    assert [each["topic"] for each in status(cluster.brokers[0])["partitions"]] == ["t"]
    eventually(lambda: len({stored_bytes(b, topic_id) for b in cluster.brokers.values()}) == 1)
    [kept] = stale.data_dir.glob(f"removed/*/{topic_id.hex}-0/*.log")
    assert kept.read_bytes().count(b"on the branch") == 50


def test_a_store_is_rebuilt_without_a_broker_that_is_gone(start_cluster):
    cluster = start_cluster(3)
    write(cluster.address, "t", OLD)
    for broker in cluster.brokers.values():
        broker.kill()
    restore(cluster.etcd, None)
    cluster.start(0, recover=True)
    cluster.start(1, recover=True, recover_brokers="0,1")
    write(cluster.brokers[0].address, "t", NEW)
    start_all(cluster, [2])
    assert read(cluster.address, "t") == OLD + NEW


def test_folders_without_an_image_are_recovered_from_their_logs(start_cluster, tmp_path):
    cluster = start_cluster(3)
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")
    create_on(cluster.brokers[0], "t", (2, 0), (0, 1), retention_ms=987654321)
    write(cluster.address, "t", OLD)
    assert cluster.brokers[2].stop() == 0
    write(cluster.brokers[0].address, "t", NEW)
    stop_all(cluster)
    for broker in cluster.brokers.values():
        drop_image(broker)
    restore(cluster.etcd, backup)
    etcdctl(cluster.etcd, "del", "--prefix", "/headrace/state/writers/")
    with pytest.raises(Error, match=r"lacks topic 't'.* --recover"):
        cluster.start(0)
    restore(cluster.etcd, None)
    with pytest.raises(Error, match="name them all, like --set recover_brokers="):
        cluster.start(2, recover=True)
    start_all(cluster, [2, 1, 0], recover=True, recover_brokers="0,1,2")
    assert read(cluster.address, "t") == OLD + NEW
    write(cluster.address, "t", NEW, 1)
    with WireConnection(cluster.brokers[1].address) as wire:
        assert config_of(wire, "t")["retention.ms"].value == "987654321"


def test_a_new_folder_never_ends_a_recovery_by_itself(start_cluster):
    cluster = start_cluster(3)
    create_on(cluster.brokers[0], "t", (0, 1, 2))
    write(cluster.address, "t", OLD)
    for broker in cluster.brokers.values():
        broker.kill()
    restore(cluster.etcd, None)
    shutil.rmtree(cluster.brokers[0].data_dir)
    full, empty = cluster.start(1, recover=True), cluster.start(0, recover=True)
    eventually(lambda: status(empty)["recovery"] == {"waiting_for": [2]})
    assert full.stop() == 0
    eventually(lambda: status(empty)["recovery"] == {"waiting_for": [1, 2]})
    start_all(cluster, [2, 1], recover=True)
    assert read(cluster.address, "t") == OLD


def test_a_folder_that_was_replaced_is_not_taken_for_in_sync_when_it_comes_back(
    start_cluster, tmp_path
):
    cluster = start_cluster(2)
    create_on(first := cluster.brokers[0], "t", (0, 1))
    write(cluster.address, "t", OLD)
    assert first.stop() == 0
    earlier = shutil.copytree(first.data_dir, tmp_path / "earlier")
    start_all(cluster, [0])
    write(cluster.address, "t", NEW)
    with paused(*cluster.brokers.values()):  # Both are in sync as they die.
        for broker in cluster.brokers.values():
            broker.kill()
    shutil.rmtree(first.data_dir)
    earlier.rename(first.data_dir)
    start_all(cluster)
    assert read(cluster.address, "t") == OLD + NEW


def test_folders_without_an_image_do_not_trust_a_store_that_nobody_runs_on(start_cluster, tmp_path):
    cluster = start_cluster(3)
    create_on(cluster.brokers[0], "t", (2, 0, 1), retention_ms=987654321)
    write(cluster.address, "t", OLD)
    backup = back_up(cluster.etcd, tmp_path / "etcd.db")
    cluster.brokers[2].kill()
    write(cluster.brokers[0].address, "t", NEW)
    with WireConnection(cluster.brokers[0].address) as wire:
        assert not set_config(wire, "t", "retention.ms", "-1")
    for node_id in (0, 1):
        cluster.brokers[node_id].kill()
    for broker in cluster.brokers.values():
        drop_image(broker)
    restore(cluster.etcd, backup)
    etcdctl(cluster.etcd, "del", "--prefix", "/headrace/state/writers/")
    stale = cluster.start(2)
    eventually(lambda: status(stale)["recovery"] == {"waiting_for": [0, 1]})
    start_all(cluster, [0, 1])
    assert read(cluster.address, "t") == OLD + NEW
    with WireConnection(stale.address) as wire:
        assert config_of(wire, "t")["retention.ms"].value == "-1"


def test_data_whose_snapshot_was_lost_with_the_store_is_kept_until_a_restart(start_cluster):
    cluster = start_cluster(1, retention_check_interval="10ms")
    with headrace.Admin(cluster.address) as admin:
        admin.create_topic("t")
        write(cluster.address, "t", OLD)
        admin.create_snapshot("t", "v1", pinned=True)
        admin.alter_topic("t", config={"retention.ms": 1})
    stop_all(cluster)
    drop_image(cluster.brokers[0])
    restore(cluster.etcd, None)
    start_all(cluster, recover=True, recover_brokers="0")
    write(cluster.address, "t", NEW)
    assert read(cluster.address, "t") == OLD + NEW
    assert "retention and compaction are off" in cluster.brokers[0].log
    stop_all(cluster)
    start_all(cluster)
    with headrace.Admin(cluster.address) as admin:
        eventually(lambda: admin.describe_topic("t").partitions[0].start_offset)


def test_users_and_rights_come_back_as_they_last_were_and_nobody_gets_in_before(
    start_cluster, tmp_path
):
    add_root(tmp_path / "cluster" / "0")
    cluster = start_cluster(0, **GUARDED)
    first, second = cluster.start(0), cluster.start(1)
    with logged_in(first.address, ROOT) as root:
        create_topic(root, "t", factor=2)
        removed = new_user(root)
        backup = back_up(cluster.etcd, tmp_path / "etcd.db")
        second.kill()
        added = new_user(root)
        grant(root, acl(added.user, Op.WRITE, Resource.TOPIC, "t"))
        deletion = {"name": removed.user, "mechanism": 1}
        root.call(Api.AlterUserScramCredentials, 0, deletions=[deletion], upsertions=[])
    first.kill()
    restore(cluster.etcd, backup)

    stale = cluster.start(1, recover=True)
    as_removed = basic(removed.user, removed.password)
    assert ask(stale, "GET", "/api/v1/topics", headers=as_removed)[0] == 503
    with WireConnection(stale.address) as early, ThreadPoolExecutor() as threads:
        login = threads.submit(log_in, early, removed.user, removed.password)
        fresh = cluster.start(0, recover=True)
        assert login.result().error_code == Code.SASL_AUTHENTICATION_FAILED

    def is_taken(broker):
        with logged_in(broker.address, added) as wire:
            return not produce(wire, "t", batch_of(b"allowed")).error_code

    eventually(lambda: is_taken(stale) or is_taken(fresh))


def test_shards_rebuild_a_cluster_db_that_is_restored_or_lost(start):
    def shards(**settings):
        return start(shards=2, hot_size="16MiB", **settings)

    def replace_store(data_dir, content):
        for path in data_dir.glob("cluster.db*"):
            path.unlink()
        if content is not None:
            (data_dir / "cluster.db").write_bytes(content)

    with shards() as broker:
        write(broker.address, "t", OLD)
    backup = (broker.data_dir / "cluster.db").read_bytes()
    with shards() as broker:
        create_on(broker, "later", (1,))
        write(broker.address, "later", NEW)
    for content in (backup, None, b"damaged" * 1000):
        replace_store(broker.data_dir, content)
        if content != backup:
            with pytest.raises(Error, match="with --recover"):
                shards()
            if content:
                assert (broker.data_dir / "cluster.db").read_bytes() == content
                replace_store(broker.data_dir, None)
        with shards(recover=content != backup) as broker:
            assert (read(broker.address, "t"), read(broker.address, "later")) == (OLD, NEW)
        assert "Traceback" not in broker.log
