"""One partition's followers, as its leader sees them in one epoch. Time comes as an argument.

Invariants:
- The high watermark is the least that is stored by the leader, by those in sync, and by any that
  the store may yet be found to count as in sync.
- So a follower starts to hold it back before it is proposed, and stops only once it is seen to be
  out of the placement.
- While a replicated partition's leader is its only in-sync replica, and its hot tier is volatile,
  the leader counts a record as stored only once that record is on disk.
"""

from collections.abc import Collection
from typing import Protocol

from msgspec.structs import replace

from headrace_broker.log.partition import Partition
from headrace_broker.metadata.partition_state import IsrPolicy, PartitionState, with_isr


class FollowerPosition(Protocol):
    """A follower's slot in a session."""

    end_offset: int
    node_id: int

    @property
    def heard_at(self) -> float: ...

    @property
    def may_join(self) -> bool:
        """Whether it has had all that it was offered, and its broker is there to stay."""

    @property
    def is_current(self) -> bool:
        """Whether its broker is registered as it was when it last asked."""

    def has_more(self) -> None:
        """Hear that there are batches for it."""

    def has_news(self) -> None:
        """Hear that the high watermark or the start has moved, which can wait."""


class IsrTracker:
    def __init__(
        self,
        partition: Partition,
        partition_state: PartitionState,
        revision: int,
        policy: IsrPolicy,
        *,
        now: float,
    ) -> None:
        self.partition = partition
        self.epoch = partition_state.leader_epoch
        self.is_over = False
        self.needs_sync = False
        self.readers: dict[int, FollowerPosition] = {}
        self.idle: list[FollowerPosition] = []
        """Those that have everything, and wait for more."""
        self._revision = revision
        self._first_offset = partition.end_offset
        self._stored_offset = partition.high_watermark
        self._told_start_offset = partition.log_start_offset
        self._joining: set[int] = set()
        self._proposed: set[int] = set()
        self._goals: dict[int, tuple[int, float]] = {}
        """By follower, the leader's end when it last caught up, and when that was."""
        self.place(partition_state, revision, policy, now=now)

    def place(
        self, partition_state: PartitionState, revision: int, policy: IsrPolicy, *, now: float
    ) -> None:
        if revision != self._revision:  # What was proposed can no longer be committed.
            self._proposed.clear()
        self.partition_state, self._revision, self._policy = partition_state, revision, policy
        self.is_under_min_isr = len(partition_state.isr) < policy.least(partition_state) or bool(
            partition_state.elr
        )
        self.is_alone = len(partition_state.isr) == 1
        partition, needed_sync = self.partition, self.needs_sync
        self.needs_sync = (
            self.is_alone and len(partition_state.replicas) > 1 and partition.is_volatile
        )
        # Records that already wait are stored again under the new rule. Otherwise the followers'
        # leaving would itself acknowledge them. A new leader does this once it has set `replicas`.
        stores_again = self.needs_sync != needed_sync and partition.followers is self
        if stores_again:
            self._stored_offset = partition.high_watermark
        self._joining &= set(partition_state.all_replicas).difference(partition_state.isr)
        self._require(now)
        if stores_again:
            partition.advance_when_stored(partition.end_offset)
            self._advance()
        partition.advance_high_watermark(min(partition_state.high_watermark, partition.end_offset))

    def _require(self, now: float) -> None:
        required = {*self.partition_state.isr, *self._joining} - {self.partition_state.leader}
        goal = (self.partition.end_offset, now)
        self._goals = {node_id: self._goals.get(node_id, goal) for node_id in required}
        self._advance()

    @property
    def has_caught_up(self) -> bool:
        """Whether the high watermark is at least where any earlier leader had it."""
        return self.partition.high_watermark >= self._first_offset or self.is_under_min_isr

    @property
    def needed_offset(self) -> int | None:
        return min((each.end_offset for each in self.readers.values()), default=None)

    def stored(self, end_offset: int) -> None:
        if end_offset > self._stored_offset:  # A sync that is no longer needed may report late.
            self._stored_offset = end_offset
        while self.idle:
            self.idle.pop().has_more()
        if self.needs_sync or not (self._goals and self.partition.config.acks_hot):
            self._advance()

    def copied(self, reader: FollowerPosition) -> None:
        if reader.node_id in self._goals:
            self._advance()

    def _advance(self) -> None:
        if self.is_under_min_isr or self.is_over:
            return
        offset, readers = self._stored_offset, self.readers
        for node_id in self._goals:
            offset = min(offset, readers[node_id].end_offset if node_id in readers else 0)
        if offset > self.partition.high_watermark:
            self.partition.advance_high_watermark(offset)
            for reader in readers.values():
                reader.has_news()

    def review(
        self, *, now: float, max_lag_s: float
    ) -> tuple[PartitionState, Collection[int]] | None:
        """Return the placement to propose, if it should change, and whom that adds."""
        partition, old = self.partition, self.partition_state
        if partition.log_start_offset != self._told_start_offset:
            self._told_start_offset = partition.log_start_offset
            for each in self.readers.values():
                each.has_news()
        if len(old.isr) < len(old.all_replicas):
            self._invite(now)
        lagging, ready = set(), set()
        for node_id, (goal_offset, since) in self._goals.items():
            reader = self.readers.get(node_id)
            if reader and reader.end_offset >= goal_offset:
                self._goals[node_id] = (partition.end_offset, now)
            elif now - since > max_lag_s:
                lagging.add(node_id)
            if node_id in self._joining:
                if not (reader and reader.is_current):
                    lagging.add(node_id)
                elif reader.end_offset >= max(partition.high_watermark, self._first_offset):
                    ready.add(node_id)
        is_unrecorded = self.is_under_min_isr and partition.high_watermark > old.high_watermark
        if not (lagging or ready or is_unrecorded):
            return None
        if given_up := lagging & self._joining - self._proposed:
            self._joining -= given_up
            self._require(now)
        ready -= lagging
        self._proposed |= ready
        new = with_isr(old, {*old.isr, *ready} - lagging, self._policy)
        new = replace(new, high_watermark=max(partition.high_watermark, old.high_watermark))
        # Even if that changes nothing: only a commit voids a proposal whose fate is unknown.
        is_needed = self._proposed or is_unrecorded or new.isr != old.isr
        return (new, ready) if is_needed else None

    def _invite(self, now: float) -> None:
        """Let those that are close hold back the high watermark, or none might reach it."""
        outside = (self.readers.keys() & self.partition_state.all_replicas) - self._goals.keys()
        if close := {node_id for node_id in outside if self.readers[node_id].may_join}:
            self._joining |= close
            self._require(now)

    def is_followed(self, *, since: float) -> bool:
        """Say whether all those in sync have asked lately, as they would not of an old leader."""
        others = (each for each in self.partition_state.isr if each != self.partition_state.leader)
        return all(each in self.readers and self.readers[each].heard_at >= since for each in others)
