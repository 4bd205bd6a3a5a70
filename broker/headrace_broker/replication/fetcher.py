"""A follower's side of its session with one leader.

Once `drop` has returned, nothing more is appended to that partition or acknowledged for it.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from headrace.checksum import crc32c
from headrace.records.batch import Header, split_batches
from headrace.records.kernel import select_batches
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, warn_seldom
from headrace_broker.log.config import NEVER
from headrace_broker.log.partition import Partition
from headrace_broker.log.scan import tables_in
from headrace_broker.log.validation import TableRecordInfo
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.net.peer_connection import PeerConnection, PeerUnavailable
from headrace_broker.replication.messages import (
    REPLICATION_STREAM,
    SILENCE_S,
    FetchError,
    FetchPartition,
    PartitionData,
    PartitionError,
    ReplicaFetchRequest,
    ReplicaFetchResponse,
)
from headrace_broker.tiers.storage import Storage

_ANSWER = msgspec.msgpack.Decoder(ReplicaFetchResponse)
_RETRY_S = 0.1
_FOLLOW_AGAIN_S = 0.02
_MAX_FOLLOW_AGAIN_S = 1.0

Cut = Callable[[Partition, int, bool], None]
"""Takes a partition from its fetcher, and shortens it to an offset or restarts it there."""
_Batch = tuple[Header, memoryview, Sequence[TableRecordInfo]]


@dataclass(eq=False)
class FollowerReplica:
    partition: Partition
    leader: int
    leader_epoch: int
    rewrites: int = -1
    began_empty: bool = False
    """Whether all that it has came from this leader."""
    slot: int | None = None
    retry_at: float = 0
    pause_s: float = _FOLLOW_AGAIN_S


class ReplicaFetcher:
    def __init__(self, leader: int, cluster: Cluster, storage: Storage, truncate_to: Cut) -> None:
        self._leader = leader
        self._cluster = cluster
        self._storage = storage
        self._truncate = truncate_to
        self._unnamed: dict[FollowerReplica, None] = {}
        self._named: dict[int, FollowerReplica] = {}
        self._dropped: list[int] = []
        self._slots = count()
        self._has_work = asyncio.Event()

    def keep(self, copy: FollowerReplica) -> None:
        if copy.slot is None:
            self._unnamed[copy] = None
            self._has_work.set()

    def drop(self, copy: FollowerReplica) -> None:
        self._unnamed.pop(copy, None)
        if copy.slot is not None:
            del self._named[copy.slot]
            self._dropped.append(copy.slot)
            copy.slot = None

    async def run(self) -> None:
        while True:
            self._has_work.clear()
            if not self._unnamed:
                await self._has_work.wait()
            try:
                with closing(
                    await self._cluster.peers.open_stream(self._leader, REPLICATION_STREAM)
                ) as line:
                    await self._serve_stream(line)
            except ApiError as refusal:
                warn_seldom(f"cannot copy from broker {self._leader}: {refusal}")
                await asyncio.sleep(_RETRY_S)
            for copy in list(self._named.values()):
                self.drop(copy)
                self.keep(copy)
            self._dropped.clear()

    async def _serve_stream(self, line: PeerConnection) -> None:
        grown: list[FollowerReplica] = []
        while self._named or self._unnamed:
            due = [each for each in self._unnamed if each.retry_at <= monotonic()]
            await self._make_durable([*grown, *due])
            follows = [self._name(each) for each in due if each in self._unnamed]
            stored = [(c.slot, c.partition.end_offset) for c in grown if c.slot is not None]
            dropped, self._dropped = self._dropped, []
            line.send(ReplicaFetchRequest(self._cluster.lease.epoch, follows, stored, dropped))
            answer, body = await line.receive(_ANSWER, SILENCE_S)
            grown = []
            # First, since a replica with a full disk can append nothing until it has deleted.
            for run in answer.runs:
                if copy := self._named.get(run.slot):
                    _raise_start(copy, run)
            for run in answer.runs:
                data, body = body[: run.size_bytes], body[run.size_bytes :]
                if (copy := self._named.get(run.slot)) and await self._take(copy, run, data):
                    grown.append(copy)
            for error in answer.errors:
                if copy := self._named.get(error.slot):
                    self._handle_error(copy, error)

    async def _make_durable(self, copies: Sequence[FollowerReplica]) -> None:
        for partition in (copy.partition for copy in copies):
            if not (partition.config.acks_hot or partition.is_durable(partition.end_offset)):
                await self._storage.flush()
                return

    def _name(self, copy: FollowerReplica) -> FetchPartition:
        del self._unnamed[copy]
        copy.slot, partition = next(self._slots), copy.partition
        self._named[copy.slot] = copy
        copy.began_empty |= partition.segments[0].base_offset == partition.end_offset
        place = (partition.topic_id, partition.index, copy.leader_epoch)
        return FetchPartition(
            copy.slot, *place, partition.end_offset, partition.last_epoch, copy.rewrites
        )

    async def _take(self, copy: FollowerReplica, run: PartitionData, data: memoryview) -> bool:
        """Say whether the leader now waits to hear how much was stored."""
        partition = copy.partition
        if data:
            batches: deque[_Batch] = deque((h, batch, ()) for h, batch in split_batches(data))
            if not _go_on_from(batches, copy, run):
                self._truncate(partition, 0, True)
                return False
            self._require_intact(copy, data)
            if run.may_have_tables:
                batches = await self._storage.threads.work(partial(_with_tables, batches))
            await self._storage.with_room(partial(self._append, copy, batches))
            copy.pause_s = _FOLLOW_AGAIN_S
        if copy.slot is not None:
            partition.advance_high_watermark(min(run.high_watermark, partition.end_offset))
            _raise_start(copy, run)
        return bool(data)

    def _require_intact(self, copy: FollowerReplica, data: memoryview) -> None:
        offset = copy.partition.end_offset
        try:
            found = select_batches(
                data, offset, offset, NEVER, len(data), copy.leader_epoch, crc32c
            )
        except ValueError:
            found = (0, 0, 0)
        if found[1] != len(data):
            raise PeerUnavailable("a batch was damaged on its way")

    @staticmethod
    def _append(copy: FollowerReplica, batches: deque[_Batch]) -> None:
        while batches and copy.slot is not None and not copy.partition.deleted:
            copy.partition.append_copy(*batches[0])
            batches.popleft()

    def _handle_error(self, copy: FollowerReplica, error: PartitionError) -> None:
        partition = copy.partition
        if error.code is FetchError.DIVERGING_EPOCH:
            own_offset = partition.end_of_epoch(error.epoch)[1]
            self._truncate(partition, min(error.offset, own_offset), False)
            return
        if error.code is FetchError.OFFSET_OUT_OF_RANGE:
            copy.rewrites = error.rewrites
            self._truncate(partition, error.offset, True)
            return
        self.drop(copy)
        copy.retry_at = monotonic() + copy.pause_s
        copy.pause_s = min(2 * copy.pause_s, _MAX_FOLLOW_AGAIN_S)
        self.keep(copy)


def _raise_start(copy: FollowerReplica, run: PartitionData) -> None:
    partition = copy.partition
    start_offset = min(run.start_offset, partition.high_watermark)
    partition.log_start_offset = max(partition.log_start_offset, start_offset)


def _go_on_from(batches: deque[_Batch], copy: FollowerReplica, run: PartitionData) -> bool:
    """Say no if compaction has removed what may be a marker or a tombstone for what is here.

    A leader knows only of its own passes, and may have copied the result of another's.
    """
    end_offset = copy.partition.end_offset
    if batches[0][0].base_offset != end_offset:
        return False
    if copy.began_empty or end_offset >= run.high_watermark:
        return True
    return all(header.record_count > header.last_offset_delta for header, _, _ in batches)


def _with_tables(batches: deque[_Batch]) -> deque[_Batch]:
    return deque((header, batch, tables_in(header, batch)) for header, batch, _ in batches)
