"""The hot tier's pool: its budget, the reuse of slabs, and what a lease can show."""

import asyncio
import errno
import mmap
import os
import random
from functools import partial
from types import SimpleNamespace
from uuid import UUID

import pytest

from headrace.mapping import map_file
from headrace.units import GIB, KIB, MIB
from headrace_broker.tiers.block import ChannelId, read_recovered_block, used_headers
from headrace_broker.tiers.memory import FolderMemory, is_dax, libpmem_flush, msync_flush
from headrace_broker.tiers.pool import Content, EvictionPolicy, Pool
from headrace_broker.tiers.slab import Slab
from headrace_broker.tiers.slab_supply import MAX_SLABS
from headrace_broker.tuning import DEFAULT_TUNING
from tests.support.storage import CHUNK, fill, new_channel, running_storage


def mapped(fd):
    try:
        return map_file(fd, os.fstat(fd).st_size, writable=False)
    finally:
        os.close(fd)


def lease(storage, channel, position):
    """Return a descriptor and where the position is in its file, or None."""
    block = channel.block_at(position)
    fd = storage.pool.lease(block.slab)
    return fd and (fd, block.data_start + position - block.position)


def stored_blocks(path):
    slab = mapped(os.open(path, os.O_RDONLY))
    return [read_recovered_block(slab, at) for at in used_headers(path, slab)]


async def test_the_hot_tier_never_exceeds_its_size(storage, hot_dir):
    channel = await fill(storage, 1, 7, 80)
    await storage.spill_all()
    assert sum(path.stat().st_size for path in hot_dir.iterdir()) <= 8 * MIB
    assert channel.path.read_bytes() == b"\7" * (80 * CHUNK)


async def test_no_mix_of_partitions_and_batch_sizes_makes_or_deletes_a_file(storage, hot_dir):
    files, rng, sizes = set(hot_dir.iterdir()), random.Random(0), {}
    for topic, (partitions, most_bytes) in enumerate([(1, MIB), (300, 20 * KIB), (4, 300 * KIB)]):
        channels = [new_channel(storage, topic, index) for index in range(partitions)]
        while sum(each.size_bytes for each in channels) < 12 * MIB:
            channel = rng.choice(channels)
            data = memoryview(bytes([channel.id.partition % 251]) * rng.randint(1, most_bytes))
            await storage.with_room(partial(channel.append, data, topic == 2))
            sizes[channel] = channel.size_bytes
    await storage.spill_all()
    assert set(hot_dir.iterdir()) == files
    for channel, size_bytes in sizes.items():
        assert channel.path.read_bytes() == bytes([channel.id.partition % 251]) * size_bytes


async def test_writers_of_every_size_all_get_their_turn(storage, fault_seed):
    rng, zeros = random.Random(fault_seed), memoryview(bytes(storage.pool.max_append_bytes))

    async def write(topic):
        channel = new_channel(storage, topic)
        sizes = rng.choices([10, 100_000, 1_000_000, 2_000_000, len(zeros)], k=15)
        for size in sizes:
            await storage.with_room(partial(channel.append, zeros[:size]))
        assert channel.size_bytes == sum(sizes)

    await asyncio.gather(*map(write, range(6)))


async def test_leases_leave_writers_half_of_the_pool(storage):
    channel = await fill(storage, 1, 1, 12, tables=True)
    leases = [lease(storage, channel, position) for position in range(0, 12 * CHUNK, 2 * CHUNK)]
    views = [(mapped(each[0]), each[1]) for each in leases if each]
    assert 0 < len(views) < len(leases)
    assert storage.pool.leased_bytes <= 4 * MIB
    await fill(storage, 2, 2, 60)
    assert all(view[start : start + CHUNK] == b"\1" * CHUNK for view, start in views)
    del views
    storage.pool.review()
    assert storage.pool.leased_bytes == 0


async def test_a_reader_never_sees_another_topic_in_a_file_that_it_was_given(storage):
    secret = int.from_bytes(b"\xaa" * 16)  # So the topic's id must not show either.
    await fill(storage, secret, 0xAA, 1500, 10_000)
    fd, _ = lease(storage, await fill(storage, 2, 0xBB, 3, 10_000, tables=True), 0)
    view = mapped(os.open(f"/dev/fd/{fd}", os.O_RDONLY))  # The same file, without the lock.
    os.close(fd)
    assert b"\xaa" * 16 not in bytes(view)
    await fill(storage, 3, 0xAA, 30)
    await fill(storage, 4, 0xAA, 30, tables=True)
    assert b"\xaa" * 16 not in bytes(view)


async def test_a_promoted_block_shows_no_earlier_topics_label(storage):
    channel = await fill(storage, 2, 0xBB, 1, 10_000)
    await fill(storage, int.from_bytes(b"\xaa" * 16), 0xAA, 60)
    assert channel.block_at(0) is None
    await storage.with_room(partial(channel.promote, 0, memoryview(b"\xbb" * 10_000)))
    fd, _ = lease(storage, channel, 0)
    assert b"\xaa" * 16 not in bytes(mapped(fd))


async def test_a_slab_that_topics_share_is_never_leased(storage):
    assert lease(storage, await fill(storage, 1, 1, 1, 100), 0) is None


async def test_a_table_after_plain_records_can_be_leased(storage):
    channel = await fill(storage, 1, 1, 1, 100)
    channel.append(memoryview(b"table"), True)
    fd, start = lease(storage, channel, 100)
    assert mapped(fd)[start : start + 5] == b"table"


async def test_many_topics_with_small_tables_do_not_displace_the_rest(tmp_path, hot_dir):
    async with running_storage(tmp_path, hot_dir, 32 * MIB) as storage:
        first = await fill(storage, 0, 1, 8)
        for topic in range(1, 200):
            await fill(storage, topic, 2, 1, 1000, tables=True)
        assert first.hot_bytes == first.size_bytes
        os.close(lease(storage, await fill(storage, 200, 3, 1, tables=True), 0)[0])


@pytest.mark.parametrize("is_dropped", [False, True])
async def test_a_pinned_slab_keeps_its_bytes_and_is_reused_afterwards(storage, is_dropped):
    channel = await fill(storage, 1, 1, 2)
    await storage.spill_all()
    block = channel.block_at(0)
    view = block.read(0, CHUNK)
    block.slab.pins += 1
    if is_dropped:
        channel.drop()
    await fill(storage, 2, 2, 40)
    assert view == b"\1" * CHUNK
    storage.pool.unpin(block.slab)
    await fill(storage, 3, 3, 40)
    assert view[-100:] == b"\3" * 100


async def test_old_data_that_has_been_read_is_evicted_before_older_data_that_has_not(storage):
    unread, read = await fill(storage, 1, 1, 2), await fill(storage, 2, 2, 2)
    for position in (0, CHUNK):
        storage.pool.mark_read(read.block_at(position))
    await fill(storage, 3, 3, 10)
    await storage.spill_all()
    await fill(storage, 4, 4, 2)
    assert (unread.hot_bytes, read.hot_bytes) == (2 * CHUNK, 0)


async def test_a_neighbour_who_takes_all_freed_memory_cannot_wear_the_pool_away(
    storage, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def write(topic, size_bytes, count):
        await fill(storage, topic, 0, count, size_bytes)
        await storage.spill_all()
        storage.pool.review()

    await write(0, CHUNK, 30)
    with monkeypatch.context() as patch:
        patch.setattr(FolderMemory, "create", refuse)
        for topic in range(1, 10):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(write(topic, 3 * MIB // 2, 1), 0.02)
            await write(topic + 10, 20_000, 20)
        assert storage.pool.supply.allocated_bytes > 4 * MIB
    await write(41, CHUNK, 30)
    await write(42, 2 * MIB, 3)
    assert storage.pool.supply.allocated_bytes > 6 * MIB


class SparseMemory(FolderMemory):
    """Real files and mappings, whose pages are allocated only when they are written."""

    def __init__(self, folder):
        super().__init__(folder, flush=None)
        self._flags = mmap.MAP_SHARED

    def _allocate(self, fd, size_bytes):
        os.ftruncate(fd, size_bytes)


def test_a_sparse_tier_of_1500_gigabytes_is_mapped_filled_and_recovered(hot_dir):
    size_bytes, topic_id = 1500 * 10**9, UUID(int=1)
    memory, never = SparseMemory(hot_dir), lambda: False
    pool = Pool(memory, size_bytes, DEFAULT_TUNING, on_need=never, is_spilling=never)
    while job := pool.supply.plan_allocation():
        pool.supply.allocated(job, job.run())
    assert pool.supply.allocated_bytes > size_bytes - GIB
    assert len(list(hot_dir.iterdir())) <= MAX_SLABS

    holder, slab_bytes = SimpleNamespace(spilled_bytes=0), pool.supply.standard_bytes
    place = {"topic_id": topic_id, "policy": EvictionPolicy.CACHE, "content": Content.RECORDS}
    take = partial(pool.take, holder, 0, slab_bytes // 2 - MIB, **place, outgrown_bytes=0)
    blocks = [take() for _ in range(2 * (pool.supply.allocated_bytes // slab_bytes))]
    assert len({block.slab for block in blocks}) > 16_000
    blocks[-1].label(ChannelId(topic_id, 0, 0))
    blocks[-1].append(memoryview(b"last"), 4)
    assert [block.data for block in stored_blocks(hot_dir / blocks[-1].slab.name)] == [b"last"]


def test_shared_memory_is_not_taken_for_dax(hot_dir):
    assert not is_dax(hot_dir)


@pytest.mark.parametrize("make_flush", [libpmem_flush, msync_flush])
def test_both_flushes_run_on_a_real_mapping(tmp_path, make_flush):
    if (flush := make_flush()) is None:
        pytest.skip("libpmem is not installed")
    slab = Slab(FolderMemory(tmp_path, flush=flush).create("0.slab", 32_768))
    channel = ChannelId(UUID(int=9), 2, 30)
    for position in (5000, 77):
        block = slab.carve(None, position, 7, 7)
        block.label(channel)
        assert block.append(memoryview(b"flushed"), 7)
    found = stored_blocks(tmp_path / "0.slab")
    assert found == [(channel, 5000, b"flushed"), (channel, 77, b"flushed")]
