"""Several trainers on one host, and one copy of their data."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace
from headrace_bench.share.memory import data_memory_bytes
from tests.support.slow_disk import slow_disk
from tests.support.tables import numbered, publish, read_table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def partition(broker, topic):
    return headrace.Admin(broker.address).describe_topic(topic).partitions[0]


@pytest.mark.parametrize("restarted", [False, True])
def test_four_trainers_take_little_more_memory_than_one(start, restarted):
    broker = start(hot_size="400MiB")
    publish(broker, "t", numbered(8_000_000))
    if restarted:
        broker.stop()
        broker = start(hot_size="400MiB")
    one, four = (data_memory_bytes(broker, "t", trainers) for trainers in (1, 4))
    assert one > 128e6
    assert four < 1.25 * one


@pytest.mark.parametrize("block_size", ["20KiB", "900KiB"])
def test_the_disk_is_read_once_for_all_trainers(start, tmp_path, block_size):
    broker = start(hot_size="128MiB")
    publish(broker, "t", numbered(1_000_000), block_size=block_size)
    broker.stop()
    with slow_disk(tmp_path, 0.005) as bytes_read:
        broker = start(hot_size="128MiB")
    before, stored = bytes_read(), partition(broker, "t")
    assert stored.hot_bytes == 0

    def train(seed):
        table = read_table(broker, "t", transport="local", shuffle=seed % 2, seed=seed)
        return np.array_equal(np.sort(table["id"]), np.arange(1_000_000))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(train, range(4)))
    assert stored.size_bytes <= bytes_read() - before < 1.1 * stored.size_bytes
    assert partition(broker, "t").hot_bytes > 0.9 * stored.size_bytes


def test_promoted_blocks_give_way_to_writers_and_are_nothing_to_recovery(start):
    broker = start()
    publish(broker, "t", numbered(1_000_000), block_size="100KiB")
    for turn in range(1, 4):
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(publish, broker, "t", numbered(1_000_000, turn * 1_000_000))
            ids = read_table(broker, "t", transport="local")["id"]
            writing.result()
        assert np.array_equal(ids, np.arange(len(ids)))
        read_table(broker, "t", transport="local", shuffle=True)
        assert "Traceback" not in broker.log
        broker.kill()
        broker = start()
    assert np.array_equal(read_table(broker, "t")["id"], np.arange(4_000_000))
