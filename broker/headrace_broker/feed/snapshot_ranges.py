"""Takes a snapshot's offset range at each partition's leader, and validates it on later reads.

After a failover the same offsets may hold different records, so a snapshot has two more fields:

- `marks` has an `EpochEndOffset` for each partition. Two logs with the same leader epoch at an
  offset agree on everything before it, as in KIP-101. So the check passes after any failover that
  kept the snapshot's records, and fails after one that lost any.
- `seals` has a `CompactionChecksum` for each compacted partition, over the offsets of its committed
  records. Replicas compact independently, so the next leader may have more records in the range, or
  fewer.
"""

import asyncio
import zlib
from array import array
from uuid import UUID

import msgspec
from cachetools import LRUCache

from headrace.connection.feed import BlockRange, CompactionChecksum, EpochEndOffset, Snapshot
from headrace.connection.times import EARLIEST, LATEST, TimeBounds
from headrace_broker.errors import ApiError, Code, SnapshotGone
from headrace_broker.feed.committed import committed_offsets, committed_tables
from headrace_broker.feed.footprints import retained_offset
from headrace_broker.feed.time_ranges import first_segment_since
from headrace_broker.log.partition import Partition, all_durable
from headrace_broker.metadata.leader_router import (
    READING_S,
    LeaderRouter,
    LeaderRpc,
    LedPartitions,
    parts_of,
)
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node

_REMEMBERED_CHECKSUMS = 4096


class _PartitionRange(msgspec.Struct, array_like=True):
    """One partition's share of a snapshot, as its leader reports it."""

    start_offset: int
    end_offset: int
    mark: EpochEndOffset
    seal: CompactionChecksum | None = None


class _Start(msgspec.Struct):
    """Where a new snapshot should start, and the store's revision that has its hold."""

    revision: int
    since_ms: int = EARLIEST
    after_offsets: tuple[int, ...] = ()


_TAKE = LeaderRpc[int, _PartitionRange]("take-spans", int, _PartitionRange, READING_S)
_TAKE_PART = LeaderRpc[_Start, _PartitionRange](
    "take-spans-from", _Start, _PartitionRange, READING_S
)
_EXTEND = LeaderRpc[Snapshot, _PartitionRange]("extend-spans", Snapshot, _PartitionRange)


def check_shape(topic: Topic, snapshot: Snapshot) -> None:
    """Raise `ApiError` unless a snapshot's topic id and partition count fit this topic."""
    if snapshot.topic_id != topic.id:
        earlier = f"an earlier {topic.name!r} that has been deleted"
        raise SnapshotGone(f"the snapshot is of another topic, or of {earlier}")
    count = len(snapshot.ends)
    if snapshot.marks and count > len(topic.partitions):
        cause = f"this broker has yet to hear that {topic.name!r} has {count} partitions"
        raise ApiError(Code.LEADER_NOT_AVAILABLE, cause)
    if len(snapshot.starts) != count or count > len(topic.partitions):
        raise ApiError(Code.INVALID_REQUEST, "a snapshot needs two offsets for each partition")
    if len(snapshot.marks) not in (0, count):
        raise ApiError(Code.INVALID_REQUEST, "a snapshot needs a mark for each partition, or none")


def check_bounds(topic: Topic, each: Partition, snapshot: Snapshot) -> None:
    """Raise `SnapshotGone` unless a partition's log covers the snapshot's range of offsets."""
    start, end = snapshot.starts[each.index], snapshot.ends[each.index]
    if start > end or end > each.last_stable_offset or start < min(end, each.log_start_offset):
        raise SnapshotGone(
            f"the snapshot has offsets {start} to {end} of partition {each.index}, but "
            f"{topic.name!r} now has {each.log_start_offset} to {each.high_watermark}; "
            "to keep data from retention, use a named snapshot"
        )


class SnapshotRanges:
    """Takes snapshots by asking the partitions' leaders, and validates them against local logs.

    A snapshot is returned only once all of its records are durable.
    """

    def __init__(self, node: Node, leaders: LeaderRouter) -> None:
        self._cluster, self._cache = node.cluster, node.cluster.cache
        self._storage = node.storage
        self._offload = node.storage.threads.work
        self._leaders = leaders
        self._scanning = asyncio.Lock()
        self._checksums = LRUCache[tuple[UUID, BlockRange, int], int](_REMEMBERED_CHECKSUMS)
        leaders.register_handler(_TAKE, lambda led, revision: self._take(led, _Start(revision)))
        leaders.register_handler(_TAKE_PART, self._take)
        leaders.register_handler(_EXTEND, self._extend)

    async def take(
        self,
        topic: Topic,
        times: TimeBounds | None,
        after_offsets: tuple[int, ...],
        *,
        revision: int,
    ) -> Snapshot:
        """Return a new snapshot of a topic.

        Each leader first waits for `revision` of the metadata store, so that it has the caller's
        hold.
        """
        if not (times or after_offsets):
            return _joined(topic, await self._leaders.ask(_TAKE, parts_of(topic), revision))
        start = _Start(revision, times.since_ms if times else EARLIEST, after_offsets)
        spans = await self._leaders.ask(_TAKE_PART, parts_of(topic), start)
        snapshot = _joined(topic, spans)
        if times is None and snapshot.starts == snapshot.ends:
            times = TimeBounds()  # Without bounds, a stream takes it that its rows have expired.
        return msgspec.structs.replace(snapshot, times=times)

    async def after(self, topic: Topic, last: Snapshot) -> Snapshot:
        """Return a snapshot of the records that a topic has gained since `last`."""
        check_shape(topic, last)
        return _joined(topic, await self._leaders.ask(_EXTEND, parts_of(topic), last))

    async def _take(self, led: LedPartitions, start: _Start) -> list[_PartitionRange]:
        await self._cache.wait_for_revision(start.revision)
        spans = [_span_of(topic, each.index, _start_of(each, start)) for topic, each in led]
        await all_durable([each for _, each in led], self._storage)
        for (topic, each), span in zip(led, spans, strict=True):
            whole = BlockRange(each.index, span.start_offset, span.end_offset)
            if each.config.compact or each.clean_offset > span.start_offset:
                span.seal = CompactionChecksum(
                    each.index, span.end_offset, await self._checksum(topic, whole)
                )
        return spans

    async def _extend(self, led: LedPartitions, last: Snapshot) -> list[_PartitionRange]:
        spans, grown = [], []
        for topic, each in led:
            start_offset = 0
            if is_known := each.index < len(last.ends):
                self.check_leader_epoch(topic, each.index, last)
                start_offset = last.ends[each.index]
            spans.append(span := _span_of(topic, each.index, start_offset))
            if span.start_offset < span.end_offset:
                grown.append(each)
            elif is_known and last.marks:
                span.mark = last.marks[each.index]
        await all_durable(grown, self._storage)
        return spans

    async def check(self, topic: Topic, partition: Partition, snapshot: Snapshot) -> None:
        """Check that this broker can serve the snapshot's whole range of a partition.

        Raises `SnapshotGone` if the records are lost, or another `ApiError` if a retry may succeed.
        """
        self.check_leader_epoch(topic, partition.index, snapshot)
        check_bounds(topic, partition, snapshot)
        await self.check_compaction(topic, partition.index, snapshot)

    def check_replica(self, topic: Topic, index: int, snapshot: Snapshot) -> None:
        """As `check_leader_epoch`, but also accept an in-sync follower that has the same log."""
        if (partition := topic.replica(index)).is_leader:
            self.check_leader_epoch(topic, index, snapshot)
            return
        self._cluster.check_follower_read(partition)
        mark = snapshot.marks[index] if index < len(snapshot.marks) else None
        if not (
            mark
            and mark.end_offset <= partition.end_offset
            and partition.epoch_at(mark.end_offset - 1) == mark.leader_epoch
            and not (snapshot.seals or partition.config.compact or partition.clean_offset)
        ):
            raise partition.not_leader_error()

    def check_leader_epoch(self, topic: Topic, index: int, snapshot: Snapshot) -> None:
        """Check by leader epoch that a partition still has the log that the snapshot saw."""
        partition = topic.partition(index)
        if index >= len(snapshot.ends):
            raise ApiError(Code.INVALID_REQUEST, f"the snapshot has no partition {index}")
        if snapshot.marks:
            mark = snapshot.marks[index]
            found = partition.epoch_at(mark.end_offset - 1)
            is_same = found == mark.leader_epoch or -1 in (found, mark.leader_epoch)
        else:  # Single brokers of the first release recorded no leader epochs in a snapshot.
            spec = self._cache.topics.get(topic.name)
            mark = EpochEndOffset(snapshot.ends[index], spec.first_epoch if spec else -1)
            is_same = partition.epoch_at(mark.end_offset - 1) <= mark.leader_epoch
        if not is_same or mark.end_offset > partition.end_offset:
            if partition.followers and partition.loss_epoch <= mark.leader_epoch:
                # No election has lost records since, so this broker must be a stale leader.
                raise partition.not_leader_error()
            raise SnapshotGone(
                f"partition {index} of {topic.name!r} has lost records of this snapshot; see "
                "`headrace cluster status`, and take a new snapshot"
            )
        if partition.followers and snapshot.ends[index] > partition.last_stable_offset:
            cause = f"partition {index} of {topic.name!r} has a new leader, which awaits a replica"
            raise ApiError(Code.LEADER_NOT_AVAILABLE, cause)

    async def check_compaction(self, topic: Topic, index: int, snapshot: Snapshot) -> None:
        """Raise `SnapshotGone` if compaction has left other records than the snapshot had."""
        if not snapshot.marks:
            return
        start, end = snapshot.starts[index], snapshot.ends[index]
        is_same = True
        if seal := next((each for each in snapshot.seals if each.partition == index), None):
            sealed = BlockRange(index, start, min(seal.end_offset, end))
            is_same, start = await self._checksum(topic, sealed) == seal.checksum, sealed.end_offset
        if not is_same or start < min(end, topic.partition(index).clean_offset):
            raise SnapshotGone(
                f"compaction has left the leader of partition {index} of {topic.name!r} with other "
                "records than this snapshot has; take a new snapshot"
            )

    async def _checksum(self, topic: Topic, within: BlockRange) -> int:
        """Return the CRC-32 of the offsets of a range's committed records."""
        partition = topic.partition(within.partition)
        start, end = within.start_offset, within.end_offset
        key = (topic.id, within, partition.rewrites)
        if key in self._checksums:
            return self._checksums[key]
        async with self._scanning:  # Every rank asks at once, and one scan serves them all.
            if key not in self._checksums:
                checksum = 0
                if any(summary.plain_records for summary in partition.summaries(start, end)):
                    async for offsets in committed_offsets(topic, within, self._offload):
                        checksum = zlib.crc32(array("q", offsets), checksum)
                else:
                    checksum = zlib.crc32((await committed_tables(partition, start, end)).offsets)
                self._checksums[key] = checksum
            return self._checksums[key]


def _start_of(partition: Partition, start: _Start) -> int:
    """Return where a new snapshot starts.

    With a time, that is where a segment does. Snapshots that were taken at different moments then
    have the same blocks, and share them in the decode cache.
    """
    offset = (
        start.after_offsets[partition.index] if partition.index < len(start.after_offsets) else 0
    )
    if start.since_ms != EARLIEST:
        segment = first_segment_since(partition, start.since_ms)
        offset = max(offset, segment.base_offset if segment else LATEST)
    return max(retained_offset(partition), min(offset, partition.last_stable_offset))


def _span_of(topic: Topic, index: int, start_offset: int) -> _PartitionRange:
    """Return a partition's range from `start_offset` to its last stable offset."""
    partition = topic.partition(index)
    partition.require_caught_up()
    end_offset = marked = partition.last_stable_offset
    if any(summary.irregular for summary in partition.summaries(start_offset, end_offset)):
        # The markers that decided the range's transactions may lie beyond its end, so the leader
        # epoch check must cover them too.
        marked = partition.end_offset
    return _PartitionRange(
        start_offset, end_offset, EpochEndOffset(marked, partition.epoch_at(marked - 1))
    )


def _joined(topic: Topic, spans: list[_PartitionRange]) -> Snapshot:
    return Snapshot(
        topic.id,
        tuple(each.start_offset for each in spans),
        tuple(each.end_offset for each in spans),
        tuple(each.mark for each in spans),
        tuple(each.seal for each in spans if each.seal),
    )
