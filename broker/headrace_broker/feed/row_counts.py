"""Counts the rows of each block that pass a query's filters.

Blocks never change, so each count is cached, and serves every rank and every snapshot that has the
block. The counting runs in the sandbox. A large hot block is leased and mapped there, not copied,
so that only the pages of the columns that decide are read.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import msgspec
from cachetools import LRUCache

from headrace.connection.feed import BlockRange, Query
from headrace.units import KIB, MIB
from headrace_broker.feed import jobs
from headrace_broker.feed.blocks import read_block, sendable
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.pool import Pool
from headrace_broker.tiers.sandbox import Sandbox

B = TypeVar("B", bound=Hashable)

_REMEMBERED_QUERIES = 32
_REMEMBERED_BLOCKS = 1_000_000
_BLOCKS_PER_STEP = 1024
_COPIED_BYTES_PER_JOB = 4 * MIB
_LEASES_PER_JOB = 32
_MIN_LEASED_BYTES = 128 * KIB

Count = tuple[int, int]
"""A block's number of rows, and `Selection.count` of them."""


class RowCounts:
    """The counts of the latest queries."""

    def __init__(self) -> None:
        self._counts = LRUCache[Hashable, tuple[asyncio.Lock, dict[Hashable, Count]]](
            _REMEMBERED_QUERIES
        )

    async def of(
        self,
        topic: Topic,
        blocks: Sequence[B],
        query: Query,
        count_some: Callable[[Sequence[B], Query], Awaitable[Sequence[Count]]],
    ) -> list[Count]:
        """Return each block's count. `count_some` counts the first few blocks that it is given."""
        rewrites = sum(partition.rewrites for partition in topic.partitions)
        columns = (query.tokens.column,) if query.tokens else None
        query = msgspec.structs.replace(query, columns=columns)
        key = (topic.id, rewrites, hashlib.sha256(msgspec.msgpack.encode(query)).digest())
        counting, counts = self._counts.setdefault(key, (asyncio.Lock(), {}))
        async with counting:
            if len(counts) > _REMEMBERED_BLOCKS:
                counts.clear()
            missing, done = [block for block in blocks if block not in counts], 0
            while step := missing[done : done + _BLOCKS_PER_STEP]:
                counted = await count_some(step, query)
                counts.update(zip(step, counted, strict=False))
                done += len(counted)
            return [counts[block] for block in blocks]


async def count_tables(
    pool: Pool, sandbox: Sandbox, topic: Topic, blocks: Sequence[BlockRange], query: Query
) -> list[Count]:
    """Count as many of some blocks of tables, from the first on, as make one job."""
    job: list[tuple[BlockRange, jobs.Load]] = []
    copied_bytes = leased = 0
    with ExitStack() as leases:
        for block in blocks:
            batches = await read_block(topic, block)
            size_bytes = len(batches.data)
            source = batches.source if size_bytes >= _MIN_LEASED_BYTES else None
            if source and (fd := pool.lease(slab := source[0].slab)) is not None:
                leases.callback(os.close, fd)
                job.append((block, partial(jobs.mapped, pool.path_of(slab), source[1], size_bytes)))
                leased += 1
            else:
                job.append((block, partial(bytes, sendable(batches))))
                copied_bytes += size_bytes
            if copied_bytes >= _COPIED_BYTES_PER_JOB or leased == _LEASES_PER_JOB:
                break
            await asyncio.sleep(0)  # A hot read never waits, and it checksums its block.
        return await sandbox(partial(jobs.count, job, query))
