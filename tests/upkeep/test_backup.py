"""A backup of a running broker restores to one moment of it."""

import json
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import confluent_kafka
import pytest

import headrace
from headrace_bench.wire import Connection
from headrace_broker.tiers.layout import Layout
from headrace_broker.upkeep.download import download
from headrace_broker.upkeep.restore import restore_folder
from tests.support.apis import Api, Transactor, committed, create_topic, delete_records
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, produce, stored_values

PARTS = [(topic, partition) for topic in "ab" for partition in (0, 1)]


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


def test_under_transactions_and_compaction_nothing_is_torn_and_offsets_match(start, tmp_path):
    broker, stopping, done = start(retention_check_interval="50ms"), threading.Event(), []
    with Connection(broker.address) as wire:
        create_topic(wire, "a", 2, {"segment.bytes": 4096})
        create_topic(wire, "b", 2, {"segment.bytes": 4096, "cleanup.policy": "compact"})
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(transact, broker.address, stopping, done)
        try:
            eventually(lambda: len(done) >= 12 or load.done(), 120)
            before = len(done)
            saved = succeeds("backup", tmp_path / "b.tar", "--broker", broker.address, "--json")
        finally:
            stopping.set()
        load.result()
    assert stat.S_IMODE((tmp_path / "b.tar").stat().st_mode) == 0o600
    eventually(lambda: not any((broker.data_dir / "backup").iterdir()))

    restored = succeeds("restore", tmp_path / "b.tar", tmp_path / "copy/data", "--json")
    assert json.loads(restored) == json.loads(saved) | {"path": str(tmp_path / "copy/data")}
    copy, numbers = start("copy"), {part: [] for part in PARTS}
    with headrace.Consumer(copy.address, ["a", "b"], follow=False) as consumer:
        for record in consumer:
            numbers[record.topic, record.partition].append(int(record.value))
    with Connection(copy.address) as wire:
        offset = committed(wire, "g", "a", require_stable=True).committed_offset
        assert before <= offset <= len(done)
        assert numbers == {part: list(range(offset)) for part in PARTS}
        assert wire.call(Api.Metadata, 7, topics=None).topics[0].partitions[0].leader_epoch == 1
        (fresh := Transactor(wire, "fresh")).write("a", b"new")
        assert fresh.producer_id >= 2**32
        Transactor(wire, "load").write("a", b"new")


def test_a_slow_backup_outlasts_deletion_and_one_that_is_dropped_frees_its_files(start, tmp_path):
    broker = start(hot_size="32MiB")
    values = [os.urandom(900_000) for _ in range(24)]  # More than the sockets between can hold.
    with Connection(broker.address) as wire:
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
            restore_folder(slow, Layout(tmp_path / "copy/data"), of=url)
    eventually(lambda: not any((broker.data_dir / "backup").iterdir()))
    assert "Traceback" not in broker.log
    copy = start("copy")
    assert stored_values(copy, "t") == values
    with Connection(copy.address) as wire:
        assert produce(wire, "emptied", batch_of(b"c")).base_offset == 2


def test_a_backup_that_fails_leaves_the_last_one_as_it_was(start, tmp_path):
    broker = start()
    with Connection(broker.address) as wire:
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
