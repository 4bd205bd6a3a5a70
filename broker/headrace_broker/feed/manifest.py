"""Manifests: a snapshot's blocks, and how many rows a query keeps of each.

Without a filter this comes from the indexes alone. With one, blocks that their statistics do not
rule out are read and counted in threads. Blocks never change, so a count is made once and then
serves every rank and every snapshot that has the block.
"""

import asyncio
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from uuid import UUID

import msgspec

from headrace.formats.batch import read_header, records_of
from headrace.formats.feed import Blocks, Manifest, Query, Range, Snapshot
from headrace.formats.outline import read_outline
from headrace.units import KIB, MIB
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.delivery import owned, read_block, value_at
from headrace_broker.log.index import Tables
from headrace_broker.tiers.threads import Offload

_REMEMBERED_QUERIES = 32
_REMEMBERED_BLOCKS = 1_000_000
_BYTES_PER_JOB = 4 * MIB
_RUN_BYTES = 900 * KIB
_MAX_RUN_RECORDS = 8192

_Counts = dict[Range, tuple[int, int]]
"""By block, the rows that it has and those that a query keeps."""


class Manifests:
    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._counts: OrderedDict[tuple[UUID, Query], tuple[asyncio.Lock, _Counts]] = OrderedDict()

    async def make(self, topic: Topic, snapshot: Snapshot, query: Query) -> Manifest:
        """Raises `Refused`."""
        manifest = Manifest([], [])
        schemas: dict[int, bytes] = {}
        for index, (start, end) in enumerate(zip(snapshot.starts, snapshot.ends, strict=True)):
            whole = Range(index, start, end)
            if start == end:
                blocks = Blocks(1, b"", b"")
            elif query.decode:
                blocks, bad_records = await self._runs(topic, whole, query)
                manifest.bad_records += bad_records
            else:
                blocks = await self._tables(topic, whole, query, schemas)
            manifest.partitions.append(blocks)
        manifest.schemas = list(schemas.values())
        return manifest

    async def schemas(self, topic: Topic) -> list[bytes]:
        schemas: dict[int, bytes] = {}
        for partition in topic.partitions:
            tables = await partition.tables(partition.start_offset, partition.high_watermark)
            await self._read_schemas(topic, partition.index, tables, schemas)
        return list(schemas.values())

    async def _read_schemas(
        self, topic: Topic, index: int, tables: Tables, schemas: dict[int, bytes]
    ) -> None:
        for schema_id in dict.fromkeys(tables.schema_ids):
            if schema_id not in schemas:
                offset = tables.offsets[tables.schema_ids.index(schema_id)]
                data = owned(
                    await read_block(topic, Range(index, offset, offset + 1), promote=True)
                )
                outline = read_outline(await self._offload(partial(value_at, data, offset)))
                assert outline is not None, offset
                schemas[schema_id] = bytes(outline.schema)

    async def _tables(
        self, topic: Topic, whole: Range, query: Query, schemas: dict[int, bytes]
    ) -> Blocks:
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        tables = await topic.partitions[index].tables(start, end)
        if len(tables.offsets) != end - start:
            gaps = (at for at, offset in enumerate(tables.offsets, start) if at != offset)
            raise await _not_a_table(topic, index, next(gaps, start + len(tables.offsets)))
        await self._read_schemas(topic, index, tables, schemas)
        if not query.filters:
            return Blocks(1, tables.rows.tobytes(), tables.sizes.tobytes())
        places = await self._offload(lambda: _cutting().candidates(tables, schemas, query))
        counts = await self._count(
            topic, [Range(index, start + n, start + n + 1) for n in places], query
        )
        rows, sizes = array("q", bytes(8 * (end - start))), tables.sizes
        for place, (had, kept) in zip(places, counts, strict=True):
            rows[place], sizes[place] = kept, sizes[place] * kept // max(had, 1)
        return Blocks(1, rows.tobytes(), sizes.tobytes())

    async def _runs(self, topic: Topic, whole: Range, query: Query) -> tuple[Blocks, int]:
        """Cut records into equal runs, sized by the first batch so that nothing need be scanned."""
        index, start, end = whole.partition, whole.start_offset, whole.end_offset
        first = owned(await read_block(topic, Range(index, start, start + 1)))
        header = read_header(first)
        record_bytes = (
            len(await self._offload(partial(records_of, header, first))) // header.record_count
        )
        step = max(1, min(_RUN_BYTES // record_bytes, _MAX_RUN_RECORDS))
        runs = [Range(index, at, min(at + step, end)) for at in range(start, end, step)]
        counts = [(run.end_offset - run.start_offset,) * 2 for run in runs]
        if query.filters or query.skip_bad:
            counts = await self._count(topic, runs, query)
        rows = array("q", [kept for _, kept in counts])
        sizes = array("q", [kept * record_bytes for kept in rows])
        return Blocks(step, rows.tobytes(), sizes.tobytes()), end - start - sum(
            had for had, _ in counts
        )

    async def _count(
        self, topic: Topic, blocks: Sequence[Range], query: Query
    ) -> list[tuple[int, int]]:
        key = (topic.id, msgspec.structs.replace(query, columns=None))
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
                    job.append((block, owned(await read_block(topic, block))))
                    job_bytes += len(job[-1][1])
                counted = await self._offload(partial(_count, job, key[1]))
                counts.update(zip([block for block, _ in job], counted, strict=True))
            return [counts[block] for block in blocks]


def _cutting() -> ModuleType:
    from headrace_broker.feed import cutting  # In a thread, since pyarrow is slow to import.

    return cutting


def _count(job: list[tuple[Range, memoryview]], query: Query) -> list[tuple[int, int]]:
    if not query.decode:
        job = [(block, value_at(data, block.start_offset)) for block, data in job]
    counted: list[tuple[int, int]] = _cutting().count(job, query)
    return counted


async def _not_a_table(topic: Topic, index: int, offset: int) -> Refused:
    await read_block(topic, Range(index, offset, offset + 1))  # Says so if it is damaged or gone.
    return Refused(
        Code.INVALID_RECORD,
        f"the record at partition {index}, offset {offset} of {topic.name!r} is not an Arrow "
        'table; if each record is one row, pass decode="json" or decode="msgpack"',
    )
