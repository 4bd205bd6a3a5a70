"""One transactional id's state. Each step returns the next state, or raises `ApiError`."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.partition_state import TopicIdPartition

MAX_TIMEOUT_MS = 15 * 60 * 1000
_LAST_EPOCH = 2**15 - 2
"""That a producer is given. The one after it is kept for fencing that producer."""


class Phase(StrEnum):
    EMPTY = "Empty"
    ONGOING = "Ongoing"
    COMMITTED = "CompleteCommit"
    ABORTED = "CompleteAbort"


class TxnOffsetRange(NamedTuple):
    """What a transaction has in one partition, once it can write no more there."""

    first_offset: int
    end_offset: int
    leader_epoch: int
    """After a loss, a later epoch may give the same offsets to another transaction."""


class OpenTxn(NamedTuple):
    """A transaction that has no marker yet in some partition."""

    part: TopicIdPartition
    producer_id: int
    epoch: int
    offset: int
    leader_epoch: int


class Commit(msgspec.Struct, frozen=True):
    """The last commit, exactly enough to write its markers again should a crash take them."""

    producer_id: int = -1
    first_offsets: dict[TopicIdPartition, int] = {}
    end_offsets: dict[TopicIdPartition, int] = {}
    """Each partition's, when it was decided. No later transaction begins below it."""
    leader_epochs: dict[TopicIdPartition, int] = {}

    def names(self, part: TopicIdPartition, open_offset: int) -> bool:
        """Say whether the transaction that is found open at an offset is this one."""
        if (first_offset := self.first_offsets.get(part)) is None:
            return False
        # With its first records deleted or compacted, it may seem to begin at any of the others.
        return first_offset <= open_offset < self.end_offsets.get(part, first_offset + 1)


class Transaction(msgspec.Struct, frozen=True):
    producer_id: int
    timeout_ms: int
    epoch: int = 0
    replaced: tuple[int, int] | None = None
    """The id and epoch of the producer that this epoch was made for, which may ask for it."""
    phase: Phase = Phase.EMPTY
    partitions: frozenset[TopicIdPartition] = frozenset()
    started_ms: int = -1
    last_commit: Commit = Commit()
    last_abort: dict[TopicIdPartition, TxnOffsetRange] = {}
    """That the producer asked for. Whatever else aborts a transaction begins an epoch."""
    loss_epochs: dict[TopicIdPartition, int] = {}
    """Each partition's when it was added, unless 0. A later loss may have taken records of this."""

    @property
    def is_exhausted(self) -> bool:
        return self.epoch >= _LAST_EPOCH

    @property
    def widest(self) -> int:
        """The most partitions that the open transaction, the last commit or the last abort has."""
        return max(len(self.partitions), len(self.last_commit.first_offsets), len(self.last_abort))

    def has_timed_out(self, now_ms: int) -> bool:
        return self.phase is Phase.ONGOING and now_ms > self.started_ms + self.timeout_ms

    @property
    def last_marked(self) -> set[TopicIdPartition]:
        """The partitions that the producer's last commit or abort may have left open."""
        if self.phase is Phase.COMMITTED:
            return set(self.last_commit.first_offsets)
        return set(self.last_abort) if self.phase is Phase.ABORTED else set()

    def outcome(self, open: OpenTxn) -> bool | None:
        """Say whether a transaction was committed, or None if this does not prove how it ended.

        The answer stays true however old this state is, so a marker that comes late does no harm.
        """
        commit, abort = self.last_commit, self.last_abort.get(open.part)
        if (
            open.producer_id == commit.producer_id
            and open.leader_epoch <= commit.leader_epochs.get(open.part, open.leader_epoch)
            and commit.names(open.part, open.offset)
        ):
            return True
        is_aborted = open.epoch < self.epoch or (
            abort and open.offset < abort.end_offset and open.leader_epoch <= abort.leader_epoch
        )
        return False if open.producer_id == self.producer_id and is_aborted else None

    def admits(self, part: TopicIdPartition, producer: tuple[int, int]) -> bool:
        return producer == (self.producer_id, self.epoch) and part in self.partitions

    def require_producer(self, producer_id: int, epoch: int) -> None:
        if producer_id != self.producer_id:
            raise unmapped()
        if epoch != self.epoch:
            raise _fenced()

    def require_known(self, current: tuple[int, int] | None) -> None:
        if current and current[0] != self.producer_id and current != self.replaced:
            raise _fenced()

    def renewed(
        self, timeout_ms: int, current: tuple[int, int] | None, spare_id: int | None
    ) -> "Transaction":
        """Give a producer a new epoch. `current` is what it has, if it is not a new process."""
        assert self.phase is not Phase.ONGOING
        if current not in (None, self.replaced, (self.producer_id, self.epoch)):
            raise _fenced()
        id, epoch = self.producer_id, self.epoch + (current is None or current != self.replaced)
        if epoch > _LAST_EPOCH:
            assert spare_id is not None
            id, epoch = spare_id, 0
        return Transaction(id, timeout_ms, epoch, current, last_commit=self.last_commit)

    def including(
        self,
        partitions: Iterable[TopicIdPartition],
        loss_epochs: Mapping[TopicIdPartition, int],
        *,
        now_ms: int,
    ) -> "Transaction":
        started_ms = self.started_ms if self.phase is Phase.ONGOING else now_ms
        added = {part: n for part, n in loss_epochs.items() if n and part not in self.partitions}
        return replace(
            self,
            phase=Phase.ONGOING,
            started_ms=started_ms,
            partitions=self.partitions.union(partitions),
            loss_epochs=self.loss_epochs | added,
        )

    def is_ended(self, *, commit: bool) -> bool:
        """Say whether a request to end it is a retry."""
        if self.phase not in (Phase.ONGOING, Phase.COMMITTED if commit else Phase.ABORTED):
            raise ApiError(Code.INVALID_TXN_STATE, f"the transaction is {self.phase}")
        return self.phase is not Phase.ONGOING

    def ended(
        self, extents: Mapping[TopicIdPartition, TxnOffsetRange], *, commit: bool
    ) -> "Transaction":
        if not commit:
            return replace(self._closed(Phase.ABORTED), last_abort=dict(extents))
        last_commit = Commit(
            self.producer_id,
            {part: each.first_offset for part, each in extents.items()},
            {part: each.end_offset for part, each in extents.items()},
            {part: each.leader_epoch for part, each in extents.items()},
        )
        return replace(self._closed(Phase.COMMITTED), last_commit=last_commit, last_abort={})

    def fenced(self) -> "Transaction":
        """Abort without the producer's asking, and keep it from carrying on unaware."""
        closed = self._closed(Phase.ABORTED) if self.phase is Phase.ONGOING else self
        epoch = min(self.epoch, _LAST_EPOCH) + 1
        return replace(closed, epoch=epoch, replaced=(self.producer_id, self.epoch), last_abort={})

    def _closed(self, phase: Phase) -> "Transaction":
        return replace(self, phase=phase, partitions=frozenset(), loss_epochs={})


def unmapped() -> ApiError:
    return ApiError(
        Code.INVALID_PRODUCER_ID_MAPPING, "the transactional id has another producer id"
    )


def _fenced() -> ApiError:
    return ApiError(
        Code.PRODUCER_FENCED, "a newer producer has this id, or its transaction timed out"
    )
