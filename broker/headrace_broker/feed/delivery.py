"""Gathering the blocks that a trainer asked for: by lease where it can, and by copy otherwise."""

import asyncio
import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from headrace.connection import feed
from headrace.connection.feed import INLINE, BlockLocation, BlockRange, ReadRequest, ReadResponse
from headrace.records.batch import CODEC_BITS, HEADER_BYTES, read_header
from headrace.records.kernel import list_records
from headrace.units import MIB
from headrace_broker.access.acls import Op
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError
from headrace_broker.feed.blocks import compacted_away, owned, read_block, value_at
from headrace_broker.feed.sandbox import Sandbox
from headrace_broker.feed.spans import SnapshotRanges, check_shape
from headrace_broker.feed.statuses import http_status
from headrace_broker.log.segment import Batches
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node

MAX_ANSWER_BYTES = 8 * MIB


class Delivery:
    """An answer in the making. Its descriptors are open until `close`."""

    def __init__(self, spans: SnapshotRanges, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._spans = spans
        self.files: list[int] = []
        self._file_numbers: dict[tuple[object, int], int] = {}
        self._blocks: list[BlockLocation | memoryview] = []
        self._refusal: ApiError | None = None
        self._disk_s = 0.0

    def close(self) -> None:
        while self.files:
            os.close(self.files.pop())

    def parts(self) -> list[bytes | memoryview]:
        if refusal := self._refusal:
            return [feed.framed(ReadResponse([], str(refusal), http_status(refusal)))]
        places = [
            b if isinstance(b, BlockLocation) else BlockLocation(INLINE, 0, len(b))
            for b in self._blocks
        ]
        copies = [block for block in self._blocks if isinstance(block, memoryview)]
        inline = [part for copy in copies for part in (copy, feed.padding(len(copy))) if part]
        return [feed.framed(ReadResponse(places, disk_s=self._disk_s)), *inline]

    async def gather(self, node: Node, caller: Caller, read: ReadRequest, *, lease: bool) -> None:
        try:
            async with _turns_for(node, caller, read, self._sandbox):
                await self._fill(node, caller, read, lease)
        except ApiError as refusal:
            self._refusal = refusal

    async def _fill(self, node: Node, caller: Caller, read: ReadRequest, lease: bool) -> None:
        topic = node.topics.with_id(read.topic_id)
        caller.require_by_id(Op.READ, topic.name)
        if read.snapshot:
            check_shape(topic, read.snapshot)
            for index in {each.partition for each in read.ranges[: feed.MAX_RANGES]}:
                self._spans.check_mark(topic, index, read.snapshot)
                if read.query.decode:  # A table is named by its offset, and so cannot be another.
                    await self._spans.check_seal(topic, index, read.snapshot)
        max_bytes = node.quotas.answer_bytes(MAX_ANSWER_BYTES)
        copied = await self._gather(topic, caller, read, lease and not read.query.decode, max_bytes)
        if copied and not read.query.decode:
            batches = [(read.ranges[number], data) for number, data in copied.items()]
            if read.query.filters:
                # Copies, since a PickleBuffer of a memoryview can crash Python's collector.
                sent = [(block, bytes(data)) for block, data in batches]
                filtered = await self._sandbox(partial(_filter, sent, read.query, max_bytes))
                tables = [memoryview(table) for table in filtered]
            else:
                extract = partial(_extract, batches, read.query, max_bytes)
                tables = await node.storage.threads.work(extract)
            for number, table in zip(copied, tables, strict=False):
                self._blocks[number] = table
            if left_out := list(copied)[len(tables) :]:
                del self._blocks[left_out[0] :]

    async def _gather(
        self, topic: Topic, caller: Caller, read: ReadRequest, lease: bool, max_bytes: int
    ) -> dict[int, memoryview]:
        """Return the batches that were copied, by their place in the answer."""
        copied, read_bytes = {}, 0
        for number, block in enumerate(read.ranges[: feed.MAX_RANGES]):
            if read_bytes >= max_bytes or len(self.files) == feed.MAX_FILES:
                break
            try:
                batches = await read_block(topic, block, promote=lease)
                caller.require_by_id(Op.READ, topic.name)  # It may have lost the right meanwhile.
                if read.snapshot:
                    self._spans.check_mark(topic, block.partition, read.snapshot)
            except ApiError:
                if not number:
                    raise
                break  # The good blocks go first, and the next read fails.
            read_bytes += len(batches.data)
            topic.partitions[block.partition].traffic.fed.note(
                block.start_offset, len(batches.data)
            )
            self._disk_s += batches.disk_s
            if lease and (place := self._lease(batches, block.start_offset)):
                self._blocks.append(place)
            else:
                copied[number] = owned(batches)
                self._blocks.append(copied[number])
        return copied

    def _lease(self, batches: Batches, offset: int) -> BlockLocation | None:
        if batches.source is None or (header := read_header(batches.data)).attributes & CODEC_BITS:
            return None
        records = list_records(batches.data[HEADER_BYTES : header.size_bytes])
        found = bisect_left(records, (offset - header.base_offset,))
        if found == len(records) or header.base_offset + records[found][0] != offset:
            raise compacted_away(offset)
        _, _, at, size_bytes = records[found]
        channel, position = batches.source
        if (lease := channel.lease(position)) is None:
            return None
        fd, start = lease
        # Many small tables share a hot block, and need only one descriptor between them.
        number = self._file_numbers.setdefault((channel, position - start), len(self.files))
        if number == len(self.files):
            self.files.append(fd)
        else:
            os.close(fd)
        return BlockLocation(number, start + HEADER_BYTES + at, max(size_bytes, 0))


def _turns_for(
    node: Node, caller: Caller, read: ReadRequest, sandbox: Sandbox
) -> asyncio.Semaphore:
    """Whoever needs object storage waits apart, and meanwhile its blocks are on their way."""
    if tier := node.storage.objects:
        topic = node.topics.with_id(read.topic_id)
        caller.require_by_id(Op.READ, topic.name)
        wanted = [each for each in read.ranges if 0 <= each.partition < len(topic.partitions)]
        are_far = [
            topic.partitions[each.partition]
            .segment_at(each.start_offset)
            .send_for(each.start_offset)
            for each in wanted[: feed.MAX_RANGES]
        ]
        if any(are_far):
            return tier.turns
    return sandbox.turns if read.query.filters else node.quotas.turns


def _filter(
    batches: list[tuple[BlockRange, bytes]], query: feed.Query, max_bytes: int
) -> list[bytes]:
    """As `_extract`, with arguments and a result that can be pickled."""
    views = [(block, memoryview(data)) for block, data in batches]
    return list(map(bytes, _extract(views, query, max_bytes)))


def _extract(
    batches: Sequence[tuple[BlockRange, memoryview]], query: feed.Query, max_bytes: int
) -> list[memoryview]:
    """Return the first of the tables: all, unless they prove far larger than they were stored."""
    tables, size_bytes = [], 0
    for block, data in batches:
        table = value_at(data, block.start_offset)
        if query.columns is not None or query.filters:
            # Here, so that a broker that never cuts a table never pays for pyarrow.
            from headrace_broker.feed.projection import cut

            table = cut(table, block, query)
        tables.append(table)
        if (size_bytes := size_bytes + len(table)) >= max_bytes:
            break
    return tables
