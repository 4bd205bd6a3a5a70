import asyncio
import errno
import os
import random
from functools import partial
from uuid import UUID

import pytest

from headrace.mapping import map_file
from headrace.units import MIB
from headrace_broker.log.recovery import recover
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.block import ChannelId, HotBlock, read_recovered_block
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.memory import FolderMemory, is_dax, libpmem_flush, msync_flush
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.storage import Storage, StorageStalled
from headrace_broker.tiers.threads import start_threads

CHUNK = 500_000


class FullableDisk(LocalDisk):
    full = False

    def write_bulk(self, path, position, parts):
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().write_bulk(path, position, parts)


@pytest.fixture
async def storage(tmp_path, hot_dir):
    disk, layout = FullableDisk(), FolderLayout(tmp_path)
    spill = recover(disk, layout, [], []).spill
    memory = FolderMemory(hot_dir, flush=None)
    with start_threads() as threads:
        storage = Storage(
            disk, memory, layout, spill, threads, pool_bytes=8 * MIB, max_unsynced_s=1
        )
        running = asyncio.create_task(storage.run())
        yield storage
        running.cancel()


async def fill(storage, topic, byte, chunks, size_bytes=CHUNK):
    channel = storage.channel(ChannelId(UUID(int=topic), 0, 0), 0)
    for _ in range(chunks):
        await storage.with_room(lambda: channel.append(memoryview(bytes([byte]) * size_bytes)))
    return channel


def mapped(fd):
    try:
        return map_file(fd, os.fstat(fd).st_size, writable=False)
    finally:
        os.close(fd)


async def test_the_hot_tier_never_exceeds_its_size(storage, hot_dir):
    channel = await fill(storage, 1, 7, 80)
    await storage.flush()
    assert sum(path.stat().st_size for path in hot_dir.iterdir()) <= 8 * MIB
    assert channel.path.read_bytes() == b"\7" * (80 * CHUNK)


async def test_writers_of_every_size_all_get_their_turn(storage, fault_seed):
    rng, zeros = random.Random(fault_seed), memoryview(bytes(storage.pool.max_append_bytes))

    async def write(topic):
        channel = storage.channel(ChannelId(UUID(int=topic), 0, 0), 0)
        sizes = rng.choices([10, 100_000, 1_000_000, 2_000_000, len(zeros)], k=15)
        for size in sizes:
            await storage.with_room(partial(channel.append, zeros[:size]))
        assert channel.size_bytes == sum(sizes)

    await asyncio.gather(*map(write, range(6)))


async def test_leases_leave_writers_half_of_the_pool(storage):
    channel = await fill(storage, 1, 1, 12)
    leases = [channel.lease(position) for position in range(0, 12 * CHUNK, 2 * CHUNK)]
    views = [(mapped(lease[0]), lease[1]) for lease in leases if lease]
    assert 0 < len(views) < len(leases)
    assert storage.pool.leased_bytes <= 4 * MIB
    await fill(storage, 2, 2, 60)
    assert all(view[start : start + CHUNK] == b"\1" * CHUNK for view, start in views)
    del views
    storage.pool.review()
    assert storage.pool.leased_bytes == 0


async def test_a_reader_never_sees_another_topic_in_a_file_that_it_was_given(storage):
    await fill(storage, 1, 0xAA, 30)
    fd, _ = (await fill(storage, 2, 0xBB, 1)).lease(0)
    peephole = os.open(f"/dev/fd/{fd}", os.O_RDONLY)  # The same file, without the lock.
    os.close(fd)
    view = mapped(peephole)
    await fill(storage, 3, 0xAA, 60)
    assert b"\xaa" * 16 not in bytes(view)


async def test_a_neighbour_who_takes_all_freed_memory_cannot_wear_the_pool_away(
    storage, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def write(topic, size_bytes, count):
        await fill(storage, topic, 0, count, size_bytes)
        await storage.flush()
        storage.pool.review()

    await write(0, CHUNK, 30)
    with monkeypatch.context() as patch:
        patch.setattr(FolderMemory, "create", refuse)
        for topic in range(1, 40):
            await write(topic, 20_000, 20)
        await write(40, CHUNK, 30)
        assert storage.pool.allocated_bytes > 4 * MIB
    await write(41, CHUNK, 30)
    await write(42, 2 * MIB, 3)
    assert storage.pool.allocated_bytes > 6 * MIB


async def test_a_full_disk_refuses_writes_and_loses_none(storage):
    storage.disk.full = True
    channel = await fill(storage, 1, 5, 2)
    with pytest.raises(StorageStalled, match="No space left"):
        await storage.flush()
    with pytest.raises(Backpressure):
        channel.append(memoryview(b"more"))
    storage.disk.full = False
    recovered = asyncio.Event()
    storage.migrator.when_durable(recovered.set)
    await recovered.wait()
    assert channel.path.read_bytes() == b"\5" * (2 * CHUNK)
    channel.append(memoryview(b"more"))


def test_no_write_is_admitted_while_an_older_one_is_overdue():
    backlog = Backlog(1.0)
    backlog.begin_waiting(now=100.0)
    backlog.begin_spill()
    backlog.begin_waiting(now=100.6)
    assert backlog.admits(100.9)
    assert not backlog.admits(101.0)
    backlog.end_spill(dropped_bytes=0)
    assert backlog.admits(101.5)
    assert not backlog.admits(101.6)


def test_the_backlog_is_held_to_what_the_disk_can_sync_in_time():
    backlog = Backlog(1.0)
    for _ in range(50):
        backlog.size_bytes += 10 * MIB
        backlog.synced(10 * MIB, elapsed_s=1.0)
    backlog.size_bytes += 5 * MIB
    assert backlog.admits(0)
    backlog.size_bytes += 5 * MIB
    assert not backlog.admits(0)


def test_shared_memory_is_not_taken_for_dax(hot_dir):
    assert not is_dax(hot_dir)


@pytest.mark.parametrize("make_flush", [libpmem_flush, msync_flush])
def test_both_flushes_run_on_a_real_mapping(tmp_path, make_flush):
    if (flush := make_flush()) is None:
        pytest.skip("libpmem is not installed")
    block = HotBlock(FolderMemory(tmp_path, flush=flush).create("0.block", 32_768))
    channel = ChannelId(UUID(int=9), 2, 30)
    block.assign(channel, 5000)
    assert block.append(memoryview(b"flushed"))
    assert read_recovered_block(memoryview((tmp_path / "0.block").read_bytes())) == (
        channel,
        5000,
        b"flushed",
    )
