"""Records are decoded once, in child processes, and kept within a bound."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

import headrace
from headrace_broker.feed.decode_cache import DecodeCache
from tests.support.commands import eventually
from tests.support.events import metric, produce_json
from tests.support.tables import read_table

ROWS = [{"id": number, "text": "x" * 100} for number in range(40_000)]


def test_ranks_epochs_and_other_trainers_share_one_decoding_that_they_map(start, hot_dir):
    broker = start()
    produce_json(broker, "t", ROWS)
    options = {"decode": "json", "snapshot": "s", "world_size": 4, "shuffle": True}
    with ThreadPoolExecutor() as pool:
        shares = list(
            pool.map(lambda rank: read_table(broker, "t", rank=rank, **options), range(4))
        )
    assert sorted(id for share in shares for id in share["id"].to_pylist()) == [*range(len(ROWS))]
    [once], [stored] = metric(broker, "decoded_bytes_total"), metric(broker, "produced_bytes_total")
    assert once < 2 * stored  # A batch that lies across two blocks counts for both.
    others = {"columns": ["id"], "filters": [("id", "<", 5)], "transport": "network"}
    assert len(read_table(broker, "t", decode="json", metadata=["key"], **others)) == 5
    with headrace.Stream(broker.address, "t", batch_size=10, decode="json") as stream:
        address = next(iter(stream))["id"].ctypes.data
        for line in Path("/proc/self/maps").read_text().splitlines():
            if address in range(*(int(each, 16) for each in line.split()[0].split("-"))):
                assert str(hot_dir) in line
    assert metric(broker, "decoded_bytes_total") == [once]


@pytest.mark.parametrize("size", [0, 10 << 20])
def test_a_dataset_larger_than_the_cache_is_read_whole_within_its_bound(start, hot_dir, size):
    broker = start(decode_cache=size)
    produce_json(broker, "t", ROWS * 3)
    assert read_table(broker, "t", decode="json")["id"].to_pylist() == [*range(len(ROWS))] * 3
    eventually(lambda: sum(p.stat().st_size for p in hot_dir.glob("*/decoded/*")) <= size)


def test_a_topic_made_again_does_not_get_the_old_ones_rows(broker, topic):
    for number in (1, 2):
        produce_json(broker, topic, [{"n": number}])
        assert read_table(broker, topic, decode="json")["n"].to_pylist() == [number]
        headrace.Admin(broker.address).delete_topic(topic)


async def test_a_cycle_over_twice_the_cache_still_hits_and_an_evicted_block_stays_readable(
    tmp_path,
):
    async def inline(work):  # A pool's thread keeps its last result, and so a file, for a moment.
        return work()

    cache, blocks = DecodeCache(tmp_path / "cache", 16 << 16, inline), {}
    for key in range(32):
        blocks |= await cache.put(uuid4(), bytes([key]) * 100, {key: (1, 2)})
    assert [key for key in range(32) if cache.get(key)] == [*range(14), 30, 31]
    assert blocks[20].reader()() == bytes([20, 20])
    blocks.clear()
    assert len(list((tmp_path / "cache").iterdir())) == 16
