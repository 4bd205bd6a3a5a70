"""The real process, killed while a real client writes as fast as it can."""

import shutil
import threading

import confluent_kafka
import pytest

import headrace
from headrace_bench.harness.process import free_ports
from headrace_bench.harness.wire import WireConnection
from tests.support.commands import eventually
from tests.support.records import batch_of, list_offset, produce, stored_values

PARTITIONS = 3


class Load(threading.Thread):
    """Numbered records from an idempotent producer, which retries through every restart."""

    def __init__(self, address):
        super().__init__(daemon=True)
        config = {"enable.idempotence": True, "reconnect.backoff.max.ms": 100, "log_level": 0}
        config |= {"bootstrap.servers": address, "queue.buffering.max.messages": 5000}
        self.producer = confluent_kafka.Producer(config)
        self.acknowledged = [{} for _ in range(PARTITIONS)]
        self.sent = 0
        self.stopping = threading.Event()

    def count(self):
        return sum(map(len, self.acknowledged))

    def run(self):
        while not self.stopping.is_set():
            try:
                value = str(self.sent).encode().ljust(500)
                partition = self.sent % PARTITIONS
                self.producer.produce("load", value, partition=partition, on_delivery=self._done)
                self.sent += 1
                self.producer.poll(0)
            except BufferError:
                self.producer.poll(0.01)

    def _done(self, error, message):
        if error is None:
            self.acknowledged[message.partition()][message.offset()] = int(message.value())

    def write_more(self, count):
        target = self.count() + count
        eventually(lambda: self.count() >= target)

    def finish(self):
        self.stopping.set()
        self.join()


def numbers(broker, partition):
    return list(map(int, stored_values(broker, "load", partition)))


@pytest.mark.parametrize(("durability", "wipe"), [("hot", False), ("disk", False), ("disk", True)])
def test_kill_9_loses_and_duplicates_nothing(start, hot_dir, durability, wipe):
    settings = {"port": free_ports(1)[0], "durability": durability, "segment_size": "3MiB"}
    broker = start(**settings, num_partitions=PARTITIONS)
    load = Load(broker.address)
    load.start()
    try:
        for _ in range(3):
            load.write_more(20_000)
            broker.kill()
            if wipe:
                shutil.rmtree(hot_dir)
            broker = start(**settings)
            assert "may have been lost" not in broker.log
    finally:
        load.finish()
    assert load.producer.flush(60) == 0
    assert load.count() == load.sent
    for partition in range(PARTITIONS):
        stored = numbers(broker, partition)
        assert stored == list(range(partition, load.sent, PARTITIONS))
        assert all(stored[offset] == n for offset, n in load.acknowledged[partition].items())


def test_hot_mode_without_its_hot_tier_keeps_what_was_spilled_and_says_so(start, hot_dir):
    broker = start(num_partitions=PARTITIONS)
    load = Load(broker.address)
    load.start()
    try:
        load.write_more(40_000)
        spilled = headrace.Admin(broker.address).describe_topic("load").partitions
        broker.kill()
    finally:
        load.finish()
    load.producer.purge()
    shutil.rmtree(hot_dir)

    broker = start()
    assert "the tail of each partition may have been lost" in broker.log
    kept = headrace.Admin(broker.address).describe_topic("load").partitions
    for before, after in zip(spilled, kept, strict=True):
        assert after.size_bytes >= before.disk_bytes > 0
        stored = numbers(broker, after.index)
        assert stored == list(range(after.index, PARTITIONS * len(stored), PARTITIONS))
    with WireConnection(broker.address) as wire:
        assert list_offset(wire, "load", -1).leader_epoch > 0

    broker.stop()
    assert "may have been lost" not in start().log


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_retry_after_a_restart_gets_its_first_offset(start, end):
    batches = [
        batch_of(b"a", b"b", producer_id=5, producer_epoch=0, base_sequence=n) for n in (0, 2)
    ]
    broker = start()
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        assert [produce(wire, "t", batch).base_offset for batch in batches] == [0, 2]
    getattr(broker, end)()
    broker = start()
    with WireConnection(broker.address) as wire:
        assert [produce(wire, "t", batch).base_offset for batch in batches] == [0, 2]
    assert len(stored_values(broker, "t")) == 4
