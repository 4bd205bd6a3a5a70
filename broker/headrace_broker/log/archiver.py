"""Moving sealed segments on to object storage, and removing what is no longer wanted there.

    claim a key -> upload -> write the receipt -> remove the segment's file
    remove the receipt -> delete the objects -> remove the claim

Each step is durable before the next, so a crash leaves at worst objects with a claim and no
receipt. Those are the orphans, whether a crash, retention, a cut or a deleted topic has made them.
`reshaping` is held for the local steps alone, and never while the bucket is asked for anything.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

from headrace.units import MIB
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, warn_seldom
from headrace_broker.log import index_file, remote_metadata, retention
from headrace_broker.log.damage import ANY_EPOCH, DamagedBatch
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import ReadRange, Segment
from headrace_broker.tiers.bucket import BucketError, ObjectMissing, Upload
from headrace_broker.tiers.objects import ObjectTier, RemoteSegment
from headrace_broker.tiers.owned_uploads import channel_of, new_key
from headrace_broker.tiers.owner_token import RENEW_EVERY_MS, OwnerToken
from headrace_broker.tiers.storage import Storage

log = logging.getLogger(__name__)

T = TypeVar("T")

_READ_BYTES = MIB


class Archiver:
    def __init__(
        self,
        storage: Storage,
        tier: ObjectTier,
        partitions: Collection[Partition],
        reshaping: asyncio.Lock,
    ) -> None:
        self._storage = storage
        self._tier = tier
        self._partitions = partitions
        self._reshaping = reshaping
        self._claimed: set[str] = set()
        self._begun: WeakKeyDictionary[Segment, str] = WeakKeyDictionary()
        """The keys of unfinished uploads, so that an outage does not add a claim for each try."""
        self._damaged: WeakSet[Segment] = WeakSet()
        tokens = storage.layout.owner_tokens / tier.claims.identity
        self._token = OwnerToken(storage.disk, tokens, tier.bucket)
        self._token_lock = asyncio.Lock()
        self._renewed_ms: int | None = None

    async def run(self, *, interval_s: float) -> None:
        async def repeat(step: Callable[[], Awaitable[bool]], doing: str) -> None:
            failure = None
            while True:
                try:
                    if await step():
                        continue
                    if failure:
                        log.info("%s works again", doing)
                    failure = None
                except (OSError, ApiError) as error:
                    if failure is None:
                        log.error("%s has failed, and will be tried again: %s", doing, error)
                    failure = error
                await asyncio.sleep(interval_s)

        while True:
            try:
                await self.load()
                break
            except OSError as error:
                warn_seldom(f"cannot use {self._storage.layout.uploads}: {error}")
                await asyncio.sleep(interval_s)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat(self.move, "copying segments to or from object storage"))
            tasks.create_task(repeat(lambda: self.evict(now_ms=now_ms()), "local retention"))
            tasks.create_task(repeat(self.sweep, "deleting from object storage"))
            tasks.create_task(
                repeat(lambda: self.renew(now_ms=now_ms()), "renewing the owner token")
            )

    async def load(self) -> None:
        self._claimed = await self._change(self._tier.claims.load)
        await self._change(self._token.load)

    async def renew(self, *, now_ms: int) -> bool:
        """Write a new owner token if one is due, which makes every earlier clone a copy."""
        last_ms = self._renewed_ms
        if self._claimed and (last_ms is None or abs(now_ms - last_ms) >= RENEW_EVERY_MS):
            async with self._token_lock:
                await self._give_up_claims_if_cloned()
                # A start replaces a token at once. A folder's first token can wait its minute.
                if last_ms is not None or self._token.found:
                    await self._change(self._token.prepare)
                    await self._token.send()
            self._renewed_ms = now_ms
        return False

    async def _give_up_claims_if_cloned(self) -> None:
        if not await self._token.is_current():
            self._claimed.clear()
            await self._change(self._tier.claims.give_up)
            await self._change(self._token.take_new_id)

    async def move(self) -> bool:
        """Upload or bring back one segment of each partition, and say whether there was any."""
        moved = False
        for partition in [each for each in self._partitions if len(each.segments) > 1]:
            if partition.config.is_remote:
                segment, move = self._next_upload(partition), self._upload
            else:
                for each in partition.segments if self._begun else ():
                    self._begun.pop(each, None)
                segment, move = self._next_return(partition), self._bring_back
            if segment:
                with self._about(segment):
                    await move(partition, segment)
                    moved = True
        return moved

    @contextmanager
    def _about(self, segment: Segment) -> Iterator[None]:
        """Keep one segment's trouble from holding up the others."""
        try:
            yield
        except DamagedBatch:
            self._damaged.add(segment)
            log.error("%s is not uploaded, because it is damaged", segment.channel.path)
        except (OSError, ApiError) as error:
            if isinstance(error, BucketError) and not isinstance(error, ObjectMissing):
                raise
            if not segment.channel.dropped:
                warn_seldom(f"cannot move {segment.channel.path} between tiers: {error}")

    def _is_ours(self, segment: Segment) -> bool:
        remote = segment.channel.remote
        return remote is not None and remote.upload.key in self._claimed

    def _next_upload(self, partition: Partition) -> Segment | None:
        if not partition.config.uploads:
            return None
        bounds = {
            "start_offset": partition.log_start_offset,
            "last_stable_offset": partition.last_stable_offset,
        }
        due = retention.uploadable(partition.segments, **bounds)
        # One that came with a copy of a data folder lasts only as long as the original wants it.
        wanted = (each for each in due if not (self._is_ours(each) or each in self._damaged))
        return next(wanted, None)

    def _next_return(self, partition: Partition) -> Segment | None:
        segment = next((s for s in reversed(partition.segments) if s.channel.remote), None)
        room_bytes = self._storage.migrator.backlog.room_bytes
        if segment and segment.channel.is_evicted and room_bytes < 2 * segment.summary.size_bytes:
            warn_seldom(f"the disk has no room to bring back {segment.channel.path}")
            return None
        return segment

    async def _upload(self, partition: Partition, segment: Segment) -> None:
        storage, channel = self._storage, segment.channel
        await storage.flush()  # The migrator's last word on it, and the markers that decided it.
        await segment.index()
        producers = await storage.threads.work(partial(self._producers_after, segment))
        if (key := self._begun.get(segment)) is None:
            await self._change(partial(self._tier.claims.add, key := new_key(channel.id)))
            self._begun[segment] = key
            self._claimed.add(key)
        with self._tier.keeping([key]):
            upload = await self._tier.upload(key, _batches_of(segment))
        if upload.size_bytes != channel.size_bytes:
            raise ObjectMissing(
                f"{upload.size_bytes} of its {channel.size_bytes} bytes are in batches"
            )

        def record() -> None:
            with suppress(FileNotFoundError):  # Without it, a read would first fetch everything.
                storage.disk.sync(channel.path.with_suffix(index_file.SUFFIX))
            made = remote_metadata.RemoteSegmentMetadata(upload, segment.summary, producers)
            remote_metadata.write(storage.disk, channel.path, made)

        async with self._reshaping:
            if partition.config.is_remote and not channel.dropped:
                await self._change(record)
                attach(storage, partition, segment, upload)
            del self._begun[segment]

    def _producers_after(self, segment: Segment) -> bytes:
        disk, path = self._storage.disk, segment.channel.path
        with suppress(ValueError):
            if earlier := remote_metadata.read(disk, path):
                return earlier.producers
        head = index_file.read_head(disk, path)
        if head is None or head.summary != segment.summary:
            raise OSError("its index is not saved yet")
        return head.producers

    async def _bring_back(self, partition: Partition, segment: Segment) -> None:
        storage, channel = self._storage, segment.channel
        assert channel.remote is not None
        if channel.is_evicted:
            async with self._tier.downloaded(channel.remote.upload, channel.path) as draft:
                await storage.threads.work(partial(storage.disk.sync, draft))
                async with self._reshaping:
                    if channel.dropped:
                        return
                    await self._change(partial(storage.disk.rename, draft, channel.path))
                    channel.is_evicted = False
        await self._disown(segment)

    async def _disown(self, segment: Segment) -> None:
        """Go on with a segment's file alone."""
        disk, channel = self._storage.disk, segment.channel
        index = await segment.index()

        def disown() -> None:
            data = index_file.encode(index, self._producers_after(segment))
            index_file.write(disk, channel.path, data)
            disk.sync(channel.path.parent)  # The file's name, before the receipt's goes.
            remote_metadata.remove(disk, channel.path)

        async with self._reshaping:
            if not (channel.dropped or channel.is_evicted):
                await self._change(disown)
                channel.remote = segment.draft = None

    async def evict(self, *, now_ms: int) -> bool:
        """Remove the files that local retention has no more use for."""
        for partition in [each for each in self._partitions if each.config.is_remote]:
            for segment in retention.evictable(partition.segments, partition.config, now_ms=now_ms):
                if self._is_ours(segment):
                    with self._about(segment):
                        await self._evict(segment)
        return False

    async def _evict(self, segment: Segment) -> None:
        channel, remote = segment.channel, segment.channel.remote
        assert remote is not None
        # The upload may be old, and the bucket emptied or exchanged since.
        if not await remote.upload.is_in(self._tier.bucket):
            await self._disown(segment)
            raise ObjectMissing("object storage has lost it, so it will be uploaded again")
        async with self._reshaping:
            # A run that was killed may have left the receipt's name unsynced.
            await self._change(partial(self._storage.disk.sync, channel.path.parent))
            if channel.remote is remote and not channel.dropped:
                channel.is_evicted = True  # First, so that who misses the file knows where to look.
                try:
                    await self._change(partial(self._storage.disk.remove, channel.path))
                except OSError:
                    channel.is_evicted = False
                    raise

    async def sweep(self) -> bool:
        """Delete the orphans."""
        if orphans := self._claimed - self._keys_in_use():
            async with self._token_lock:
                await self._give_up_claims_if_cloned()
        for key in orphans:
            async with self._reshaping:
                is_orphan = await self._change(partial(self._lacks_receipt, key))
            if is_orphan and key in self._claimed and key not in self._tier.kept:
                await self._tier.delete(key)
                await self._change(partial(self._tier.claims.remove, key))
                self._claimed.discard(key)
        return False

    def _keys_in_use(self) -> set[str]:
        remotes = (s.channel.remote for each in self._partitions for s in each.segments)
        begun = (key for segment, key in self._begun.items() if not segment.channel.dropped)
        return {remote.upload.key for remote in remotes if remote} | {*begun, *self._tier.kept}

    def _lacks_receipt(self, key: str) -> bool:
        """Ask the disk, which also knows the partitions that are not open, and make it final."""
        disk, layout = self._storage.disk, self._storage.layout
        path = layout.segment(channel_of(key))
        try:
            if (found := remote_metadata.read(disk, path)) and found.upload.key == key:
                return False
        except ValueError:
            return False
        with suppress(FileNotFoundError):
            disk.sync(path.parent)
        disk.sync(layout.partitions)
        return True

    async def _change(self, change: Callable[[], T]) -> T:
        """Out of the reserve if the disk is full, since these are the steps that free it."""
        return await self._storage.threads.write(partial(self._storage.space.spend, change))


def attach(storage: Storage, partition: Partition, segment: Segment, upload: Upload) -> None:
    """Tell a segment's channel of its upload. Who watches the partition hears when bytes come."""
    segment.channel.remote = RemoteSegment(
        upload, storage.objects, partial(partition.advance_high_watermark, 0)
    )


async def _batches_of(segment: Segment) -> AsyncIterator[memoryview]:
    """As any reader gets them, so that no damage goes where a repair could not reach it."""
    offset, end_offset = segment.base_offset, segment.summary.end_offset
    while offset < end_offset:
        batches = await segment.read(ReadRange(offset, end_offset, _READ_BYTES, ANY_EPOCH))
        offset = batches.end_offset
        yield batches.data
        await asyncio.sleep(0)  # Hot reads never wait.
