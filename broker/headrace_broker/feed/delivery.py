"""Builds the response to a trainer's `ReadRequest`.

A trainer on this host is given a *lease* on a table where possible: a read-only file descriptor of
the hot slab that holds it, with a shared `flock` that stops the pool from reusing the slab. A
leased table is whole. Any other table, and any run of small tables, is copied into the response,
after the query's columns and filters have been applied. With `decode`, blocks come from the decode
cache in the same two ways.

A response may hold only the first few of the requested blocks, and the trainer then asks for the
rest. It holds none if the trainer has waited `WAIT_S` for its quota.
"""

import asyncio
import os
from bisect import bisect_left
from functools import partial
from itertools import accumulate
from pathlib import Path

from headrace.connection import feed
from headrace.connection.feed import INLINE, BlockLocation, ReadRequest, ReadResponse
from headrace.connection.times import ALWAYS
from headrace.records.batch import CODEC_BITS, HEADER_BYTES, read_header
from headrace.records.kernel import list_records
from headrace.units import MIB
from headrace_broker.access.acls import Op
from headrace_broker.access.callers import Caller
from headrace_broker.access.quotas import TRAINER_CLIENT_ID, WAIT_S, user_of
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed import jobs
from headrace_broker.feed.blocks import compacted_away, is_run, owned, read_block
from headrace_broker.feed.decode_cache import CacheFile, DecodedBlock
from headrace_broker.feed.decoder import Task
from headrace_broker.feed.service import Feed
from headrace_broker.feed.snapshot_ranges import check_shape
from headrace_broker.feed.statuses import http_status
from headrace_broker.feed.table_runs import MAX_RUN_TABLES
from headrace_broker.log.segment import Batches
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node
from headrace_broker.tasks import timed
from headrace_broker.tiers.sandbox import Sandbox
from headrace_broker.tiers.slab import Slab

MAX_ANSWER_BYTES = 8 * MIB


class Delivery:
    """One read response: call `gather`, send `parts` and `files`, and then `close`."""

    def __init__(self, service: Feed) -> None:
        self._service = service
        self._sandbox = service.sandbox
        self._spans = service.spans
        self.files: list[int] = []
        """The descriptors of the leased slabs, which are open until `close`."""
        self._file_numbers: dict[Slab | CacheFile, int] = {}
        self._blocks: list[BlockLocation | memoryview] = []
        self._refusal: ApiError | None = None
        self._disk_s = 0.0
        self._read_bytes = 0
        """The stored size of the blocks, which a filter may have made far smaller."""

    def close(self) -> None:
        while self.files:
            os.close(self.files.pop())

    def parts(self) -> list[bytes | memoryview]:
        """Return the framed `ReadResponse`, followed by the copied blocks and their padding."""
        if refusal := self._refusal:
            return [feed.framed(ReadResponse([], str(refusal), http_status(refusal)))]
        places = [
            b if isinstance(b, BlockLocation) else BlockLocation(INLINE, 0, len(b))
            for b in self._blocks
        ]
        copies = [block for block in self._blocks if isinstance(block, memoryview)]
        inline = [part for copy in copies for part in (copy, feed.padding(len(copy))) if part]
        return [feed.framed(ReadResponse(places, disk_s=self._disk_s)), *inline]

    async def gather(self, caller: Caller, read: ReadRequest, *, lease: bool) -> None:
        """Read the requested blocks. An `ApiError` is not raised, but becomes the response."""
        node = self._service.node
        throttle = node.client_quotas.throttle(caller, TRAINER_CLIENT_ID)
        # Charge for a whole response first, or all of a job's connections would be let in at once.
        max_bytes = throttle.response_bytes(MAX_ANSWER_BYTES)
        for limit, amount in ((throttle.request, 0), (throttle.fetch, max_bytes)):
            if limit and not await limit.admit(amount, timeout_s=WAIT_S):
                return
        try:
            async with _turns_for(node, caller, read, self._sandbox):
                filling = self._fill(caller, read, lease, node.quotas.answer_bytes(max_bytes))
                await (timed(filling, throttle.request.charge) if throttle.request else filling)
        except ApiError as refusal:
            self.close()
            self._refusal = refusal
        finally:
            if throttle.fetch:
                sizes = (
                    b.size_bytes if isinstance(b, BlockLocation) else len(b) for b in self._blocks
                )
                throttle.fetch.charge(max(sum(sizes), self._read_bytes) - max_bytes)

    async def _fill(self, caller: Caller, read: ReadRequest, lease: bool, max_bytes: int) -> None:
        node = self._service.node
        topic = node.topics.with_id(read.topic_id)
        caller.require_by_id(Op.READ, topic.name)
        if read.snapshot:
            check_shape(topic, read.snapshot)
            for index in {each.partition for each in read.ranges[: feed.MAX_RANGES]}:
                self._spans.check_replica(topic, index, read.snapshot)
                # A block of tables has one at each of its offsets, so a read notices what
                # compaction has removed. A run of one-row records can change unnoticed.
                if read.query.decode and topic.partitions[index].is_leader:
                    await self._spans.check_compaction(topic, index, read.snapshot)
        if read.query.decode:
            await self._fill_decoded(topic, caller, read, lease, max_bytes)
            return
        # A leased table would come without its record's metadata.
        lease = lease and not read.query.metadata
        copied = await self._gather(topic, caller, read, lease, max_bytes)
        if not copied:
            return
        if _needs_sandbox(read):
            sent = [(read.ranges[n], partial(bytes, bytes(data))) for n, data in copied.items()]
            tables = await self._extract_in_sandbox(sent, read.query, max_bytes)
        else:
            views = [(read.ranges[n], partial(memoryview, data)) for n, data in copied.items()]
            extract = partial(jobs.extract, views, read.query, max_bytes)
            is_plain = read.query.columns is None and all(map(_is_lone_record, copied.values()))
            tables = extract() if is_plain else await node.storage.threads.work(extract)
        for number, table in zip(copied, tables, strict=False):
            self._blocks[number] = table
        if left_out := list(copied)[len(tables) :]:
            del self._blocks[left_out[0] :]

    async def _extract_in_sandbox(
        self, blocks: jobs.Blocks, query: feed.Query, max_bytes: int
    ) -> list[memoryview]:
        tables = await self._sandbox(partial(jobs.extract_copies, blocks, query, max_bytes))
        return [memoryview(table) for table in tables]

    async def _fill_decoded(
        self, topic: Topic, caller: Caller, read: ReadRequest, lease: bool, max_bytes: int
    ) -> None:
        assert read.query.decode is not None
        ranges, tasks = read.ranges[: feed.MAX_FILES], []
        for block in ranges:
            window = read.times.window(block.partition) if read.times else ALWAYS
            [simplified] = await self._service.times.windows(topic, [block], window)
            tasks.append(Task(block, simplified or window))
        blocks = await self._service.decoder.rows(topic, tasks, read.query.decode)
        if lease and all(isinstance(each.file.place, Path) for each in blocks):
            ends = accumulate((each.size_bytes for each in blocks), initial=0)
            self._blocks += (
                self._open(b) for b, at in zip(blocks, ends, strict=False) if at < max_bytes
            )
        else:
            readers = [(at, each.reader()) for at, each in zip(ranges, blocks, strict=False)]
            self._blocks += await self._extract_in_sandbox(readers, read.query, max_bytes)
        # Check again: the ACLs and the leaders may have changed meanwhile.
        caller.require_by_id(Op.READ, topic.name)
        for block, decoded, _ in zip(ranges, blocks, self._blocks, strict=False):
            if read.snapshot:
                self._spans.check_replica(topic, block.partition, read.snapshot)
            topic.partitions[block.partition].traffic.fed.note(
                block.start_offset, decoded.size_bytes
            )

    def _open(self, block: DecodedBlock) -> BlockLocation:
        if (number := self._file_numbers.get(block.file)) is None:
            try:
                fd = os.open(block.file.place, os.O_RDONLY)
            except OSError as error:
                cause = f"cannot open the decoded rows: {error.strerror}"
                raise ApiError(Code.KAFKA_STORAGE_ERROR, cause) from error
            number = self._file_numbers[block.file] = len(self.files)
            self.files.append(fd)
        return BlockLocation(number, block.position, block.size_bytes)

    async def _gather(
        self, topic: Topic, caller: Caller, read: ReadRequest, lease: bool, max_bytes: int
    ) -> dict[int, memoryview]:
        """Lease blocks, or copy them, up to the limits. Return the copies, by index."""
        copied = {}
        for number, block in enumerate(read.ranges[: feed.MAX_RANGES]):
            if self._read_bytes >= max_bytes or len(self.files) == feed.MAX_FILES:
                break
            may_lease = lease and not is_run(block)
            try:
                if block.end_offset - block.start_offset > MAX_RUN_TABLES:
                    raise ApiError(
                        Code.INVALID_REQUEST, f"a block has {MAX_RUN_TABLES} tables at most"
                    )
                batches = await read_block(topic, block, promote=may_lease)
                # Check again: the ACLs may have changed during the read.
                caller.require_by_id(Op.READ, topic.name)
                if read.snapshot:
                    self._spans.check_replica(topic, block.partition, read.snapshot)
            except ApiError:
                if not number:
                    raise
                break  # Send the blocks read so far. The trainer's next request gets the error.
            self._read_bytes += len(batches.data)
            topic.partitions[block.partition].traffic.fed.note(
                block.start_offset, len(batches.data)
            )
            self._disk_s += batches.disk_s
            if may_lease and (place := self._lease(caller, batches, block.start_offset)):
                self._blocks.append(place)
            else:
                copied[number] = owned(batches)
                self._blocks.append(copied[number])
        return copied

    def _lease(self, caller: Caller, batches: Batches, offset: int) -> BlockLocation | None:
        """Lease the slab that holds a table. Return None if the table must be copied."""
        if batches.source is None or (header := read_header(batches.data)).attributes & CODEC_BITS:
            return None
        records = list_records(batches.data[HEADER_BYTES : header.size_bytes])
        found = bisect_left(records, (offset - header.base_offset,))
        if found == len(records) or header.base_offset + records[found][0] != offset:
            raise compacted_away(offset)
        _, _, at, size_bytes = records[found]
        block, start = batches.source
        # Many tables share a slab, and need only one descriptor between them.
        if (number := self._file_numbers.get(block.slab)) is None:
            if (fd := self._service.leases.lease(user_of(caller), block.slab)) is None:
                return None
            number = self._file_numbers[block.slab] = len(self.files)
            self.files.append(fd)
        return BlockLocation(number, start + HEADER_BYTES + at, max(size_bytes, 0))


def _is_lone_record(batch: memoryview) -> bool:
    """Say whether a batch's value can be sliced out at once, as that of any `send_table` can."""
    if not batch:
        return False
    header = read_header(batch)
    return header.record_count == 1 and not header.attributes & CODEC_BITS


def _needs_sandbox(read: ReadRequest) -> bool:
    return read.query.drops_rows or any(map(is_run, read.ranges[: feed.MAX_RANGES]))


def _turns_for(
    node: Node, caller: Caller, read: ReadRequest, sandbox: Sandbox
) -> asyncio.Semaphore:
    """Return the semaphore that limits reads of this kind, and prefetch from object storage.

    Reads from object storage and those that may need the sandbox have their own semaphores, so that
    they cannot hold up the fast ones.
    """
    if read.query.decode:
        return sandbox.turns
    if tier := node.storage.objects:
        topic = node.topics.with_id(read.topic_id)
        caller.require_by_id(Op.READ, topic.name)
        wanted = [each for each in read.ranges if 0 <= each.partition < len(topic.partitions)]
        are_remote = [
            topic.partitions[each.partition]
            .segment_at(each.start_offset)
            .prefetch(each.start_offset)
            for each in wanted[: feed.MAX_RANGES]
        ]
        if any(are_remote):
            return tier.turns
    return sandbox.turns if _needs_sandbox(read) else node.quotas.turns
