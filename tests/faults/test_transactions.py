"""A crash at each step of a transaction, with the hot tier kept or lost."""

import os
import shutil
from functools import partial
from unittest import mock

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import Api, Transactor, commit, committed, create_topic, delete_records
from tests.support.commands import eventually
from tests.support.records import batch_of, list_offset, produce

# Once a file gives a number, this ends the broker after so many more appends.
_SITE = """
import os, pathlib
from headrace_broker.log.partition import Partition
write, left = Partition._write, []
def _write(self, *arguments):
    steps = pathlib.Path({steps!r})
    if steps.exists():
        left.append(0)
        if len(left) > int(steps.read_text()):
            self._storage.backlog.when_durable(lambda: os._exit(9)) if {spill} else os._exit(9)
            raise Backpressure
    return write(self, *arguments)
from headrace_broker.tiers.pool import Backpressure
Partition._write = _write
"""
_APPENDS_TO_END = 4
"""The decision, and markers in two partitions and in the offsets topic."""


def start_mortal(start, tmp_path, *, spill=False, **settings):
    site = _SITE.format(steps=str(tmp_path / "steps"), spill=spill)
    (tmp_path / "sitecustomize.py").write_text(site)
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        return start(**settings)


def visible(broker):
    with headrace.Consumer(broker.address, "t", follow=False) as consumer:
        values = sorted(record.value for record in consumer)
    with WireConnection(broker.address) as wire:
        offset = committed(wire, "g", "t", require_stable=True)
    return values, (offset.error_code, offset.committed_offset)


def begin(wire, value, offset):
    producer = Transactor(wire, "x")
    for partition in (0, 1):
        producer.write("t", value, partition=partition, commit=None)
    assert (producer.add_offsets("g"), producer.send_offset("g", "t", offset)) == (0, 0)
    return producer


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("fate", ["kept", "lost", "spilled and lost"])
@pytest.mark.parametrize("step", range(_APPENDS_TO_END))
def test_a_transaction_is_whole_or_absent_wherever_it_is_cut(
    start, tmp_path, hot_dir, step, fate, commits
):
    broker = start_mortal(start, tmp_path, spill="spilled" in fate)
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", 2)
        assert begin(wire, b"first", 1).end(True) == 0
        producer = begin(wire, b"second", 2)
        (tmp_path / "steps").write_text(str(step))
        with pytest.raises(ConnectionError):
            producer.end(commits)
    assert broker.process.wait(30) == 9
    if "lost" in fate:
        shutil.rmtree(hot_dir)
    broker = start()
    with WireConnection(broker.address) as producer.wire:
        retried = producer.end(commits)
    assert retried == (0 if fate == "kept" else 90)
    whole = commits and (step > 0 or fate == "kept")
    expected = [b"first"] * 2 + [b"second"] * 2 * whole
    assert visible(broker) == (expected, (0, 1 + whole))


def test_a_commit_whose_first_records_were_deleted_outlives_its_markers(start, tmp_path):
    broker = start_mortal(start, tmp_path, retention_check_interval="50ms")
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.bytes": 1024})
        producer = Transactor(wire, "x")
        producer.write("t", b"deleted" * 200, commit=None)
        assert producer.send("t", b"kept") == 0
        assert delete_records(wire, "t", 1).error_code == 0
        files = partial(broker.data_dir.glob, "partitions/*/*1.log")
        eventually(lambda: [len(list(log.parent.glob("*.log"))) for log in files()] == [1])
        (tmp_path / "steps").write_text("1")
        with pytest.raises(ConnectionError):
            producer.end(True)
    assert broker.process.wait(30) == 9
    assert visible(start())[0] == [b"kept"]


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_an_open_transaction_goes_on_after_a_restart_and_hides_what_follows_it(start, end):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", 2)
        producer = begin(wire, b"open", 1)
        produce(wire, "t", batch_of(b"plain"))
    getattr(broker, end)()
    broker = start()
    assert visible(broker) == ([], (88, -1))
    with WireConnection(broker.address) as producer.wire:
        assert (producer.send("t", b"more"), producer.end(True)) == (0, 0)
    assert visible(broker) == ([b"more", b"open", b"open", b"plain"], (0, 1))


def test_a_compacted_commit_is_not_taken_for_the_open_transaction_after_it(start):
    broker = start(retention_check_interval="50ms")
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.bytes": 1024, "min.cleanable.dirty.ratio": 0})
        producer = Transactor(wire, "x")
        producer.write("t", b"a" * 2000, keys=[b"a"])
        producer.write("t", b"b" * 2000, keys=[b"b"], commit=None)
        headrace.Admin(broker.address).alter_topic("t", config={"cleanup.policy": "compact"})
        eventually(lambda: [p.stat().st_size for p in broker.data_dir.glob("*/*/*1.log")] == [61])
    broker.kill()
    for sidecar in broker.data_dir.glob("partitions/*/*1.index"):
        sidecar.unlink()
    with WireConnection(start().address) as wire:
        assert list_offset(wire, "t", -1, isolation_level=1).offset == 2


def test_after_a_lost_hot_tier_no_group_skips_new_records_and_consumers_can_tell(start, hot_dir):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t")
        produce(wire, "t", batch_of(b"a", b"b"))
        commit(wire, "g", "t", 5)  # As if it had read three more, which are about to be lost.
        broker.wait_until_spilled()
    broker.kill()
    shutil.rmtree(hot_dir)
    for _ in range(2):
        broker = start()
        with WireConnection(broker.address) as wire:
            produce(wire, "t", batch_of(*[b"new"] * 5))
            assert committed(wire, "g", "t").committed_offset == 2
            asked = [{"topic": "t", "partitions": [{"partition": 0, "leader_epoch": 0}]}]
            assert (
                wire.call(Api.OffsetForLeaderEpoch, 4, topics=asked)
                .topics[0]
                .partitions[0]
                .end_offset
                == 2
            )
        broker.stop()


def test_a_second_lost_hot_tier_does_not_undo_the_first_rewind_of_a_group(start, hot_dir):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t")
        produce(wire, "t", batch_of(b"a", b"b"))
        commit(wire, "g", "t", 5)
    for _ in range(2):
        broker.wait_until_spilled()
        broker.kill()
        shutil.rmtree(hot_dir)
        broker = start()
        with WireConnection(broker.address) as wire:
            produce(wire, "t", batch_of(*[b"new"] * 5))
            assert committed(wire, "g", "t").committed_offset == 2


def test_no_transaction_can_write_to_the_coordinators_own_log(wire, topic):
    (producer := Transactor(wire, topic)).init()
    assert producer.add("__transaction_state") == 17
