"""One transactional id's state. Each step returns the next state, or raises `Refused`."""

from collections.abc import Iterable
from enum import StrEnum
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace_broker.errors import Code, Refused

MAX_TIMEOUT_MS = 15 * 60 * 1000
_LAST_EPOCH = 2**15 - 2
"""That a producer is given. The one after it is kept for fencing that producer."""

Part = tuple[UUID, int]


class Phase(StrEnum):
    EMPTY = "Empty"
    ONGOING = "Ongoing"
    COMMITTED = "CompleteCommit"
    ABORTED = "CompleteAbort"


class Commit(msgspec.Struct, frozen=True):
    """The last commit, exactly enough to write its markers again should a crash take them."""

    producer_id: int = -1
    first_offsets: dict[Part, int] = {}
    end_offsets: dict[Part, int] = {}
    """Each partition's, when it was decided. No later transaction begins below it."""

    def names(self, part: Part, *, open_offset: int, start_offset: int) -> bool:
        """Say whether the transaction that a start finds open at an offset is this one."""
        first_offset = self.first_offsets.get(part)
        if first_offset is not None and first_offset < start_offset:
            # Its first records are deleted, so it may seem to begin at any of the others.
            return first_offset <= open_offset < self.end_offsets.get(part, first_offset + 1)
        return open_offset == first_offset


class Transaction(msgspec.Struct, frozen=True):
    producer_id: int
    timeout_ms: int
    epoch: int = 0
    replaced: tuple[int, int] | None = None
    """The id and epoch of the producer that this epoch was made for, which may ask for it."""
    phase: Phase = Phase.EMPTY
    partitions: frozenset[Part] = frozenset()
    started_ms: int = -1
    last_commit: Commit = Commit()

    @property
    def is_exhausted(self) -> bool:
        return self.epoch >= _LAST_EPOCH

    def has_timed_out(self, now_ms: int) -> bool:
        return self.phase is Phase.ONGOING and now_ms > self.started_ms + self.timeout_ms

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

    def including(self, partitions: Iterable[Part], *, now_ms: int) -> "Transaction":
        if self.phase is Phase.ONGOING:
            return replace(self, partitions=self.partitions.union(partitions))
        return replace(
            self, phase=Phase.ONGOING, partitions=frozenset(partitions), started_ms=now_ms
        )

    def is_ended(self, *, commit: bool) -> bool:
        """Say whether a request to end it is a retry."""
        if self.phase not in (Phase.ONGOING, Phase.COMMITTED if commit else Phase.ABORTED):
            raise Refused(Code.INVALID_TXN_STATE, f"the transaction is {self.phase}")
        return self.phase is not Phase.ONGOING

    def committed(self, first_offsets: dict[Part, int], ends: dict[Part, int]) -> "Transaction":
        commit = Commit(self.producer_id, first_offsets, ends)
        return replace(self, phase=Phase.COMMITTED, partitions=frozenset(), last_commit=commit)

    def aborted(self) -> "Transaction":
        if self.phase is not Phase.ONGOING:
            return self
        return replace(self, phase=Phase.ABORTED, partitions=frozenset())

    def fenced(self) -> "Transaction":
        """Abort without the producer's asking, and keep it from carrying on unaware."""
        epoch = min(self.epoch, _LAST_EPOCH) + 1
        return replace(self.aborted(), epoch=epoch, replaced=(self.producer_id, self.epoch))


def unmapped() -> Refused:
    return Refused(Code.INVALID_PRODUCER_ID_MAPPING, "the transactional id has another producer id")


def _fenced() -> Refused:
    return Refused(
        Code.PRODUCER_FENCED, "a newer producer has this id, or its transaction timed out"
    )
