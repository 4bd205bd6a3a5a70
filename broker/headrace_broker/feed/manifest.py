"""Builds manifests. A manifest lists a snapshot's blocks, and the rows a query keeps of each.

Each partition's leader lists its own blocks. For tables without a filter, that takes only the
segment indexes and one read per distinct schema. With a filter, a split, a sample or packing, the
blocks that column statistics do not rule out are read and counted in the sandbox.
`record_manifest.py` lists a topic with one row per record.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, pairwise

import msgspec

from headrace.connection.feed import (
    BlockRange,
    DecodingReport,
    Manifest,
    ManifestRequest,
    PartitionBlocks,
    Query,
)
from headrace.connection.times import ALWAYS, TimeWindow
from headrace.decoding.framing import SNIFFED_BYTES, guess_format
from headrace.records.batch import RecordValue
from headrace.tables.outline import read_outline
from headrace.units import MIB, format_size
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed import jobs
from headrace_broker.feed.blocks import owned, range_to_list, read_block, value_at
from headrace_broker.feed.committed import committed_records, committed_tables
from headrace_broker.feed.decoder import BlockDecoder
from headrace_broker.feed.record_blocks import RecordBlockPlanner
from headrace_broker.feed.record_manifest import RecordLister, RecordListing, add_report
from headrace_broker.feed.row_counts import RowCounts, count_tables
from headrace_broker.feed.snapshot_ranges import SnapshotRanges, check_shape
from headrace_broker.feed.table_runs import TableBlocks
from headrace_broker.feed.time_ranges import TimeRanges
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
from headrace_broker.tiers.storage import Storage

_MAX_SCHEMAS_BYTES = 64 * MIB


class _Listing(msgspec.Struct, array_like=True):
    """One partition's share of a manifest."""

    blocks: PartitionBlocks
    schemas: list[bytes]
    """The schemas that no earlier partition in the same leader's response has."""
    non_tables: int


_LIST = LeaderRpc[ManifestRequest, _Listing]("list-blocks", ManifestRequest, _Listing, READING_S)
_LIST_WITHIN = _LIST._replace(name="list-blocks-within")
"""For a request with time bounds or a subset, which a broker of the last release must refuse."""
_LIST_RECORDS = LeaderRpc[ManifestRequest, RecordListing](
    "list-records", ManifestRequest, RecordListing, READING_S
)
_SCHEMAS = LeaderRpc[None, list[bytes]]("list-schemas", None, list[bytes], READING_S)


class Manifests:
    """Builds manifests by asking the partitions' leaders, and answers for those led here."""

    def __init__(
        self,
        storage: Storage,
        leaders: LeaderRouter,
        spans: SnapshotRanges,
        sandbox: Sandbox,
        decoder: BlockDecoder,
        times: TimeRanges,
    ) -> None:
        self._sandbox = sandbox
        self._offload = offload = storage.threads.work
        self._count_tables = partial(count_tables, storage.pool, sandbox)
        self._leaders = leaders
        self._spans = spans
        self._times = times
        self._counts = RowCounts()
        self._records = RecordLister(RecordBlockPlanner(offload), times, decoder, sandbox)
        leaders.register_handler(_LIST, self._list)
        leaders.register_handler(_LIST_WITHIN, self._list)
        leaders.register_handler(_LIST_RECORDS, self._list_records)
        leaders.register_handler(_SCHEMAS, self._list_schemas)

    async def make(self, topic: Topic, request: ManifestRequest) -> Manifest:
        """Return a manifest, which is the same whichever replicas lead. Raises `ApiError`."""
        check_shape(topic, request.snapshot)
        parts = parts_of(topic)[: len(request.snapshot.ends)]
        if request.query.decode:
            report, runs = DecodingReport(), await self._leaders.ask(_LIST_RECORDS, parts, request)
            for each in runs:
                add_report(report, each.report)
            return Manifest([], [each.blocks for each in runs], report=report, knows_subsets=True)
        rpc = _LIST_WITHIN if request.snapshot.times or request.query.is_beyond_filters else _LIST
        listings = await self._leaders.ask(rpc, parts, request)
        return Manifest(
            _distinct(each.schemas for each in listings),
            [each.blocks for each in listings],
            sum(each.non_tables for each in listings),
            knows_subsets=True,
        )

    async def schemas(self, topic: Topic) -> list[bytes]:
        """Return the distinct schemas of a topic's committed tables, as Arrow messages."""
        return _distinct(await self._leaders.ask(_SCHEMAS, parts_of(topic), None))

    async def _list(self, led: LedPartitions, request: ManifestRequest) -> list[_Listing]:
        snapshot, listings = request.snapshot, []
        for topic, partition in led:
            await self._spans.check(topic, partition, snapshot)
        schemas: dict[int, bytes] = {}
        for topic, partition in led:
            known, (whole, window) = len(schemas), range_to_list(topic, partition.index, request)
            blocks, non_tables = PartitionBlocks(), 0
            if whole.start_offset < whole.end_offset:
                blocks, non_tables = await self._tables(topic, whole, window, request, schemas)
            self._spans.check_leader_epoch(topic, partition.index, snapshot)
            listings.append(_Listing(blocks, list(schemas.values())[known:], non_tables))
        return listings

    async def _list_records(
        self, led: LedPartitions, request: ManifestRequest
    ) -> list[RecordListing]:
        for topic, partition in led:
            await self._spans.check(topic, partition, request.snapshot)
        indexes = [partition.index for _, partition in led]
        listings = await self._records.listings(led[0][0], indexes, request)
        for topic, partition in led:
            self._spans.check_leader_epoch(topic, partition.index, request.snapshot)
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
        self,
        topic: Topic,
        whole: BlockRange,
        window: TimeWindow,
        request: ManifestRequest,
        schemas: dict[int, bytes],
    ) -> tuple[PartitionBlocks, int]:
        """List a range's table blocks, and count the records that are not tables."""
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        partition, query = topic.partitions[index], request.query
        tables = await committed_tables(partition, start, end)
        non_tables = 0
        if any(summary.plain_records for summary in partition.summaries(start, end)):
            non_tables = await self._count_non_tables(topic, whole, window, tables.offsets, query)
        if window != ALWAYS:
            blocks = [BlockRange(index, offset, offset + 1) for offset in tables.offsets]
            tables = tables.where(list(map(bool, await self._times.windows(topic, blocks, window))))
        await self._read_schemas(topic, index, tables, schemas)
        listed = await self._offload(partial(TableBlocks.of, tables, request.max_run_bytes))
        if query.needs_counting:
            numbers: Sequence[int] = range(len(listed.firsts))
            if query.filters:
                places = await self._sandbox(partial(jobs.candidates, tables, schemas, query))
                numbers = await self._offload(partial(_blocks_with, places, listed.firsts))
            listed = await self._counted(topic, index, listed, numbers, query)
        return PartitionBlocks(*map(bytes, listed[1:])), non_tables

    async def _counted(
        self, topic: Topic, index: int, listed: TableBlocks, numbers: Sequence[int], query: Query
    ) -> TableBlocks:
        """Return a listing with what a query keeps of some blocks, and nothing of the others."""
        blocks = [BlockRange(index, listed.starts[n], listed.ends[n]) for n in numbers]
        counts = await self._counts.of(topic, blocks, query, partial(self._count_tables, topic))
        rows, sizes = array("q", bytes(8 * len(listed.rows))), listed.sizes
        for number, (had, kept) in zip(numbers, counts, strict=True):
            rows[number] = kept
            if not query.tokens:
                sizes[number] = sizes[number] * kept // max(had, 1)
        return listed._replace(rows=rows)

    async def _count_non_tables(
        self,
        topic: Topic,
        whole: BlockRange,
        window: TimeWindow,
        offsets: Sequence[int],
        query: Query,
    ) -> int:
        """Count the records that are not tables. Without `skip_bad`, raise at the first one."""
        count = 0
        for before, after in pairwise([whole.start_offset - 1, *offsets, whole.end_offset]):
            if before + 1 == after:
                continue
            gap = BlockRange(whole.partition, before + 1, after)
            async for records in committed_records(topic, gap, window, self._offload):
                if records and not query.skip_bad:
                    raise _not_a_table(topic, gap.partition, records[0], has_tables=bool(offsets))
                count += len(records)
        return count


def _blocks_with(places: Iterable[int], firsts: Sequence[int]) -> list[int]:
    """Return the numbers of the blocks that hold some tables, given each block's first table."""
    return list(dict.fromkeys(bisect_right(firsts, place) - 1 for place in places))


def _distinct(schemas: Iterable[list[bytes]]) -> list[bytes]:
    return list(dict.fromkeys(chain.from_iterable(schemas)))


def _not_a_table(topic: Topic, index: int, record: RecordValue, *, has_tables: bool) -> ApiError:
    seen = guess_format(bytes((record.value or b"")[:SNIFFED_BYTES]))
    fix = (
        'skip such records, with on_error="skip" or `headrace export --on-error skip`'
        if has_tables
        else f'it looks like {seen}, so use decode="{seen}" or `headrace export --decode {seen}`'
    )
    return ApiError(
        Code.INVALID_RECORD,
        f"the record at partition {index}, offset {record.offset} of {topic.name!r} is not an "
        f"Arrow table; {fix}",
    )
