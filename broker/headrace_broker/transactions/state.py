"""The state machine of one transactional id, with no I/O.

States are immutable. Each transition returns the next state, or raises `ApiError`.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.partition_state import TopicIdPartition

MAX_TIMEOUT_MS = 15 * 60 * 1000
_LAST_EPOCH = 2**15 - 2
"""The highest epoch that a producer is given. The next is reserved for fencing that producer."""


class Phase(StrEnum):
    """A transaction's state, under Kafka's names. There are no Prepare states."""

    EMPTY = "Empty"
    ONGOING = "Ongoing"
    COMMITTED = "CompleteCommit"
    ABORTED = "CompleteAbort"


class TxnOffsetRange(NamedTuple):
    """The offsets that a transaction spans in one partition, once it is closed to writes there."""

    first_offset: int
    end_offset: int
    leader_epoch: int
    """The epoch at closing. After an unclean election, a later epoch may reuse the offsets."""


class OpenTxn(NamedTuple):
    """A transaction that has records but no marker in one partition, as that log shows it."""

    part: TopicIdPartition
    producer_id: int
    epoch: int
    offset: int
    """The offset of the transaction's first record, which was written in `leader_epoch`."""
    leader_epoch: int


class Commit(msgspec.Struct, frozen=True):
    """The record of an id's last commit: enough to write its markers again if a crash loses
    them."""

    producer_id: int = -1
    first_offsets: dict[TopicIdPartition, int] = {}
    end_offsets: dict[TopicIdPartition, int] = {}
    """Each partition's log end offset at closing. No later transaction begins below it."""
    leader_epochs: dict[TopicIdPartition, int] = {}

    def covers(self, part: TopicIdPartition, open_offset: int) -> bool:
        """Say whether the transaction that is open from `open_offset` is the one committed here."""
        if (first_offset := self.first_offsets.get(part)) is None:
            return False
        # If retention or compaction has removed the transaction's first records, it may appear to
        # begin anywhere in its range.
        return first_offset <= open_offset < self.end_offsets.get(part, first_offset + 1)


class Transaction(msgspec.Struct, frozen=True):
    """The state of a transactional id, as stored in `__transaction_state`.

    The counterpart of Kafka's TransactionMetadata.
    """

    producer_id: int
    timeout_ms: int
    epoch: int = 0
    replaced: tuple[int, int] | None = None
    """The producer id and epoch that this epoch succeeded. That producer may still present them to
    InitProducerId, as a retry or after a timeout, and is then given this epoch (KIP-360)."""
    phase: Phase = Phase.EMPTY
    partitions: frozenset[TopicIdPartition] = frozenset()
    started_ms: int = -1
    last_commit: Commit = Commit()
    last_abort: dict[TopicIdPartition, TxnOffsetRange] = {}
    """The offset ranges of the last transaction, if the producer aborted it. Any other abort raises
    the epoch, which identifies the aborted records without ranges."""
    loss_epochs: dict[TopicIdPartition, int] = {}
    """Each partition's loss epoch (that of its last unclean election) when it was added, unless 0.
    A higher one at closing means that records of this transaction may be lost."""

    @property
    def is_exhausted(self) -> bool:
        """Whether the epochs are used up, so that the next producer needs a new producer id."""
        return self.epoch >= _LAST_EPOCH

    @property
    def widest(self) -> int:
        """The most partitions that the open transaction, the last commit or the last abort has."""
        return max(len(self.partitions), len(self.last_commit.first_offsets), len(self.last_abort))

    def has_timed_out(self, now_ms: int) -> bool:
        return self.phase is Phase.ONGOING and now_ms > self.started_ms + self.timeout_ms

    @property
    def last_marked(self) -> set[TopicIdPartition]:
        """The partitions that may still lack the marker of the producer's last commit or abort."""
        if self.phase is Phase.COMMITTED:
            return set(self.last_commit.first_offsets)
        return set(self.last_abort) if self.phase is Phase.ABORTED else set()

    def outcome(self, open: OpenTxn) -> bool | None:
        """Return True if an open transaction committed, False if it aborted, or None if unknown.

        True and False stay correct however old this state is, so a delayed MARK request is
        harmless.
        """
        commit, abort = self.last_commit, self.last_abort.get(open.part)
        if (
            open.producer_id == commit.producer_id
            and open.leader_epoch <= commit.leader_epochs.get(open.part, open.leader_epoch)
            and commit.covers(open.part, open.offset)
        ):
            return True
        is_aborted = open.epoch < self.epoch or (
            abort and open.offset < abort.end_offset and open.leader_epoch <= abort.leader_epoch
        )
        return False if open.producer_id == self.producer_id and is_aborted else None

    def admits(self, part: TopicIdPartition, producer: tuple[int, int]) -> bool:
        """Say whether a producer id and epoch may write to a partition in this transaction."""
        return producer == (self.producer_id, self.epoch) and part in self.partitions

    def require_producer(self, producer_id: int, epoch: int) -> None:
        if producer_id != self.producer_id:
            raise unmapped()
        if epoch != self.epoch:
            raise _fenced()

    def require_known(self, current: tuple[int, int] | None) -> None:
        """Refuse an InitProducerId whose producer id is neither the current nor the replaced
        one."""
        if current and current[0] != self.producer_id and current != self.replaced:
            raise _fenced()

    def renewed(
        self, timeout_ms: int, current: tuple[int, int] | None, spare_id: int | None
    ) -> "Transaction":
        """Return the state after InitProducerId, which gives the producer a new epoch.

        `current` is the producer's id and epoch, or None for a new process. `spare_id` is the
        producer id to use if the epochs are exhausted.
        """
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
        """Return the state with partitions added, beginning a transaction if none is ongoing."""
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
        """Say whether an EndTxn is a retry. Raises `ApiError` if it is invalid in this phase."""
        if self.phase not in (Phase.ONGOING, Phase.COMMITTED if commit else Phase.ABORTED):
            raise ApiError(Code.INVALID_TXN_STATE, f"the transaction is {self.phase}")
        return self.phase is not Phase.ONGOING

    def ended(
        self, ranges: Mapping[TopicIdPartition, TxnOffsetRange], *, commit: bool
    ) -> "Transaction":
        """Return the state that records the producer's own commit or abort."""
        if not commit:
            return replace(self._closed(Phase.ABORTED), last_abort=dict(ranges))
        last_commit = Commit(
            self.producer_id,
            {part: each.first_offset for part, each in ranges.items()},
            {part: each.end_offset for part, each in ranges.items()},
            {part: each.leader_epoch for part, each in ranges.items()},
        )
        return replace(self._closed(Phase.COMMITTED), last_commit=last_commit, last_abort={})

    def fenced(self) -> "Transaction":
        """Return the state with any ongoing transaction aborted, and the epoch raised.

        The new epoch keeps the producer from carrying on unaware of the abort.
        """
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
