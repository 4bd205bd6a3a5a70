"""Lists the blocks of a topic with one row per record, for a manifest.

Only decoding shows which records have a row, and what their types are. So every block in the
snapshot's time window is decoded, or its report is recalled, before the first batch. That fills the
cache from which the blocks are then read.
"""

import asyncio
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial

import msgspec

from headrace.connection.feed import (
    MAX_WRITERS,
    BlockRange,
    Decoding,
    DecodingReport,
    ManifestRequest,
    PartitionBlocks,
    Query,
)
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed import jobs
from headrace_broker.feed.blocks import range_to_list
from headrace_broker.feed.decoder import BlockDecoder, Task
from headrace_broker.feed.record_blocks import RecordBlockPlanner
from headrace_broker.feed.row_counts import Count, RowCounts
from headrace_broker.feed.time_ranges import TimeRanges
from headrace_broker.metadata.topics import Topic
from headrace_broker.tiers.sandbox import Sandbox

_BLOCKS_PER_STEP = 128
_MAX_UNMERGED_SHAPES = 64


class RecordListing(msgspec.Struct, array_like=True):
    """One partition's share of a manifest."""

    blocks: PartitionBlocks
    report: DecodingReport


class RecordLister:
    """Lists the partitions that this broker leads. Its methods raise `ApiError`."""

    def __init__(
        self,
        planner: RecordBlockPlanner,
        times: TimeRanges,
        decoder: BlockDecoder,
        sandbox: Sandbox,
    ) -> None:
        self._planner = planner
        self._times = times
        self._decoder = decoder
        self._sandbox = sandbox
        self._counts = RowCounts()

    async def listings(
        self, topic: Topic, indexes: Sequence[int], request: ManifestRequest
    ) -> list[RecordListing]:
        """List some partitions together, so that their small blocks share the sandbox's jobs."""
        plans, tasks = [], []
        for index in indexes:
            whole, window = range_to_list(topic, index, request)
            plans.append(plan := await self._planner.plan(topic, whole))
            windows = await self._times.windows(topic, plan.ranges, window)
            tasks += [Task(b, each) for b, each in zip(plan.ranges, windows, strict=True) if each]
        reports = {index: DecodingReport() for index in indexes}
        rows: dict[BlockRange, int] = {}
        for at in range(0, len(tasks), _BLOCKS_PER_STEP):
            rows |= await self._decode(
                topic, tasks[at : at + _BLOCKS_PER_STEP], request.query, reports
            )
        listings = []
        for index, (ranges, record_bytes) in zip(indexes, plans, strict=True):
            kept = [rows.get(block, 0) for block in ranges]
            blocks = _pack(ranges, kept, [count * record_bytes for count in kept])
            listings.append(RecordListing(blocks, reports[index]))
        return listings

    async def _decode(
        self, topic: Topic, tasks: Sequence[Task], query: Query, totals: dict[int, DecodingReport]
    ) -> dict[BlockRange, int]:
        """Add blocks' reports to their partitions' totals, and return the rows that each keeps."""
        assert query.decode is not None
        await asyncio.sleep(0)
        rows, reports = {}, await self._decoder.reports(topic, tasks, query.decode)
        for task, report in zip(tasks, reports, strict=True):
            if report.rejected and not query.skip_bad:
                raise _bad_record(report, query.decode)
            rows[task.block] = report.rows
            add_report(total := totals[task.block.partition], report)
            if len(total.shapes) > _MAX_UNMERGED_SHAPES:
                total.shapes = [await self._sandbox(partial(jobs.merge_shapes, total.shapes))]
        if query.needs_counting:
            tasks = [task for task in tasks if rows[task.block]]
            counts = await self._counts.of(topic, tasks, query, partial(self._count_some, topic))
            rows |= {task.block: kept for task, (_, kept) in zip(tasks, counts, strict=True)}
        return rows

    async def _count_some(
        self, topic: Topic, tasks: Sequence[Task], query: Query
    ) -> Sequence[Count]:
        assert query.decode is not None
        blocks = await self._decoder.rows(topic, tasks, query.decode)
        readers = [(task.block, each.reader()) for task, each in zip(tasks, blocks, strict=False)]
        return await self._sandbox(partial(jobs.count, readers, query))


def _pack(
    ranges: Sequence[BlockRange], rows: Sequence[int], sizes: Sequence[int]
) -> PartitionBlocks:
    starts, ends = [each.start_offset for each in ranges], [each.end_offset for each in ranges]
    return PartitionBlocks(*(bytes(array("q", column)) for column in (starts, ends, rows, sizes)))


def add_report(total: DecodingReport, report: DecodingReport) -> None:
    """Add a later block's or partition's report to a total. Raises `ApiError`."""
    total.rows += report.rows
    total.rejected = dict(Counter(total.rejected) + Counter(report.rejected))
    total.shapes += report.shapes
    total.is_too_wide |= report.is_too_wide
    total.writers = list(dict.fromkeys([*total.writers, *report.writers]))
    if len(total.writers) > MAX_WRITERS:
        raise ApiError(
            Code.INVALID_RECORD,
            f"the records have over {MAX_WRITERS:,} distinct schema ids; check their format, or "
            "read fewer of them with since and until",
        )


def _bad_record(report: DecodingReport, decoding: Decoding) -> ApiError:
    other = "another schema=" if decoding.schema else "another decode="
    return ApiError(
        Code.INVALID_RECORD,
        f'{report.first_rejected}; give {other}, or skip such records with on_error="skip" or '
        "`headrace export --on-error skip`",
    )
