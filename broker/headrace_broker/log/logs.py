"""`LogManager`: all of a broker's partition logs, and the background work on them.

A periodic pass (`tidy`) rolls segments, applies retention, expires producers, saves index files and
drops idle indexes from memory.

Invariants:
- Segments are deleted, truncated or replaced only under the `segments_lock` lock.
- Retention records a log's new start in the journal before it removes any file.
- An index file is written only once the bytes that it describes are in the segment file.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar
from uuid import UUID

from headrace_broker.clock import now_ms
from headrace_broker.log import index_file, remote_metadata, retention
from headrace_broker.log.archiver import Archiver
from headrace_broker.log.config import LogConfig
from headrace_broker.log.partition import Partition
from headrace_broker.log.producers import EXPIRY_MS
from headrace_broker.log.recovery import FoundPartition, PartitionId
from headrace_broker.log.segment import Segment
from headrace_broker.log.truncation import truncate_files
from headrace_broker.settings import Settings
from headrace_broker.tiers.storage import Storage, StorageStalled

T = TypeVar("T")
log = logging.getLogger(__name__)

_EXPIRE_EVERY_MS = 10 * 60 * 1000
_PARTITIONS_PER_STEP = 256
"""How many partitions are created or tidied before yielding to the event loop."""
_ROLLS_PER_ROUND = 16
"""How many segments `tidy` rolls before it waits for a spill round. Each roll adds a few syncs to
the round, and other topics' producers wait for that round."""
_REMOVALS_PER_JOB = 16


class LogManager:
    """The owner of a broker's open partitions, like Kafka's `LogManager`."""

    def __init__(self, storage: Storage, found: dict[PartitionId, FoundPartition]) -> None:
        self.storage = storage
        self.partitions: dict[Partition, None] = {}
        self.segments_lock = asyncio.Lock()
        """Held while segments are deleted or replaced, and while their index files are written."""
        self.keeps_all = False
        """Whether retention and compaction are off, because the snapshots' holds are unknown."""
        self.archiver: Archiver | None = None
        if tier := storage.objects:
            self.archiver = Archiver(storage, tier, self.partitions, self.segments_lock)
        self._found = found
        self._prepared: dict[PartitionId, Partition] = {}
        self._removing = asyncio.Lock()
        self._expired_ms = 0
        self._producer_expiry_ms = EXPIRY_MS

    def reconfigure(self, settings: Settings) -> None:
        self._producer_expiry_ms = settings.producer_id_expiry

    async def prepare(self, topic_id: UUID, indexes: range, config: LogConfig, epoch: int) -> None:
        """Create partitions in steps, so that `open` can add thousands without stalling the
        loop."""
        for count, index in enumerate(indexes, 1):
            self._prepared[topic_id, index] = self._make(topic_id, index, config, epoch)
            if count % _PARTITIONS_PER_STEP == 0:
                await asyncio.sleep(0)

    def open(self, topic_id: UUID, index: int, config: LogConfig, leader_epoch: int) -> Partition:
        """Return a partition as recovery found it, or else a new one."""
        prepared = self._prepared.pop((topic_id, index), None)
        partition = prepared or self._make(topic_id, index, config, leader_epoch)
        self.partitions[partition] = None
        return partition

    def _make(self, topic_id: UUID, index: int, config: LogConfig, leader_epoch: int) -> Partition:
        found = self._found.pop((topic_id, index), None)
        partition = Partition(
            self.storage,
            topic_id,
            index,
            config,
            leader_epoch=leader_epoch,
            segments=self._segments_of(found) if found else (),
            producers=found.producers if found else None,
        )
        if found:
            partition.has_gaps = found.has_gaps
            self._attach_uploads(partition, found)
        return partition

    def _segments_of(self, found: FoundPartition) -> list[Segment]:
        segments = []
        for each in found.segments:
            segment = Segment(self.storage, each.id, each.summary, each.index, now_ms())
            segment.saved_bytes = each.saved_bytes
            segment.is_without_tables = each.is_without_tables
            segment.channel.sealed = each.index is None
            segments.append(segment)
        return segments

    def _attach_uploads(self, partition: Partition, found: FoundPartition) -> None:
        for segment, each in zip(partition.segments, found.segments, strict=True):
            if each.upload:
                partition.attach_upload(segment, each.upload)
                segment.channel.is_evicted = each.is_evicted

    async def truncate_to(
        self, partition: Partition, offset: int, *, restart: bool = False
    ) -> None:
        """Remove a follower's batches from `offset` on.

        With `restart`, remove every batch and start the log again at `offset`, like Kafka's
        `truncateFullyAndStartAt`. Truncating within a segment that only object storage has removes
        all of that segment.

        Nothing may append meanwhile, and the call must not be cancelled. Raises `ApiError`, or
        `SyncFailed` if the files cannot be changed.
        """
        async with self.segments_lock:
            await self.storage.spill_all()
            if partition.deleted:
                return
            within = partition.segment_at(offset - 1)
            if not restart and within.channel.is_evicted and offset < within.summary.end_offset:
                offset = min(offset, within.base_offset)
            is_emptied = restart
            restart |= offset <= partition.segments[0].base_offset
            start_offset = 0 if restart else partition.log_start_offset
            partition.truncations += not restart
            found = await truncate_files(self.storage, partition, offset, restart=restart)
            if not partition.deleted:
                if not is_emptied:
                    found.producers.expect_again(partition.producers)
                partition.adopt(self._segments_of(found), found.producers)
                partition.has_gaps = found.has_gaps
                self._attach_uploads(partition, found)
                start_offset = min(start_offset, partition.end_offset)
                partition.log_start_offset = max(partition.log_start_offset, start_offset)
                kept_offset = min(partition.high_watermark, partition.end_offset)
                partition.high_watermark = max(kept_offset, partition.log_start_offset)
                partition.rewrites += 1

    def drop(self, partitions: Sequence[Partition]) -> None:
        """Close the partitions of a deleted topic. `erase` removes their files."""
        for partition in partitions:
            partition.delete()
            del self.partitions[partition]

    async def erase(self, topic_id: UUID, partitions: int) -> None:
        """Remove the files of a topic whose partitions are dropped or were never opened."""
        storage = self.storage
        async with self.segments_lock:
            await storage.threads.write(partial(storage.spill.forget, topic_id))

        def remove(index: int) -> None:
            folder = storage.layout.partition(topic_id, index)
            try:
                storage.disk.remove(folder)
            except FileNotFoundError:  # The cleaner has discarded a draft meanwhile.
                storage.disk.remove(folder)

        await self._remove_each(remove, range(partitions))
        parents = [folder.partitions for folder in storage.layout.folders]
        await storage.threads.work(partial(storage.disk.sync_each, parents))

    async def _remove_each(self, remove: Callable[[T], None], items: Sequence[T]) -> None:
        """Remove dropped segments' files. Raises the last `OSError`, once all have been tried.

        Unlinking many or large files takes seconds, so it stays off the spill thread, and all
        removals share one other thread. After dropping the channels, the caller must wait for one
        job to pass through the spill thread, since a write queued earlier may still touch the
        files.
        """
        failures = []

        def remove_some(start: int) -> None:
            for item in items[start : start + _REMOVALS_PER_JOB]:
                try:
                    remove(item)
                except OSError as error:
                    failures.append(error)

        for start in range(0, len(items), _REMOVALS_PER_JOB):
            async with self._removing:
                await self.storage.threads.work(partial(remove_some, start))
        if failures:
            raise failures[-1]

    async def run(self, *, interval_s: float) -> None:
        """Run `tidy` periodically, and the `Archiver` if there is object storage, until
        cancelled."""
        async with asyncio.TaskGroup() as tasks:
            if self.archiver:
                tasks.create_task(self.archiver.run(interval_s=interval_s))
            await self._tidy_periodically(interval_s)

    async def _tidy_periodically(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            try:
                await self.tidy(now_ms=now_ms())
            except OSError as error:
                log.error("cannot apply retention or save indexes (%s); will try again", error)

    async def tidy(self, *, now_ms: int) -> None:
        """Make one maintenance pass over every partition."""
        self.storage.pool.review()
        await self.storage.migrator.measure()
        if expire := now_ms - self._expired_ms >= min(_EXPIRE_EVERY_MS, self._producer_expiry_ms):
            self._expired_ms = now_ms
        partitions, rolls = list(self.partitions), 0
        for start in range(0, len(partitions), _PARTITIONS_PER_STEP):
            step = [p for p in partitions[start : start + _PARTITIONS_PER_STEP] if not p.deleted]
            for partition in step:
                active = partition.segments[-1]
                if active.channel.dropped:
                    continue  # The partition is being truncated, or has just been deleted.
                unsaved_bytes = active.summary.size_bytes - active.saved_bytes
                if is_due := retention.should_roll(partition, now_ms=now_ms):
                    partition.roll()
                elif unsaved_bytes >= self.storage.tuning.unindexed_bytes and active.draft is None:
                    active.draft_index(partition.producers)
                if expire:
                    partition.producers.expire(now_ms, self._producer_expiry_ms)
                for segment in partition.segments:
                    segment.shed_index()
                if is_due and (rolls := rolls + 1) % _ROLLS_PER_ROUND == 0:
                    with suppress(StorageStalled):
                        await self.storage.flush()
            async with self.segments_lock:
                if not self.keeps_all:
                    await self._apply_retention(step, now_ms)
                await self._save_indexes(step)
            await asyncio.sleep(0)

    async def _apply_retention(self, partitions: Sequence[Partition], now_ms: int) -> None:
        counts = {}
        for p in (each for each in partitions if not each.deleted):
            # A follower deletes only what its leader has deleted, so that it has the whole log if
            # it is elected.
            bounds = (p.last_stable_offset if p.is_leader else 0, p.held_offset)
            if count := retention.deletable(
                p.segments,
                p.config,
                now_ms=now_ms,
                start_offset=p.log_start_offset,
                held_offset=min(each for each in bounds if each is not None),
            ):
                counts[p] = count
                # Advance the start before any await, so that no new snapshot takes these segments.
                p.advance_log_start(p.segments[count].base_offset)
        if not counts:
            return
        # Record the new starts first. Without them, a log whose files are all gone would start
        # again from offset 0, and the journal could bring back pieces of a deleted file.
        log_starts = [partition.segments[count].channel.id for partition, count in counts.items()]
        record = partial(self.storage.spill.record_log_starts, log_starts)
        await self.storage.change(record)
        dropped = [segment for p, count in counts.items() for segment in p.drop_oldest(count)]
        await self.storage.threads.write(lambda: None)  # Wait for any spill in progress to finish.
        await self._remove_each(self._remove_files, dropped)

    def _remove_files(self, segment: Segment) -> None:
        self.storage.disk.remove(segment.channel.path.with_suffix(index_file.SUFFIX))
        self.storage.disk.remove(segment.channel.path)
        self.storage.disk.remove(segment.channel.path.with_suffix(remote_metadata.SUFFIX))

    async def _save_indexes(self, partitions: Sequence[Partition]) -> None:
        for segment in [s for partition in partitions for s in partition.segments if s.draft]:
            draft, channel = segment.draft, segment.channel
            if draft and draft.size_bytes <= channel.spilled_bytes and not channel.dropped:
                write = partial(index_file.write, self.storage.disk, channel.path, draft.data)
                await self.storage.threads.write(write)
                segment.saved_bytes = draft.size_bytes
                if segment.draft is draft:
                    segment.draft = None

    async def checkpoint(self) -> None:
        """Leave nothing for the next start to replay or scan. All data must have been spilled."""
        for partition in self.partitions:
            active = partition.segments[-1]
            if active.summary.size_bytes > active.saved_bytes:
                active.draft_index(partition.producers)
        storage = self.storage
        await storage.change(storage.spill.checkpoint)
        with suppress(OSError):  # Index files only speed up the next start.
            await self._save_indexes(list(self.partitions))
