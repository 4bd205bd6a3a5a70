"""Builds manifests. A manifest lists a snapshot's blocks, and the rows a query keeps of each.

Each partition's leader lists its own blocks. For tables without a filter, that takes only the
segment indexes and one read per distinct schema. With a filter, the blocks that column statistics
do not rule out are read and counted in the sandbox. Blocks never change, so each count is cached,
and serves every rank and every snapshot that has the block.
"""

import asyncio
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, pairwise
from uuid import UUID

import msgspec

from headrace.connection.feed import BlockRange, Manifest, ManifestRequest, PartitionBlocks, Query
from headrace.tables.outline import read_outline
from headrace.units import MIB, format_size
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.blocks import owned, read_block, value_at
from headrace_broker.feed.committed import committed_offsets, committed_tables, first_record
from headrace_broker.feed.record_blocks import RecordBlockPlanner
from headrace_broker.feed.snapshot_ranges import SnapshotRanges, check_shape
from headrace_broker.log.index import TableIndex
from headrace_broker.metadata.leader_router import (
    READING_S,
    LeaderRouter,
    LeaderRpc,
    LedPartitions,
    parts_of,
)
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.sandbox import Sandbox
from headrace_broker.tiers.threads import Offload

_REMEMBERED_QUERIES = 32
_REMEMBERED_BLOCKS = 1_000_000
_BYTES_PER_JOB = 4 * MIB
_MAX_SCHEMAS_BYTES = 64 * MIB

_Counts = dict[BlockRange, tuple[int, int]]
"""For each block, its number of rows and the number that a query keeps."""


class _Listing(msgspec.Struct, array_like=True):
    """One partition's share of a manifest."""

    blocks: PartitionBlocks
    schemas: list[bytes]
    """The schemas that no earlier partition in the same leader's response has."""
    bad_records: int


_LIST = LeaderRpc[ManifestRequest, _Listing]("list-blocks", ManifestRequest, _Listing, READING_S)
_SCHEMAS = LeaderRpc[None, list[bytes]]("list-schemas", None, list[bytes], READING_S)


class Manifests:
    """Builds manifests by asking the partitions' leaders, and answers for those led here."""

    def __init__(
        self, offload: Offload, leaders: LeaderRouter, spans: SnapshotRanges, sandbox: Sandbox
    ) -> None:
        self._sandbox = sandbox
        self._offload = offload
        self._leaders = leaders
        self._spans = spans
        self._block_planner = RecordBlockPlanner(offload)
        self._counts: OrderedDict[tuple[UUID, int, bytes], tuple[asyncio.Lock, _Counts]] = (
            OrderedDict()
        )
        leaders.register_handler(_LIST, self._list)
        leaders.register_handler(_SCHEMAS, self._list_schemas)

    async def make(self, topic: Topic, request: ManifestRequest) -> Manifest:
        """Return a manifest, which is the same whichever replicas lead. Raises `ApiError`."""
        check_shape(topic, request.snapshot)
        parts = parts_of(topic)[: len(request.snapshot.ends)]
        listings = await self._leaders.ask(_LIST, parts, request)
        return Manifest(
            _distinct(each.schemas for each in listings),
            [each.blocks for each in listings],
            sum(each.bad_records for each in listings),
        )

    async def schemas(self, topic: Topic) -> list[bytes]:
        """Return the distinct schemas of a topic's committed tables, as Arrow messages."""
        return _distinct(await self._leaders.ask(_SCHEMAS, parts_of(topic), None))

    async def _list(self, led: LedPartitions, request: ManifestRequest) -> list[_Listing]:
        snapshot, query, listings = request.snapshot, request.query, []
        for topic, partition in led:
            await self._spans.check(topic, partition, snapshot)
        schemas: dict[int, bytes] = {}
        for topic, partition in led:
            index, known = partition.index, len(schemas)
            whole = BlockRange(index, snapshot.starts[index], snapshot.ends[index])
            blocks, bad_records = PartitionBlocks(), 0
            if whole.start_offset < whole.end_offset and query.decode:
                blocks, bad_records = await self._runs(topic, whole, query)
            elif whole.start_offset < whole.end_offset:
                blocks, bad_records = await self._tables(topic, whole, query, schemas)
            self._spans.check_leader_epoch(topic, index, snapshot)
            listings.append(_Listing(blocks, list(schemas.values())[known:], bad_records))
        return listings

    async def _list_schemas(self, led: LedPartitions, _: None) -> list[list[bytes]]:
        schemas: dict[int, bytes] = {}
        found = []
        for topic, each in led:
            each.require_caught_up()
            known = len(schemas)
            tables = await committed_tables(each, each.log_start_offset, each.last_stable_offset)
            await self._read_schemas(topic, each.index, tables, schemas)
            found.append(list(schemas.values())[known:])
        return found

    async def _read_schemas(
        self, topic: Topic, index: int, tables: TableIndex, schemas: dict[int, bytes]
    ) -> None:
        """Add the missing schemas to `schemas`, by reading one table that has each."""
        for schema_id in dict.fromkeys(tables.schema_ids):
            if schema_id not in schemas:
                offset = tables.offsets[tables.schema_ids.index(schema_id)]
                data = owned(
                    await read_block(topic, BlockRange(index, offset, offset + 1), promote=True)
                )
                outline = read_outline(await self._offload(partial(value_at, data, offset)))
                assert outline is not None, offset
                if len(outline.schema) + sum(map(len, schemas.values())) > _MAX_SCHEMAS_BYTES:
                    raise ApiError(
                        Code.INVALID_RECORD,
                        f"the schemas in {topic.name!r} take over {format_size(_MAX_SCHEMAS_BYTES)}"
                        "; write tables of one schema to a topic",
                    )
                schemas[schema_id] = bytes(outline.schema)

    async def _tables(
        self, topic: Topic, whole: BlockRange, query: Query, schemas: dict[int, bytes]
    ) -> tuple[PartitionBlocks, int]:
        """List a range's table blocks, and count the records that are not tables."""
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        partition = topic.partitions[index]
        tables = await committed_tables(partition, start, end)
        non_tables = 0
        if any(summary.plain_records for summary in partition.summaries(start, end)):
            non_tables = await self._count_non_tables(topic, whole, tables.offsets, query)
        await self._read_schemas(topic, index, tables, schemas)
        offsets, rows, sizes = tables.offsets, tables.rows, tables.sizes
        if query.filters:
            places = await self._sandbox(partial(_candidates, tables, schemas, query))
            blocks = [BlockRange(index, offsets[n], offsets[n] + 1) for n in places]
            rows = array("q", bytes(8 * len(offsets)))
            for place, (had, kept) in zip(
                places, await self._count(topic, blocks, query), strict=True
            ):
                rows[place], sizes[place] = kept, sizes[place] * kept // max(had, 1)
        ends = array("q", [offset + 1 for offset in offsets])
        return PartitionBlocks(*map(bytes, (offsets, ends, rows, sizes))), non_tables

    async def _count_non_tables(
        self, topic: Topic, whole: BlockRange, offsets: Sequence[int], query: Query
    ) -> int:
        """Count the records that are not tables. Without `skip_bad`, raise at the first one."""
        count = 0
        for before, after in pairwise([whole.start_offset - 1, *offsets, whole.end_offset]):
            gap = BlockRange(whole.partition, before + 1, after)
            if before + 1 == after or not (found := await first_record(topic, gap, self._offload)):
                continue
            if not query.skip_bad:
                fix = (
                    'skip such records, with on_error="skip" or `headrace export --on-error skip`'
                    if offsets
                    else 'read JSON rows with decode="json" or `headrace export --decode json`, '
                    "and msgpack likewise"
                )
                raise ApiError(
                    Code.INVALID_RECORD,
                    f"the record at partition {gap.partition}, offset {found.offset} of "
                    f"{topic.name!r} is not an Arrow table; {fix}",
                )
            async for non_tables in committed_offsets(topic, gap, self._offload):
                count += len(non_tables)
        return count

    async def _runs(
        self, topic: Topic, whole: BlockRange, query: Query
    ) -> tuple[PartitionBlocks, int]:
        """List the blocks of a range with one row per record, and count undecodable records."""
        runs, sizes, record_bytes = await self._block_planner.plan(topic, whole)
        counts = [(size, size) for size in sizes]
        if query.filters or query.skip_bad:
            counts = await self._count(topic, runs, query)
        columns = (
            [run.start_offset for run in runs],
            [run.end_offset for run in runs],
            [kept for _, kept in counts],
            [kept * record_bytes for _, kept in counts],
        )
        bad_records = sum(sizes) - sum(had for had, _ in counts)
        return PartitionBlocks(*(bytes(array("q", column)) for column in columns)), bad_records

    async def _count(
        self, topic: Topic, blocks: Sequence[BlockRange], query: Query
    ) -> list[tuple[int, int]]:
        """Return each block's total and kept rows, from the cache or else from the sandbox."""
        rewrites = sum(partition.rewrites for partition in topic.partitions)
        query = msgspec.structs.replace(query, columns=None)
        key = (topic.id, rewrites, hashlib.sha256(msgspec.msgpack.encode(query)).digest())
        counting, counts = self._counts.setdefault(key, (asyncio.Lock(), {}))
        self._counts.move_to_end(key)
        while len(self._counts) > _REMEMBERED_QUERIES:
            self._counts.popitem(last=False)
        async with counting:
            if len(counts) > _REMEMBERED_BLOCKS:
                counts.clear()
            missing = [block for block in reversed(blocks) if block not in counts]
            while missing:
                job, job_bytes = [], 0
                while missing and job_bytes < _BYTES_PER_JOB:
                    block = missing.pop()
                    job.append((block, bytes((await read_block(topic, block)).data)))
                    job_bytes += len(job[-1][1])
                counted = await self._sandbox(partial(_count, job, query))
                counts.update(zip([block for block, _ in job], counted, strict=True))
            return [counts[block] for block in blocks]


def _distinct(schemas: Iterable[list[bytes]]) -> list[bytes]:
    return list(dict.fromkeys(chain.from_iterable(schemas)))


def _candidates(tables: TableIndex, schemas: dict[int, bytes], query: Query) -> list[int]:
    from headrace_broker.feed import projection

    return projection.candidates(tables, schemas, query)


def _count(job: list[tuple[BlockRange, bytes]], query: Query) -> list[tuple[int, int]]:
    from headrace_broker.feed import projection

    batches = [(block, memoryview(data)) for block, data in job]
    # Extract the tables lazily, since each may decompress to far more than the whole job.
    tables = ((block, value_at(data, block.start_offset)) for block, data in batches)
    return projection.count(batches if query.decode else tables, query)
