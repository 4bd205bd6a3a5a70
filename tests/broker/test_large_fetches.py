"""Fetches of more than a few batches: across hot blocks, from disk, and sent from threads."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from headrace.units import KIB, MIB
from headrace_bench.harness.wire import FETCH, WireConnection, encode_request
from headrace_broker.errors import Code
from headrace_broker.tiers.device import Region
from headrace_broker.tiers.slab import Slab
from tests.support.commands import eventually
from tests.support.records import batch_of, fetch, fetch_fields, produce, values_in
from tests.support.slow_disk import slow_disk


def write(wire, topic, count, size_bytes=50 * KIB):
    values = [random.Random(f"{topic}{n}").randbytes(size_bytes) for n in range(count)]
    wire.create_topic(topic, 1)
    for value in values:
        produce(wire, topic, batch_of(value))
    return values


def read_all(wire, topic, count, limit=MIB):
    values = []
    while len(values) < count:
        answer = fetch(wire, topic, len(values), limit=limit)
        assert answer.error_code == Code.NONE
        values += values_in(answer.records)
    return values


@pytest.mark.parametrize(("limit", "count"), [(10, 1), (MIB, 20), (3 * MIB, 61), (7 * MIB, 80)])
def test_a_response_is_filled_from_as_many_hot_blocks_as_it_takes(wire, topic, limit, count):
    values = write(wire, topic, 80)
    assert values_in(fetch(wire, topic, 0, limit=limit).records) == values[:count]


def test_a_response_stops_before_damage_in_a_later_block(start, hot_dir):
    with WireConnection(start().address) as wire:
        values = write(wire, "t", 10)
        [slab] = [path for path in hot_dir.glob("*/*.slab") if values[7] in path.read_bytes()]
        with slab.open("r+b") as file:
            file.seek(slab.read_bytes().index(values[7]))
            file.write(b"damage")
        for _ in range(2):  # The second reader relies on the first one's checks.
            assert values_in(fetch(wire, "t", 0).records) == values[:7]
            assert fetch(wire, "t", 7).error_code == Code.CORRUPT_MESSAGE


def test_a_check_serves_other_readers_for_five_seconds_from_its_start():
    block = Slab(Region("", memoryview(bytearray(MIB)), None)).carve(None, 0, 1, 1)
    block.note_checked(0, 100, now=10)
    assert block.checked_range(10) == (0, 0)
    block.note_checked(100, 100_000, now=10)
    block.note_checked(100_000, 200_000, now=14)
    assert block.checked_range(15) == (100, 200_000)
    assert block.checked_range(15.1) == (0, 0)
    block.note_checked(0, 100_000, now=20)
    block.note_checked(200_000, 300_000, now=20)
    assert block.checked_range(20) == (200_000, 300_000)


def test_the_next_response_is_read_from_disk_ahead_once_and_is_checked(start, tmp_path):
    with WireConnection((broker := start()).address) as wire:
        values = write(wire, "t", 100)
    broker.stop()
    [log] = (path for path in broker.data_dir.rglob("*.log") if values[0] in path.read_bytes())
    with log.open("r+b") as file:
        file.seek(log.read_bytes().index(values[85]))
        file.write(b"damage")
    with slow_disk(tmp_path, 0) as read_bytes, WireConnection(start().address) as wire:
        assert values_in(fetch(wire, "t", 0).records) == values[:20]
        eventually(lambda: read_bytes() > 2 * MIB)
        assert read_all(wire, "t", 85) == values[:85]
        assert fetch(wire, "t", 85).error_code == Code.CORRUPT_MESSAGE
        assert read_bytes() < 8 * MIB


def test_responses_that_threads_send_are_intact_while_the_pool_turns_over(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from headrace import cgroups\ncgroups.usable_cores = lambda: 16\n"
        "import os, time\nos.writev = lambda *a, write=os.writev: time.sleep(0.02) or write(*a)"
    )
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        broker = start()

    def write_and_read(topic):
        with WireConnection(broker.address) as wire, WireConnection(broker.address) as quitter:
            values = write(wire, topic, 10, 300 * KIB)
            request = encode_request(FETCH, 12, **fetch_fields(topic, {0: 0}, limit=4 * MIB))
            quitter.socket.sendall(request)
            assert read_all(wire, topic, 10, 4 * MIB) == values
            wire.delete_topic(topic)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_and_read, [f"t{number}" for number in range(15)]))
    assert broker.stop() == 0
    assert "Traceback" not in broker.log
