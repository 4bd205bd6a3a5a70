"""Tiered storage: uploading sealed segments to object storage, and deleting them from it.

This is the job of Kafka's `RemoteLogManager` (KIP-405). Before an upload, the broker *claims* its
key by creating an empty file in the data folder (`tiers/owned_uploads.py`). Only claimed keys are
ever deleted, so brokers can share a bucket.

    upload:  claim a key -> upload -> write the `.remote` file -> remove the segment file
    delete:  remove the `.remote` file -> delete the objects -> remove the claim

Invariants:
- Each step is durable before the next, so a crash leaves at worst an *orphan*: a claimed key with
  no `.remote` file. Retention, truncation and topic deletion leave orphans too, and one sweep
  deletes them all.
- `LogManager.segments_lock` is held for local steps alone, never during a request to the bucket.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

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
    """The background tasks that upload, evict, download and delete a broker's remote segments."""

    def __init__(
        self,
        storage: Storage,
        tier: ObjectTier,
        partitions: Collection[Partition],
        segments_lock: asyncio.Lock,
    ) -> None:
        self._storage = storage
        self._tier = tier
        self._partitions = partitions
        self._segments_lock = segments_lock
        self._claimed: set[str] = set()
        tokens = storage.layout.owner_tokens / tier.owned_uploads.identity
        self._token = OwnerToken(storage.disk, tokens, tier.bucket)
        self._token_lock = asyncio.Lock()
        self._renewed_ms: int | None = None

    async def run(self, *, interval_s: float) -> None:
        """Run until cancelled. Each step repeats at once if it returns True, or else after a
        pause."""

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
        self._claimed = await self._change(self._tier.owned_uploads.load)
        await self._change(self._token.load)

    async def renew(self, *, now_ms: int) -> bool:
        """Write a new owner token to the bucket if one is due.

        Any earlier clone of this data folder's disk then finds that it is not the owner, and gives
        up its claims. See `tiers/owner_token.py`.
        """
        last_ms = self._renewed_ms
        if self._claimed and (last_ms is None or abs(now_ms - last_ms) >= RENEW_EVERY_MS):
            async with self._token_lock:
                await self._give_up_claims_if_cloned()
                # Replace an existing token at start-up. A folder's first can wait one interval.
                if last_ms is not None or self._token.found:
                    await self._change(self._token.prepare)
                    await self._token.send()
            self._renewed_ms = now_ms
        return False

    async def _give_up_claims_if_cloned(self) -> None:
        if not await self._token.is_current():
            self._claimed.clear()
            await self._change(self._tier.owned_uploads.give_up)
            await self._change(self._token.take_new_id)

    async def move(self) -> bool:
        """Move at most one segment of each partition, and say whether any moved.

        A topic with remote storage uploads its segments. A topic without it downloads any that were
        uploaded earlier.
        """
        moved = False
        for partition in [each for each in self._partitions if len(each.segments) > 1]:
            if partition.config.is_remote:
                segment, move = self._next_upload(partition), self._upload
            else:
                for each in partition.segments:
                    each.pending_key = None
                segment, move = self._next_download(partition), self._bring_back
            if segment:
                with self._isolating_errors(segment):
                    await move(partition, segment)
                    moved = True
        return moved

    @contextmanager
    def _isolating_errors(self, segment: Segment) -> Iterator[None]:
        """Log an error that concerns one segment, so that it does not hold up the others."""
        try:
            yield
        except DamagedBatch:
            segment.is_unfit_to_upload = True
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
        # A segment that a copied data folder inherited is uploaded again under a key of its own,
        # since the original folder may delete those objects at any time.
        wanted = (each for each in due if not (self._is_ours(each) or each.is_unfit_to_upload))
        return next(wanted, None)

    def _next_download(self, partition: Partition) -> Segment | None:
        segment = next((s for s in reversed(partition.segments) if s.channel.remote), None)
        room_bytes = self._storage.backlog.room_bytes
        if segment and segment.channel.is_evicted and room_bytes < 2 * segment.summary.size_bytes:
            warn_seldom(f"the disk has no room to bring back {segment.channel.path}")
            return None
        return segment

    async def _upload(self, partition: Partition, segment: Segment) -> None:
        storage, channel = self._storage, segment.channel
        # Let the migrator finish with the segment, and sync the markers that end its transactions.
        await storage.flush()
        await segment.index()
        producers = await storage.threads.work(partial(_producers_after, segment))
        if (key := segment.pending_key) is None:
            await self._change(partial(self._tier.owned_uploads.add, key := new_key(channel.id)))
            segment.pending_key = key
            self._claimed.add(key)
        with self._tier.keeping([key]):
            upload = await self._tier.upload(key, _batches_of(segment))
        if upload.size_bytes != channel.size_bytes:
            raise ObjectMissing(
                f"{upload.size_bytes} of its {channel.size_bytes} bytes are in batches"
            )

        def record() -> None:
            # Without the index file, a read would have to download the whole segment to rebuild it.
            with suppress(FileNotFoundError):
                storage.disk.sync(channel.path.with_suffix(index_file.SUFFIX))
            made = remote_metadata.RemoteSegmentMetadata(upload, segment.summary, producers)
            remote_metadata.write(storage.disk, channel.path, made)

        async with self._segments_lock:
            if partition.config.is_remote and not channel.dropped:
                await self._change(record)
                attach(storage, partition, segment, upload)
            segment.pending_key = None

    async def _bring_back(self, partition: Partition, segment: Segment) -> None:
        storage, channel = self._storage, segment.channel
        assert channel.remote is not None
        if channel.is_evicted:
            async with self._tier.downloaded(channel.remote.upload, channel.path) as draft:
                await storage.threads.work(partial(storage.disk.sync, draft))
                async with self._segments_lock:
                    if channel.dropped:
                        return
                    await self._change(partial(storage.disk.rename, draft, channel.path))
                    channel.is_evicted = False
        await self._make_local_only(segment)

    async def _make_local_only(self, segment: Segment) -> None:
        """Remove a segment's `.remote` file, leaving the local file as its only copy."""
        disk, channel = self._storage.disk, segment.channel
        index = await segment.index()

        def remove_remote_metadata() -> None:
            data = index_file.encode(index, _producers_after(segment))
            index_file.write(disk, channel.path, data)
            # Make the segment file's directory entry durable before the `.remote` file goes.
            disk.sync(channel.path.parent)
            remote_metadata.remove(disk, channel.path)

        async with self._segments_lock:
            if not (channel.dropped or channel.is_evicted):
                await self._change(remove_remote_metadata)
                channel.remote = segment.draft = None

    async def evict(self, *, now_ms: int) -> bool:
        """Remove the local files of uploaded segments that are past local retention."""
        for partition in [each for each in self._partitions if each.config.is_remote]:
            for segment in retention.evictable(partition.segments, partition.config, now_ms=now_ms):
                if self._is_ours(segment):
                    with self._isolating_errors(segment):
                        await self._evict(segment)
        return False

    async def _evict(self, segment: Segment) -> None:
        channel, remote = segment.channel, segment.channel.remote
        assert remote is not None
        # Check the upload first: the bucket may have been emptied or replaced since.
        if not await remote.upload.is_in(self._tier.bucket):
            await self._make_local_only(segment)
            raise ObjectMissing("object storage has lost it, so it will be uploaded again")
        async with self._segments_lock:
            # A killed run may have left the `.remote` file's directory entry unsynced.
            await self._change(partial(self._storage.disk.sync, channel.path.parent))
            if channel.remote is remote and not channel.dropped:
                # Set this first, so that a reader who finds no file turns to object storage.
                channel.is_evicted = True
                try:
                    await self._change(partial(self._storage.disk.remove, channel.path))
                except OSError:
                    channel.is_evicted = False
                    raise

    async def sweep(self) -> bool:
        """Delete the objects and claims of orphans: claimed keys that no segment uses."""
        if orphans := self._claimed - self._keys_in_use():
            async with self._token_lock:
                await self._give_up_claims_if_cloned()
        for key in orphans:
            async with self._segments_lock:
                is_orphan = await self._change(partial(self._lacks_remote_metadata, key))
            if is_orphan and key in self._claimed and key not in self._tier.kept:
                await self._tier.delete(key)
                await self._change(partial(self._tier.owned_uploads.remove, key))
                self._claimed.discard(key)
        return False

    def _keys_in_use(self) -> set[str]:
        segments = [segment for each in self._partitions for segment in each.segments]
        remotes = (each.channel.remote for each in segments)
        begun = (each.pending_key for each in segments if each.pending_key)
        return {remote.upload.key for remote in remotes if remote} | {*begun, *self._tier.kept}

    def _lacks_remote_metadata(self, key: str) -> bool:
        """Say whether no `.remote` file names a key, and if none does, make its absence durable.

        The check reads the disk, which also has the partitions that are not open.
        """
        disk, layout = self._storage.disk, self._storage.layout
        path = layout.segment(channel_of(key))
        try:
            if (found := remote_metadata.read(disk, path)) and found.upload.key == key:
                return False
        except ValueError:
            return False
        with suppress(FileNotFoundError):
            disk.sync(path.parent)
        disk.sync(path.parent.parent)
        return True

    async def _change(self, change: Callable[[], T]) -> T:
        """Run a change on the spill thread. It may use the disk's reserve, since these steps are
        what frees a full disk."""
        return await self._storage.threads.write(partial(self._storage.space.spend, change))


def attach(storage: Storage, partition: Partition, segment: Segment, upload: Upload) -> None:
    """Link a segment to its upload, and wake the partition's watchers whenever bytes arrive."""
    segment.channel.remote = RemoteSegment(
        upload, storage.objects, partial(partition.advance_high_watermark, 0)
    )


async def _batches_of(segment: Segment) -> AsyncIterator[memoryview]:
    """Yield a segment's batches by the ordinary read path, which verifies their checksums.

    Damage must not be uploaded, since a repair cannot reach it in the bucket.
    """
    offset, end_offset = segment.base_offset, segment.summary.end_offset
    while offset < end_offset:
        batches = await segment.read(ReadRange(offset, end_offset, _READ_BYTES, ANY_EPOCH))
        offset = batches.end_offset
        yield batches.data
        # Yield to the event loop, which a read from the hot tier never does.
        await asyncio.sleep(0)


def _producers_after(segment: Segment) -> bytes:
    if (producers := segment.saved_producers()) is None:
        raise OSError("its index is not saved yet")
    return producers
