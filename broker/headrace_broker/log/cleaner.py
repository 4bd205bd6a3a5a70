"""The log cleaner: when to compact each partition, and installing the compacted segments.

The compaction itself is in `compaction.py`, and runs in a child process.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, SyncFailed
from headrace_broker.log import index_file, swap
from headrace_broker.log.compaction import CompactionPass, DamagedSegment, Rewritten, SourceSegment
from headrace_broker.log.logs import LogManager
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Segment
from headrace_broker.tiers.threads import Offload
from headrace_broker.tiers.worker import Worker

log = logging.getLogger(__name__)


def cleanable(partition: Partition, *, now_ms: int) -> list[Segment]:
    """Return the oldest segments that may be compacted, or none if no pass is due."""
    config = partition.config
    # Stop at the first offset that a snapshot holds or a follower needs. Not even later segments
    # may be compacted: dropping a later tombstone would change what those records mean.
    needed_offset = partition.followers.needed_offset if partition.followers else None
    bounds = (partition.last_stable_offset, partition.held_offset, needed_offset)
    limit = min(each for each in bounds if each is not None)

    def is_ready(segment: Segment) -> bool:
        summary, lag_ms = segment.summary, config.min_compaction_lag_ms
        settled = not lag_ms or now_ms - summary.max_timestamp >= lag_ms
        # Wait until the archiver has made an uploaded segment local again.
        settled &= segment.channel.remote is None
        return settled and summary.end_offset <= limit and segment.saved_bytes == summary.size_bytes

    segments = list(takewhile(is_ready, partition.segments[:-1]))
    summaries = [segment.summary for segment in segments]
    dirty = [each for each in summaries if each.clean_offset < each.end_offset]
    total_bytes = sum(each.size_bytes for each in summaries)
    due = (
        sum(each.size_bytes for each in dirty) > config.min_dirty_ratio * total_bytes
        or any(now_ms - each.max_timestamp >= config.max_compaction_lag_ms for each in dirty)
        or any(each.horizon_ms <= now_ms for each in summaries)
    )
    return segments if due else []


class Cleaner:
    """The background task that compacts topics, like Kafka's `LogCleaner`."""

    def __init__(self, logs: LogManager) -> None:
        self._logs = logs
        self._storage = logs.storage

    async def run(self, *, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            async with Worker() as worker:
                await self.clean(worker, now_ms=now_ms())

    async def clean(self, offload: Offload, *, now_ms: int) -> None:
        """Run one compaction pass on each partition for which one is due."""
        for partition in [each for each in self._logs.partitions if each.config.compact]:
            if partition.deleted or partition.has_failed_compaction or self._logs.keeps_all:
                continue
            try:
                if segments := cleanable(partition, now_ms=now_ms):
                    await self._compact(partition, segments, offload, now_ms)
            except (OSError, ApiError) as error:
                if not (partition.deleted or segments[0].channel.dropped):
                    log.error("cannot compact %s (%s)", segments[0].channel.path.parent, error)

    async def _compact(
        self, partition: Partition, segments: Sequence[Segment], offload: Offload, now_ms: int
    ) -> None:
        storage, end_offset = self._storage, segments[-1].summary.end_offset
        dirty_offsets = (
            max(each.base_offset, each.summary.clean_offset)
            for each in segments
            if each.summary.clean_offset < each.summary.end_offset
        )
        work = CompactionPass(
            storage.disk,
            [
                SourceSegment(
                    s.channel.path, s.base_offset, s.summary.end_offset, s.summary.size_bytes
                )
                for s in segments
            ],
            next(dirty_offsets, end_offset),
            partition.aborted(0, end_offset),
            partition.producers.last_batches(),
            partition.config,
            now_ms,
        )
        await storage.flush()  # Sync the segments, and the markers that end their transactions.
        try:
            for rewritten in await self._run(work, partition, offload):
                async with self._logs.segments_lock:
                    was_dropped = segments[-1].channel.dropped
                    if was_dropped or not await self._install(partition, rewritten):
                        break
        finally:
            with suppress(OSError):
                folder = segments[0].channel.path.parent
                await storage.threads.write(partial(swap.discard_drafts, storage.disk, folder))

    async def _run(
        self, work: CompactionPass, partition: Partition, offload: Offload
    ) -> list[Rewritten]:
        folder = work.sources[0].path.parent
        try:
            return await offload(work)
        except OSError:
            raise
        except DamagedSegment as error:
            if error.offset is not None:
                channel = partition.segment_at(error.offset).channel
                self._storage.damage_reports.add(channel, error.offset)
            log.error(
                "%s is not compacted until it is mended or the broker restarts: %s", folder, error
            )
        except Exception:  # A pass writes only drafts, so no failure in it need stop the broker.
            log.exception("%s is not compacted until the broker restarts", folder)
        partition.has_failed_compaction = True
        return []

    async def _install(self, partition: Partition, new: Rewritten) -> bool:
        """Swap a compacted file into the log. Returns False if the log has stopped allowing
        that."""
        storage, end_offset = self._storage, new.summary.end_offset
        successor = partition.channel_id(end_offset)
        # Void the old segments' journal entries first, or recovery would write them over the new
        # file.
        await storage.threads.write(partial(storage.spill.record_compacted, successor))
        held = partition.held_offset is not None and partition.held_offset < end_offset
        if held or partition.deleted or partition.segments[0].base_offset > new.base_offset:
            return False
        if not partition.config.compact:
            return False
        segment = Segment(
            storage, partition.channel_id(new.base_offset), new.summary, None, now_ms()
        )
        segment.saved_bytes, segment.channel.sealed = new.summary.size_bytes, True

        def install() -> None:
            try:
                swap.install(
                    storage.disk, new.path, base_offset=new.base_offset, end_offset=end_offset
                )
            except OSError as error:
                raise SyncFailed(
                    f"cannot install {new.path}: {error.strerror}; check the disk, then start the "
                    "broker again to finish it"
                ) from error
            with suppress(OSError):  # The index file can be rebuilt.
                index_file.write(storage.disk, segment.channel.path, new.index_bytes)

        with partition.replacing(segment):
            await storage.threads.write(install)
        return True
