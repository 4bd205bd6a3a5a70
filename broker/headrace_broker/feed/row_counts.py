"""Counts the rows of each block that pass a query's filters.

Blocks never change, so each count is cached, and serves every rank and every snapshot that has the
block.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import TypeVar
from uuid import UUID

import msgspec

from headrace.connection.feed import Query
from headrace_broker.metadata.topics import Topic

B = TypeVar("B", bound=Hashable)

_REMEMBERED_QUERIES = 32
_REMEMBERED_BLOCKS = 1_000_000
_BLOCKS_PER_STEP = 1024

Count = tuple[int, int]
"""A block's number of rows, and `Selection.count` of them."""


class RowCounts:
    """The counts of the latest queries."""

    def __init__(self) -> None:
        self._counts: OrderedDict[
            tuple[UUID, int, bytes], tuple[asyncio.Lock, dict[Hashable, Count]]
        ] = OrderedDict()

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
        self._counts.move_to_end(key)
        while len(self._counts) > _REMEMBERED_QUERIES:
            self._counts.popitem(last=False)
        async with counting:
            if len(counts) > _REMEMBERED_BLOCKS:
                counts.clear()
            missing, done = [block for block in blocks if block not in counts], 0
            while step := missing[done : done + _BLOCKS_PER_STEP]:
                counted = await count_some(step, query)
                counts.update(zip(step, counted, strict=False))
                done += len(counted)
            return [counts[block] for block in blocks]
