"""A backup of a running broker, shards or a cluster restores to one moment of it."""

import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import chain
from urllib.request import urlopen

import confluent_kafka
import pytest

import headrace
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.wire import WireConnection
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.backup.download import download
from headrace_broker.tools.backup.restore import restore_folder
from headrace_broker.tools.verify.survey import survey_folder
from tests.support.apis import Api, Transactor, committed, create_topic, delete_records
from tests.support.clusters import placement
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, produce, stored_values
from tests.support.tables import ids_of, numbered, publish

PARTS = [(topic, partition) for topic in "ab" for partition in (0, 1)]
NO_TRANSACTIONS = {"transactional_id": None, "transaction_timeout": timedelta(0)}


def transact(address, stopping, done):
    """Each transaction writes its number to four partitions, and commits it as an offset."""
    client = {"bootstrap.servers": address, "linger.ms": 0}
    producer = confluent_kafka.Producer(client | {"transactional.id": "load"})
    consumer = confluent_kafka.Consumer({"group.id": "g"})
    group = consumer.consumer_group_metadata()
    producer.init_transactions(60)
    while not stopping.is_set():
        for commit in (False, True):
            producer.begin_transaction()
            value = b"%d" % len(done) if commit else b"aborted"
            for topic, partition in PARTS:
                producer.produce(topic, value.ljust(300), key=value, partition=partition)
            offset = confluent_kafka.TopicPartition("a", 0, len(done) + 1 if commit else 0)
            producer.send_offsets_to_transaction([offset], group, 60)
            producer.flush(60)
            (producer.commit_transaction if commit else producer.abort_transaction)(60)
        done.append(None)
    consumer.close()


@pytest.fixture(params=["a single broker", "shards", "a cluster"])
def source(request, start, tmp_path, hot_dir):
    """A broker to ask for backups, and every data folder behind it."""
    settings = {"retention_check_interval": "50ms", "hot_size": "16MiB"}
    if request.param != "a cluster":
        broker = start(shards=3 if request.param == "shards" else 1, **settings)
        yield broker, [each.root for each in FolderLayout(broker.data_dir).shards()]
        return
    with HeadraceCluster(tmp_path / "cluster", 3, hot_dir=hot_dir, **settings) as cluster:
        yield cluster.brokers[1], [each.data_dir for each in cluster.brokers.values()]
    shutil.rmtree(tmp_path / "cluster")


def test_under_transactions_and_compaction_nothing_is_torn_and_offsets_match(
    source, start, tmp_path
):
    (broker, folders), stopping, done = source, threading.Event(), []
    with WireConnection(broker.address) as wire:
        create_topic(wire, "a", 2, {"segment.bytes": 4096})
        create_topic(wire, "b", 2, {"segment.bytes": 4096, "cleanup.policy": "compact"})
    backups = {}
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(transact, broker.address, stopping, done)
        try:
            eventually(lambda: len(done) >= 12 or load.done(), 120)
            for file in (tmp_path / f"{number}.tar" for number in range(3)):
                before = len(done)
                saved = succeeds("backup", file, "--broker", broker.address, "--json")
                backups[file] = json.loads(saved), range(before, len(done) + 2)
        finally:
            stopping.set()
        load.result()
    eventually(lambda: not any(any(folder.glob("backup/*")) for folder in folders))

    for (file, (saved, possible)), shards in zip(backups.items(), (1, 2, 1), strict=True):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        restored = succeeds("restore", file, path := tmp_path / file.stem / "data", "--json")
        assert json.loads(restored) == saved | {"path": str(path)}
        assert survey_folder(FolderLayout(path)).damage == []
        copy, numbers = start(file.stem, shards=shards), {part: [] for part in PARTS}
        with headrace.Consumer(copy.address, ["a", "b"], follow=False) as consumer:
            for record in consumer:
                numbers[record.topic, record.partition].append(int(record.value))
        with WireConnection(copy.address) as wire:
            offset = committed(wire, "g", "a", require_stable=True).committed_offset
            assert offset in possible
            assert numbers == {part: list(range(offset)) for part in PARTS}
            assert wire.call(Api.Metadata, 7, topics=None).topics[0].partitions[0].leader_epoch
            Transactor(wire, "load").write("a", b"new")
        copy.kill()


def test_a_restored_backup_of_shards_founds_a_cluster_with_its_settings_and_snapshots(
    start, tmp_path, hot_dir
):
    address = (broker := start(shards=2)).address
    (admin := headrace.Admin(address)).create_topic("t", partitions=2, config={"retention.ms": -1})
    publish(broker, "t", numbered(4), numbered(4, 4))
    admin.create_snapshot("t", "first")
    publish(broker, "t", numbered(4, 8))
    with WireConnection(address) as wire:
        last_id = wire.call(Api.InitProducerId, 0, **NO_TRANSACTIONS).producer_id
    download(address, tmp_path / "b.tar")
    succeeds("restore", tmp_path / "b.tar", tmp_path / "cluster/0/data")

    with HeadraceCluster(tmp_path / "cluster", 0, hot_dir=hot_dir, hot_size="8MiB") as cluster:
        first, _ = cluster.start(0), cluster.start(1)
        eventually(lambda: len(placement(first, "t").isr_nodes) == 2)
        for snapshot, count in {"first": 8, None: 12}.items():
            with headrace.Stream(first.address, "t", batch_size=4, snapshot=snapshot) as stream:
                assert sorted(chain(*ids_of(stream))) == list(range(count))
        assert headrace.Admin(first.address).describe_topic("t").config["retention.ms"] == "-1"
        with WireConnection(first.address) as wire:
            assert wire.call(Api.InitProducerId, 0, **NO_TRANSACTIONS).producer_id > last_id
    shutil.rmtree(tmp_path / "cluster")


def test_a_slow_backup_outlasts_deletion_and_one_that_is_dropped_frees_its_files(start, tmp_path):
    broker = start(hot_size="32MiB")
    values = [os.urandom(900_000) for _ in range(24)]  # More than the sockets between can hold.
    with WireConnection(broker.address) as wire:
        for name in ("t", "emptied"):
            create_topic(wire, name)
        for value in values:
            assert not produce(wire, "t", batch_of(value)).error_code
        produce(wire, "emptied", batch_of(b"a", b"b"))
        delete_records(wire, "emptied", 2)
        url = f"http://127.0.0.1:{broker.http_port}/api/v1/backup"
        with urlopen(url) as slow, urlopen(url):
            wire.delete_topic("t")
            assert len(list(broker.data_dir.glob("backup/*"))) == 2
            restore_folder(slow, FolderLayout(tmp_path / "copy/data"), of=url)
    eventually(lambda: not any((broker.data_dir / "backup").iterdir()))
    assert "Traceback" not in broker.log
    copy = start("copy")
    assert stored_values(copy, "t") == values
    with WireConnection(copy.address) as wire:
        assert produce(wire, "emptied", batch_of(b"c")).base_offset == 2


def test_a_backup_that_fails_leaves_the_last_one_as_it_was(start, tmp_path):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t")
        produce(wire, "t", batch_of(b"a"))
    broker.wait_until_spilled()
    (file := tmp_path / "out/b.tar").parent.mkdir()
    for _ in range(2):
        download(broker.address, file)
    last = file.read_bytes()
    os.truncate(next(broker.data_dir.glob("partitions/*/*.log")), 10)
    assert "broke off the backup; see its log" in fails("backup", file, "--broker", broker.address)
    assert "is cut short; see `headrace verify`" in broker.log
    assert [path.read_bytes() for path in file.parent.iterdir()] == [last]
    (other := tmp_path / "keep.csv").write_text("a,b\n")
    causes = {tmp_path: "not a plain file", tmp_path / "no/b": "cannot write", other: "no backup"}
    for path, cause in causes.items():
        with pytest.raises(headrace.Error, match=cause):
            download(broker.address, path)
