"""Real filesystems that are really full: small ones, in a mount namespace of the test's own."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import headrace
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import commit, committed, create_topic, delete_records
from tests.support.clusters import create_on
from tests.support.commands import eventually
from tests.support.records import batch_of, produce, stored_values
from tests.support.tables import numbered, publish, read_table

STORAGE_ERROR = 56


class Small:
    """A filesystem that only the brokers which it starts can see at `path`."""

    def __init__(self, stack, folder, size):
        self._stack, self._folder, self.path = stack, folder, folder / "small"
        self.path.mkdir()
        script = 'mount -t tmpfs -o size="$1" tmpfs "$2" && echo && read _'
        command = ["unshare", "-Urm", "sh", "-c", script, "sh", size, self.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(command, **pipes))
        if not holder.stdout.readline():
            pytest.skip("this system allows no mount namespace")
        self._launcher = ["nsenter", "-U", "-m", "--preserve-credentials", f"--target={holder.pid}"]
        self.filler = Path(f"/proc/{holder.pid}/root{self.path}/filler")

    def start(self, **settings):
        broker = Headrace(self._folder / "broker", self._launcher, **settings)
        self._stack.callback(broker.kill)
        return broker

    def fill(self):
        with self.filler.open("ab", buffering=0) as file, suppress(OSError):
            while file.write(bytes(4096)):
                pass


@pytest.fixture
def small(tmp_path, hot_dir):  # Its brokers must end before their hot folder is removed.
    with ExitStack() as stack:
        yield lambda size: Small(stack, tmp_path, size)


def value(number):
    return str(number).encode().ljust(100_000)


def write_until_refused(broker, topic):
    """Return how many were acknowledged. One more may be stored, if its answer was cut off."""
    number = 0
    with WireConnection(broker.address) as wire, suppress(ConnectionError):
        while not (code := produce(wire, topic, batch_of(value(number))).error_code):
            number += 1
        assert code == STORAGE_ERROR
    return number


@pytest.mark.parametrize("durability", ["hot", "disk"])
@pytest.mark.parametrize("freed_by", ["deleting a topic", "deleting records", "someone else"])
def test_a_full_disk_refuses_writes_serves_the_rest_and_recovers(
    small, hot_dir, durability, freed_by
):
    disk = small("48M")
    settings = {"data_dir": disk.path, "hot_dir": hot_dir, "hot_size": "8MiB"}
    settings |= {
        "durability": durability,
        "segment_size": "4MiB",
        "retention_check_interval": "50ms",
    }
    broker = disk.start(**settings)
    with WireConnection(broker.address) as wire:
        for topic in ("old", "t"):
            create_topic(wire, topic)
        for number in range(200):
            assert produce(wire, "old", batch_of(value(number))).error_code == 0
        assert commit(wire, "g", "old", 1) == 0
    if freed_by == "someone else":  # Who takes the last byte, and gives no warning.
        broker.wait_until_spilled()
        disk.fill()
    acknowledged = write_until_refused(broker, "t")
    with WireConnection(broker.address) as wire:
        assert produce(wire, "t", batch_of(b"refused")).error_code == STORAGE_ERROR
        assert len(stored_values(broker, "old")) == 200
        assert committed(wire, "g", "old").committed_offset == 1
        if freed_by == "deleting a topic":
            assert commit(wire, "g", "t", 1) == 0
            assert broker.stop() == 0
            broker = disk.start(**settings)
            headrace.Admin(broker.address).delete_topic("old")
        elif freed_by == "deleting records":
            assert delete_records(wire, "old", 200).error_code == 0
        else:
            disk.filler.unlink()
    with WireConnection(broker.address) as wire:
        eventually(lambda: produce(wire, "t", batch_of(b"again")).error_code == 0)
    assert broker.stop() == 0
    *stored, last = stored_values(disk.start(**settings), "t")
    assert (stored, last) == (list(map(value, range(len(stored)))), b"again")
    assert acknowledged <= len(stored) <= acknowledged + 1


def test_a_topic_can_be_deleted_from_a_disk_with_no_byte_free(small, hot_dir):
    disk = small("48M")
    broker = disk.start(data_dir=disk.path, hot_dir=hot_dir, hot_size="8MiB")
    publish(broker, "old", numbered(1_500_000))
    headrace.Admin(broker.address).create_topic("t")
    broker.wait_until_spilled()
    disk.fill()
    write_until_refused(broker, "t")
    headrace.Admin(broker.address).delete_topic("old")
    with WireConnection(broker.address) as wire:
        eventually(lambda: produce(wire, "t", batch_of(b"again")).error_code == 0)
    assert broker.stop() == 0


def test_full_shared_memory_never_gives_sigbus(small):
    memory = small("24M")
    broker = memory.start(hot_dir=memory.path, hot_size="16MiB", retention_check_interval="20ms")
    eventually(lambda: broker.report()["hot_tier"]["allocated_bytes"] > 8 << 20)
    table = numbered(1_000_000)
    # Each size of block is made from the room that another gives up, if nobody takes it first.
    for block_size in ("4KiB", "900KiB", "100KiB"):
        stop = threading.Event()

        def take_all(stop=stop):
            while not stop.wait(0.001):
                memory.fill()

        with ThreadPoolExecutor() as pool:
            pool.submit(take_all)
            try:
                publish(broker, block_size, table, block_size=block_size)
                assert read_table(broker, block_size).equals(table)
            finally:
                stop.set()
    assert broker.stop() == 0
    memory.fill()
    with pytest.raises(headrace.Error, match=r"hot.size"):
        memory.start(hot_dir=memory.path, hot_size="16MiB")


def write_all(broker, topic, count):
    with WireConnection(broker.address) as wire:
        for number in range(count):
            assert produce(wire, topic, batch_of(value(number))).error_code == 0, number


def hold_expired_data(admin, broker, topic, rows):
    """Return a stream that holds a topic's rows, under a name, after retention has passed them."""
    publish(broker, topic, numbered(rows))
    stream = headrace.Stream(broker.address, topic, batch_size=1000, snapshot="s")
    admin.alter_topic(topic, config={"retention.ms": 1})
    return stream


@pytest.mark.parametrize("shards", [1, 2])
def test_holds_on_expired_data_give_way_before_producers_are_refused(small, hot_dir, shards):
    settings = {"hot_dir": hot_dir, "hot_size": "16MiB", "segment_size": "1MiB", "shards": shards}
    disk = small("64M")
    broker = disk.start(data_dir=disk.path, retention_check_interval="200ms", **settings)
    admin = headrace.Admin(broker.address)
    # With shards, the expired data is not on the shard that the producer writes to.
    for topic, shard in {"large": shards - 1, "little": 0, "pinned": 0, "t": 0}.items():
        create_on(broker, topic, (shard,))
    large = hold_expired_data(admin, broker, "large", 1_500_000)
    little = hold_expired_data(admin, broker, "little", 100_000)
    hold_expired_data(admin, broker, "pinned", 100_000).close()
    admin.pin_snapshot("pinned", "s")

    write_all(broker, "t", 330)
    for attempt in (lambda: list(large), lambda: read_table(broker, "large", snapshot="s")):
        with pytest.raises(headrace.SnapshotUnavailable, match="disk was full"):
            attempt()
    assert len(list(little)) == 100
    assert "refusing producers" not in broker.log

    write_until_refused(broker, "t")
    assert admin.list_snapshots("little")[0].expired
    assert read_table(broker, "pinned", snapshot="s") == numbered(100_000)
    assert broker.stop() == 0
    assert "Traceback" not in broker.log


def test_a_replica_with_a_full_disk_makes_holds_give_way(small, tmp_path, hot_dir):
    disk = small("48M")
    settings = {"hot_dir": hot_dir, "hot_size": "16MiB", "segment_size": "1MiB"}
    settings |= {"retention_check_interval": "200ms"}
    with HeadraceCluster(tmp_path / "cluster", 1, **settings) as cluster:
        leader, admin = cluster.brokers[0], headrace.Admin(cluster.address)
        replica = disk.start(data_dir=disk.path, etcd=cluster.etcd.url, node_id=1, **settings)
        for topic in ("large", "t"):
            create_on(leader, topic, (0, 1), min_insync_replicas=2)
        with hold_expired_data(admin, leader, "large", 1_500_000) as stream:
            write_all(leader, "t", 250)
            with pytest.raises(headrace.SnapshotUnavailable, match="disk was full"):
                list(stream)
        assert replica.stop() == 0
