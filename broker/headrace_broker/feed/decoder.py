"""Decodes blocks of one-row records in the sandbox, once for all ranks, epochs and trainers.

Decoding a block gives a small *report* and the rows as Arrow. Reports are kept in memory, so that a
manifest can be built again without its records, and rows in the `DecodeCache`. Both are keyed by
everything that determines them, and so never go stale. A request that wants a block which another
is decoding waits for that one.

If a child process crashes, the record at fault is found by bisection. It is then rejected like any
other bad record, and the rest of its block is decoded.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from headrace.connection.feed import BlockRange, Decoding, DecodingReport
from headrace.connection.times import TimeWindow
from headrace.units import KIB, MIB
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed import jobs
from headrace_broker.feed.blocks import content_key, read_copy
from headrace_broker.feed.decode_cache import DecodeCache, DecodedBlock
from headrace_broker.metadata.topics import Topic
from headrace_broker.tasks import all_of
from headrace_broker.tiers.sandbox import WORKERS, Sandbox, WorkerCrashed

_JOB_BYTES = 512 * KIB
"""Small blocks are decoded together up to this size, to share a round trip and a file."""
_JOBS = WORKERS + 1
"""One more than there are workers, so that the next job is read while they are all busy."""
_MAX_ROWS_BYTES = 32 * MIB
_MAX_REPORTS_BYTES = 64 * MIB
_REPORT_BYTES = 600
"""About what a remembered report and its key take, besides their contents."""
_MAX_FATAL_RECORDS = 3


class Task(NamedTuple):
    """A block, and which of its records to decode."""

    block: BlockRange
    window: TimeWindow


class _Decoded(NamedTuple):
    report: DecodingReport
    rows: DecodedBlock | None


class _Request:
    """The progress of one call to the decoder."""

    def __init__(
        self, topic: Topic, tasks: Sequence[Task], decoding: Decoding, *, with_rows: bool
    ) -> None:
        self.topic, self.decoding, self.with_rows = topic, decoding, with_rows
        digest = hashlib.sha256(msgspec.msgpack.encode(decoding)).digest()
        self.keys = [(content_key(topic, block), window, digest) for block, window in tasks]
        self.pending: deque[tuple[Hashable, Task]] = deque(zip(self.keys, tasks, strict=True))
        self.found: dict[Hashable, _Decoded] = {}
        self.rows_bytes = 0

    def add(self, key: Hashable, decoded: _Decoded) -> None:
        if self.with_rows and decoded.rows:
            self.rows_bytes += decoded.rows.size_bytes
        self.found[key] = decoded if self.with_rows else decoded._replace(rows=None)

    @property
    def is_done(self) -> bool:
        is_full = self.rows_bytes >= _MAX_ROWS_BYTES and self.keys[0] in self.found
        return is_full or not self.pending


class BlockDecoder:
    """One broker's decoder. Its methods raise `ApiError`."""

    def __init__(self, sandbox: Sandbox, cache: DecodeCache) -> None:
        self.cache = cache
        self.decoded_bytes = 0
        """The size of all the batches that have been decoded."""
        self._sandbox = sandbox
        self._turns = asyncio.Semaphore(_JOBS)
        self._running: dict[Hashable, asyncio.Event] = {}
        self._reports = LRUCache[Hashable, bytes](_MAX_REPORTS_BYTES, _cached_size)

    async def reports(
        self, topic: Topic, tasks: Sequence[Task], decoding: Decoding
    ) -> list[DecodingReport]:
        results = await self._results(_Request(topic, tasks, decoding, with_rows=False))
        return [each.report for each in results]

    async def rows(
        self, topic: Topic, tasks: Sequence[Task], decoding: Decoding
    ) -> list[DecodedBlock]:
        """Return the blocks of the first few tasks, so that a request holds little memory."""
        if decoding.format in ("avro", "protobuf") and not decoding.writers:
            raise ApiError(Code.INVALID_REQUEST, "rows cannot be decoded without their schemas")
        results = await self._results(_Request(topic, tasks, decoding, with_rows=True))
        return [each.rows for each in results if each.rows]

    async def _results(self, request: _Request) -> list[_Decoded]:
        self._take_known(request)
        await all_of(self._work(request) for _ in range(min(_JOBS, len(request.pending))))
        return [request.found[key] for key in takewhile(request.found.__contains__, request.keys)]

    def _take_known(self, request: _Request) -> None:
        """Resolve the pending tasks that need no work, up to the first that does."""
        while not request.is_done:
            key = request.pending[0][0]
            report, rows = (
                self._reports.get(key),
                self.cache.get(key) if request.with_rows else None,
            )
            if report is None or (request.with_rows and rows is None):
                return
            request.pending.popleft()
            request.add(key, _Decoded(msgspec.msgpack.decode(report, type=DecodingReport), rows))

    async def _work(self, request: _Request) -> None:
        """Run jobs for a request until it is done. After a failure, no other job of it starts."""
        try:
            while not request.is_done:
                if running := self._running.get(request.pending[0][0]):
                    await running.wait()
                else:
                    async with self._turns:
                        await self._run_job(request)
                self._take_known(request)
        except BaseException:
            request.pending.clear()
            raise

    async def _run_job(self, request: _Request) -> None:
        """Claim the next few pending tasks, read and decode their blocks, and keep the results."""
        job: dict[Hashable, jobs.Records] = {}
        claimed, job_bytes, ended = [], 0, asyncio.Event()
        try:
            self._take_known(request)
            while not request.is_done and job_bytes < _JOB_BYTES:
                if request.pending[0][0] in self._running:
                    break
                key, (block, window) = request.pending.popleft()
                self._running[key] = ended
                claimed.append(key)
                batches = await read_copy(request.topic, block)
                job[key], job_bytes = jobs.Records(batches, block, window), job_bytes + len(batches)
                self._take_known(request)
            if job:
                await self._decode(request, job)
                self.decoded_bytes += job_bytes
        finally:
            ended.set()
            for key in claimed:
                del self._running[key]

    async def _decode(self, request: _Request, job: dict[Hashable, jobs.Records]) -> None:
        decoding = request.decoding
        try:
            reports, data, spans = await self._sandbox(
                partial(jobs.decode, [*job.values()], decoding)
            )
        except WorkerCrashed:
            job = {key: await self._without_fatal(each, decoding) for key, each in job.items()}
            reports, data, spans = await self._sandbox(
                partial(jobs.decode, [*job.values()], decoding)
            )
        rows = {}
        if data:
            rows = await self.cache.put(request.topic.id, data, dict(zip(job, spans, strict=True)))
        for key, report in zip(job, reports, strict=True):
            self._remember(key, report)
            request.add(key, _Decoded(report, rows.get(key)))

    async def _without_fatal(self, records: jobs.Records, decoding: Decoding) -> jobs.Records:
        """Mark the records of a block that crash the decoder, each on its own."""
        partition, start, end = msgspec.structs.astuple(records.block)

        async def crashes(start: int, end: int) -> bool:
            part = records._replace(block=BlockRange(partition, start, end))
            try:
                await self._sandbox(partial(jobs.decode, [part], decoding))
            except WorkerCrashed:
                return True
            return False

        while await crashes(start, end):
            if len(records.fatal_offsets) == _MAX_FATAL_RECORDS:
                raise ApiError(
                    Code.INVALID_RECORD,
                    f"over {_MAX_FATAL_RECORDS} records of partition {partition}, from offset "
                    f"{records.fatal_offsets[0]} to {end - 1}, crash the decoder; ask for narrower "
                    "types, or leave them out with since or until",
                )
            last = end
            while last - start > 1:
                middle = (start + last) // 2
                start, last = (start, middle) if await crashes(start, middle) else (middle, last)
            if not await crashes(start, last):
                break  # No one record is at fault. The block as a whole is too much.
            records, start = records._replace(fatal_offsets=(*records.fatal_offsets, start)), last
        return records

    def _remember(self, key: Hashable, report: DecodingReport) -> None:
        if key not in self._reports:
            self._reports[key] = msgspec.msgpack.encode(report)


def _cached_size(report: bytes) -> int:
    # `LRUCache` raises for a value that is larger than the whole cache.
    return min(len(report) + _REPORT_BYTES, _MAX_REPORTS_BYTES)
