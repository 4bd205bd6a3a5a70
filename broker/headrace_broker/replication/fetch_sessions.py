"""A leader's side of one follower's session."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from headrace.units import MIB
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.net.peer_connection import PeerConnection
from headrace_broker.replication.isr_tracker import IsrTracker
from headrace_broker.replication.messages import (
    MAX_WAIT_S,
    SILENCE_S,
    FetchError,
    FetchPartition,
    PartitionData,
    PartitionError,
    ReplicaFetchRequest,
    ReplicaFetchResponse,
)

_PULL = msgspec.msgpack.Decoder(ReplicaFetchRequest)
_ANSWER_BYTES = 4 * MIB
_RUN_BYTES = 2 * MIB
_RESTLESS_S = 1.0
_RESTLESS_WAIT_S = 0.01


class SessionPartition:
    """One partition's slot."""

    def __init__(
        self, session: "ReplicaFetchSession", followers: IsrTracker, follow: FetchPartition
    ) -> None:
        self.session = session
        self.node_id = session.node_id
        self.followers = followers
        self.slot = follow.slot
        self.end_offset = follow.end_offset
        self.offered_offset = followers.partition.end_offset
        self.has_kept_up = False
        self.rewrites = follow.rewrites

    @property
    def heard_at(self) -> float:
        return self.session.heard_at

    @property
    def is_current(self) -> bool:
        return self.session.is_current

    @property
    def may_join(self) -> bool:
        is_waiting = self.end_offset == self.followers.partition.end_offset
        is_asking = monotonic() - self.heard_at < 2 * MAX_WAIT_S
        return (self.has_kept_up or is_waiting) and is_asking and self.is_current

    def has_more(self) -> None:
        self.session.hungry[self] = None
        self.session.wake()

    def has_news(self) -> None:
        self.session.uninformed[self] = None

    def restart(self) -> PartitionError | None:
        """Tell it to start again, if what it needs next is no longer as it was written.

        Compaction drops markers and tombstones, so half of an old log and half of a new is neither.
        """
        partition = self.followers.partition
        if self.rewrites != partition.rewrites and self.end_offset >= partition.clean_offset:
            self.rewrites = partition.rewrites
        first_offset = partition.segments[0].base_offset
        if self.rewrites == partition.rewrites and self.end_offset >= first_offset:
            return None
        return PartitionError(
            self.slot, FetchError.OFFSET_OUT_OF_RANGE, first_offset, rewrites=partition.rewrites
        )


class ReplicaFetchSession:
    def __init__(
        self,
        line: PeerConnection,
        led: Callable[[TopicIdPartition], IsrTracker | None],
        is_live: Callable[[int, int], bool],
    ) -> None:
        """`is_live` takes a broker's id and epoch."""
        assert line.node_id is not None
        self.node_id = line.node_id
        self.broker_epoch = 0
        self.heard_at = monotonic()
        self.hungry: dict[SessionPartition, None] = {}
        self.uninformed: dict[SessionPartition, None] = {}
        self._line = line
        self._led = led
        self._is_live = is_live
        self._cursors: dict[int, SessionPartition] = {}
        self._errors: list[PartitionError] = []
        self._waiter: asyncio.Future[None] | None = None
        self._restless_until = 0.0

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def expect_follows(self) -> None:
        """Answer at once for a while, since the follower can name partitions only in its turn."""
        self._restless_until = monotonic() + _RESTLESS_S
        self.wake()

    async def run(self) -> None:
        """Raises `Broken`."""
        try:
            while True:
                pull, _ = await self._line.receive(_PULL, SILENCE_S)
                self._note_position(pull)
                if not (self.hungry or self._errors):
                    await self._wait()
                runs, body = await self._gather()
                errors, self._errors = self._errors, []
                self._line.send(ReplicaFetchResponse(runs, errors), body)
        finally:
            for slot in list(self._cursors):
                self._drop(slot)

    def _note_position(self, pull: ReplicaFetchRequest) -> None:
        self.heard_at, self.broker_epoch = monotonic(), pull.broker_epoch
        for slot in pull.dropped:
            self._drop(slot)
        for slot, end_offset in pull.stored:
            if cursor := self._cursors.get(slot):
                cursor.end_offset = end_offset
                self._go_on(cursor)
        for follow in pull.follows:
            if error := self._admit(follow):
                self._errors.append(error)

    def _admit(self, follow: FetchPartition) -> PartitionError | None:
        followers = self._led((follow.topic_id, follow.index))
        if followers is None or followers.epoch != follow.leader_epoch:
            return PartitionError(follow.slot, FetchError.RETRY)
        partition = followers.partition
        if follow.last_epoch >= 0:
            epoch, end_offset = partition.end_of_epoch(follow.last_epoch)
            if end_offset < follow.end_offset or -1 < epoch < follow.last_epoch:
                return PartitionError(follow.slot, FetchError.DIVERGING_EPOCH, end_offset, epoch)
        elif follow.end_offset > partition.end_offset:
            return PartitionError(
                follow.slot, FetchError.OFFSET_OUT_OF_RANGE, partition.segments[0].base_offset
            )
        cursor = SessionPartition(self, followers, follow)
        if error := cursor.restart():
            return error
        self._cursors[follow.slot] = followers.readers[self.node_id] = cursor
        cursor.has_news()
        self._go_on(cursor)
        return None

    def _go_on(self, cursor: SessionPartition) -> None:
        followers = cursor.followers
        if followers.readers.get(self.node_id) is not cursor or followers.is_over:
            self._end(cursor, PartitionError(cursor.slot, FetchError.RETRY))
            return
        cursor.has_kept_up = cursor.end_offset >= cursor.offered_offset
        followers.copied(cursor)
        if cursor.end_offset < followers.partition.end_offset:
            self.hungry[cursor] = None
        else:
            followers.idle.append(cursor)

    @property
    def is_current(self) -> bool:
        return self._is_live(self.node_id, self.broker_epoch)

    def _end(self, cursor: SessionPartition, error: PartitionError) -> None:
        self._drop(cursor.slot)
        self._errors.append(error)

    def _drop(self, slot: int) -> None:
        if cursor := self._cursors.pop(slot, None):
            self.hungry.pop(cursor, None)
            self.uninformed.pop(cursor, None)
            with suppress(ValueError):
                cursor.followers.idle.remove(cursor)
            if cursor.followers.readers.get(self.node_id) is cursor:
                del cursor.followers.readers[self.node_id]

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        is_restless = self.heard_at < self._restless_until
        timer = loop.call_later(_RESTLESS_WAIT_S if is_restless else MAX_WAIT_S, self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    async def _gather(self) -> tuple[list[PartitionData], list[bytes]]:
        runs, body, room = [], [], _ANSWER_BYTES
        while self.hungry and room > 0:
            del self.hungry[cursor := next(iter(self.hungry))]
            if found := await self._read(cursor, min(room, _RUN_BYTES)):
                data, may_have_tables = found
                self.uninformed.pop(cursor, None)
                runs.append(_run(cursor, len(data), may_have_tables))
                body.append(data)
                room -= len(data)
        runs += [_run(each, 0, False) for each in self.uninformed if not each.followers.is_over]
        self.uninformed.clear()
        return runs, body

    async def _read(self, cursor: SessionPartition, max_bytes: int) -> tuple[bytes, bool] | None:
        followers, partition = cursor.followers, cursor.followers.partition
        error = None
        if not followers.is_over and not (error := cursor.restart()):
            if cursor.end_offset == partition.end_offset:
                followers.idle.append(cursor)
                return None
            with suppress(ApiError):
                batches = await partition.read_stored(cursor.end_offset, max_bytes=max_bytes)
                if not followers.is_over and cursor.rewrites == partition.rewrites:
                    cursor.offered_offset = partition.end_offset
                    segment = partition.segment_at(cursor.end_offset)
                    return bytes(batches.data), segment.may_have_tables
        self._end(cursor, error or PartitionError(cursor.slot, FetchError.RETRY))
        return None


def _run(cursor: SessionPartition, size_bytes: int, may_have_tables: bool) -> PartitionData:
    partition = cursor.followers.partition
    bounds = (partition.high_watermark, partition.log_start_offset)
    return PartitionData(cursor.slot, size_bytes, *bounds, may_have_tables)
