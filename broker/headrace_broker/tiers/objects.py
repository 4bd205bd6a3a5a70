"""The object tier: a bucket, the claims on it, and reads from it that nobody has to wait for.

Waiting for the bucket takes no thread and no lock. A reader waits only briefly for one that is
known to be failing, since meanwhile it holds a turn that others need.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from headrace.checksum import crc32c
from headrace.folder_identity import identity_of
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError
from headrace_broker.settings import Settings
from headrace_broker.tiers.background_jobs import BackgroundJob, BackgroundJobs
from headrace_broker.tiers.bucket import (
    Bucket,
    BucketError,
    ObjectMissing,
    Upload,
    joined,
    part_name,
)
from headrace_broker.tiers.chunks import Chunks, Name
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.layout import FolderLayout, draft_path
from headrace_broker.tiers.owned_uploads import OwnedUploads
from headrace_broker.tiers.threads import IoThreads
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

log = logging.getLogger(__name__)

PATIENCE_S = 10.0
_FAILING_PATIENCE_S = 0.25
_OVERDUE_S = 2.0
"""From then on, a reader that does not wait is given an error, so that it backs off."""
_PUTS_AT_ONCE = 4
_TURNS = 16
_MAX_AHEAD_CHUNKS = 16
_SHED_EVERY_S = 10.0


class FetchPending(Exception):
    """The bytes are on their way, and may be too long in coming to wait for."""


class ObjectTier:
    def __init__(
        self,
        bucket: Bucket,
        claims: OwnedUploads,
        disk: Disk,
        threads: IoThreads,
        *,
        cache_bytes: int,
        tuning: Tuning = DEFAULT_TUNING,
    ) -> None:
        self._part_bytes = tuning.object_part_bytes
        self.bucket = bucket
        self.claims = claims
        self.disk = disk
        self.threads = threads
        self.chunks = Chunks(cache_bytes, chunk_bytes=tuning.object_chunk_bytes)
        self.background_jobs = BackgroundJobs()
        self.is_failing = False
        self.kept: Counter[str] = Counter()
        """The keys that must outlast their segments."""
        self.turns = asyncio.Semaphore(_TURNS)
        """For making an answer from objects, so that it takes no turn from the other tiers."""
        self.scanning = asyncio.Lock()
        """So that the disk needs room for only one borrowed file."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.background_jobs.run())
            while True:
                await asyncio.sleep(_SHED_EVERY_S)
                self.chunks.shed(monotonic())

    @contextmanager
    def keeping(self, keys: Iterable[str]) -> Iterator[None]:
        counted = Counter(keys)
        self.kept += counted
        try:
            yield
        finally:
            self.kept -= counted

    async def upload(self, key: str, source: AsyncIterator[memoryview]) -> Upload:
        """Each view is copied at once. Raises `BucketError`, or what the source raises."""
        checksums: list[int] = []
        puts: list[asyncio.Task[None]] = []
        size_bytes = 0
        try:
            async for part in _parts(source, self._part_bytes):
                name = part_name(key, len(checksums))
                puts.append(asyncio.create_task(self.bucket.put(name, part)))
                checksums.append(crc32c(part))
                size_bytes += len(part)
                if len(puts) == _PUTS_AT_ONCE:
                    await puts.pop(0)
            await asyncio.gather(*puts)
        except asyncio.CancelledError:
            for put in puts:
                put.cancel()
            raise
        finally:  # A put that was given up could land after its key was swept.
            await asyncio.gather(*puts, return_exceptions=True)
        return Upload(key, size_bytes, self._part_bytes, tuple(checksums))

    @asynccontextmanager
    async def downloaded(self, upload: Upload, beside: Path) -> AsyncIterator[Path]:
        """Yield a draft with all of an upload, not yet synced. Raises `OSError`."""
        draft = draft_path(beside)
        try:
            for number in range(len(upload.checksums)):
                data = await upload.read_part(self.bucket, number)
                position = number * upload.part_bytes
                await self.threads.work(partial(self.disk.write, draft, position, [data]))
            yield draft
        finally:
            with suppress(OSError):
                await self.threads.work(partial(self.disk.remove, draft))

    async def delete(self, key: str) -> None:
        if names := list(await self.bucket.sizes(key)):
            await self.bucket.delete(names)

    @asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_FAILING_PATIENCE_S if self.is_failing else PATIENCE_S):
                yield
        except TimeoutError:
            self.is_failing = True
            raise _too_slow() from None


class RemoteSegment:
    """One channel's bytes in the object tier. Its methods raise `BucketError`."""

    def __init__(
        self, upload: Upload, tier: ObjectTier | None, on_arrival: Callable[[], None]
    ) -> None:
        self.upload = upload
        self.on_arrival = on_arrival
        """Called when what raised `FetchPending` is worth trying again."""
        self._given_tier = tier
        self._ahead = 0
        """In chunks. It doubles with each that is read in order."""

    @property
    def _tier(self) -> ObjectTier:
        if self._given_tier is None:
            raise BucketError("the segment is in object storage, and object_store is not set")
        return self._given_tier

    @property
    def _chunk_bytes(self) -> int:
        return self._tier.chunks.chunk_bytes

    def fits(self, size_bytes: int) -> bool:
        """Say whether so much at once may go through the cache."""
        return size_bytes <= self._tier.chunks.limit * self._chunk_bytes // 3

    def read_now(self, position: int, size_bytes: int) -> memoryview:
        """Raises `FetchPending`."""
        names = self._names(position, size_bytes)
        if (data := self._take(names, position, size_bytes)) is None:
            _not_yet(self._ask(names) or ())
        return data

    async def read(self, position: int, size_bytes: int) -> memoryview:
        tier, names = self._tier, self._names(position, size_bytes)
        async with tier.patience():
            while (data := self._take(names, position, size_bytes)) is None:
                if not self.fits(size_bytes) or (background_jobs := self._ask(names)) is None:
                    return await self._get(position, size_bytes)
                for background_job in background_jobs:
                    await _outcome(background_job)
        return data

    def send_for(self, position: int, size_bytes: int) -> None:
        if self._given_tier:
            self._ask(self._names(position, size_bytes), ahead=True)

    def forget(self) -> None:
        self._tier.chunks.forget(self.upload.key)

    def meanwhile(self, job: Callable[[], Awaitable[object]]) -> NoReturn:
        """Start a job that a read needs first, and raise `FetchPending`."""
        _not_yet([self._tier.background_jobs.start((self, "first"), job, self.on_arrival)])

    async def scan(self, use: Callable[[Path], None], beside: Path) -> None:
        """Call `use` in a thread, on a file of all the bytes, even if this gives up waiting."""
        tier = self._tier

        async def scan() -> None:
            async with tier.scanning, tier.downloaded(self.upload, beside) as draft:
                await tier.threads.work(partial(use, draft))

        async with tier.patience():
            await _outcome(tier.background_jobs.start((self, "scan"), scan, self.on_arrival))

    def _names(self, position: int, size_bytes: int) -> list[Name]:
        last = (min(position + size_bytes, self.upload.size_bytes) - 1) // self._chunk_bytes
        return [
            (self.upload.key, number) for number in range(position // self._chunk_bytes, last + 1)
        ]

    def _take(self, names: list[Name], position: int, size_bytes: int) -> memoryview | None:
        if (found := self._tier.chunks.take(names, monotonic())) is None:
            return None
        self._read_ahead(names)
        start = position % self._chunk_bytes
        found[-1] = found[-1][: start + size_bytes - (len(found) - 1) * self._chunk_bytes]
        found[0] = found[0][start:]
        return joined(found)

    def _read_ahead(self, names: list[Name]) -> None:
        (key, first), (_, last) = names[0], names[-1]
        in_order = first == 0 or self._tier.chunks.has((key, first - 1))
        self._ahead = min(2 * self._ahead or 1, _MAX_AHEAD_CHUNKS) if in_order else 0
        for name in self._names((last + 1) * self._chunk_bytes, self._ahead * self._chunk_bytes):
            if self._ask([name], ahead=True) is None:
                break

    def _ask(self, names: list[Name], *, ahead: bool = False) -> list[BackgroundJob] | None:
        """Return what fetches those that have not arrived, unless there is no room for them."""
        tier = self._tier
        if not tier.chunks.reserve(names, monotonic(), ahead=ahead):
            return None
        background_jobs = []
        for name in (name for name in names if not tier.chunks.has(name)):
            background_jobs.append(
                tier.background_jobs.start(name, partial(self._fetch, name), self.on_arrival)
            )
            if background_jobs[-1].ended.is_set():  # It has only just failed.
                tier.chunks.give_up(name)
        return background_jobs

    async def _fetch(self, name: Name) -> None:
        try:
            data = await self._get(name[1] * self._chunk_bytes, self._chunk_bytes)
        except BucketError:
            self._tier.chunks.give_up(name)
            raise
        self._tier.chunks.arrived(name, data, monotonic())

    async def _get(self, position: int, size_bytes: int) -> memoryview:
        tier = self._tier
        try:
            data = await self.upload.read(tier.bucket, position, size_bytes)
        except BucketError as error:
            tier.is_failing = not isinstance(error, ObjectMissing)
            raise
        tier.is_failing = False
        return data


def open_objects(settings: Settings, disk: Disk, threads: IoThreads) -> ObjectTier | None:
    """Return the tier that the settings ask for, if any, without a word to the bucket."""
    if settings.object_store is None:
        return None
    from headrace_broker.tiers.s3 import S3Bucket  # Here, so that no other broker pays for it.

    disk.make_folder(folder := FolderLayout(settings.data_dir).uploads)
    claims = OwnedUploads(disk, folder / identity_of(folder))
    log.info("object tier: %s at %s", settings.object_store, settings.object_endpoint or "AWS")
    return ObjectTier(S3Bucket(settings), claims, disk, threads, cache_bytes=settings.object_cache)


async def _parts(source: AsyncIterator[memoryview], part_bytes: int) -> AsyncIterator[bytes]:
    pieces: list[memoryview] = []
    room = part_bytes
    async for data in source:
        rest = memoryview(bytes(data))
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, rest, room = [], rest[room:], part_bytes
        pieces.append(rest)
        room -= len(rest)
    if room < part_bytes:
        yield b"".join(pieces)


async def _outcome(background_job: BackgroundJob) -> None:
    await background_job.ended.wait()
    _raise_failure(background_job)


def _raise_failure(background_job: BackgroundJob) -> None:
    if isinstance(background_job.failure, ApiError):
        raise ApiError(background_job.failure.code, str(background_job.failure))
    if background_job.failure:
        raise BucketError(str(background_job.failure))


def _not_yet(background_jobs: Iterable[BackgroundJob]) -> NoReturn:
    for background_job in background_jobs:
        _raise_failure(background_job)
        if monotonic() - background_job.started_at > _OVERDUE_S:
            raise _too_slow()
    raise FetchPending


def _too_slow() -> BucketError:
    return BucketError("it is too slow to answer")
