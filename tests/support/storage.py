"""The storage tiers on real devices, with no broker around them."""

import asyncio
import errno
import os
from contextlib import asynccontextmanager
from functools import partial
from uuid import UUID

from headrace_broker.log.recovery import recover
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.memory import FolderMemory
from headrace_broker.tiers.storage import Storage
from headrace_broker.tiers.threads import start_threads

CHUNK = 500_000


class FullableDisk(LocalDisk):
    full = False

    def write_each(self, writes):
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().write_each(writes)


@asynccontextmanager
async def running_storage(data_dir, hot_dir, pool_bytes):
    disk, layout = FullableDisk(), FolderLayout(data_dir)
    spill = recover(disk, layout, [], {}).spill
    memory = FolderMemory(hot_dir, flush=None)
    with start_threads() as threads:
        storage = Storage(
            disk, memory, layout, spill, threads, pool_bytes=pool_bytes, max_unsynced_s=1
        )
        while await storage.allocate():
            pass
        running = asyncio.create_task(storage.run())
        try:
            yield storage
        finally:
            running.cancel()


def new_channel(storage, topic, partition=0):
    return storage.channel(ChannelId(UUID(int=topic), partition, 0), 0)


async def fill(storage, topic, byte, chunks, size_bytes=CHUNK, *, tables=False):
    channel, data = new_channel(storage, topic), memoryview(bytes([byte]) * size_bytes)
    for _ in range(chunks):
        await storage.with_room(partial(channel.append, data, tables))
    return channel
