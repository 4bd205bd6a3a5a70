"""Where a partition is, and the rules by which that changes. Each returns the next placement.

Invariants:
- Every replica that is in sync or eligible has every record below the high watermark.
- The high watermark stands still while any is eligible, which is what keeps that true of them.
- The leader is in sync, and each change of leader begins an epoch.
"""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

NO_LEADER = -1

TopicIdPartition = tuple[UUID, int]
"""A topic's id and one of its partitions."""


class ReplicaLogEnd(msgspec.Struct, frozen=True, order=True, array_like=True):
    """What a replica has left, after losing records that it may have acknowledged."""

    last_epoch: int
    end_offset: int
    node_id: int


class UncleanElection(msgspec.Struct, frozen=True, array_like=True):
    """The last election of a leader that may have lacked acknowledged records."""

    leader_epoch: int
    end_offset: int = -1
    """Where its log ended, if that is known."""
    elected_ms: int = 0


class PartitionState(msgspec.Struct, frozen=True, omit_defaults=True):
    replicas: tuple[int, ...]
    """The first is the preferred leader."""
    leader: int
    leader_epoch: int
    isr: tuple[int, ...] = msgspec.field(name="in_sync")
    loss: UncleanElection
    elr: tuple[int, ...] = msgspec.field(default=(), name="eligible")
    """Those that left when too few stayed in sync for any more to be committed."""
    log_ends: tuple[ReplicaLogEnd, ...] = msgspec.field(default=(), name="claims")
    target: tuple[int, ...] = ()
    """What `replicas` becomes once all of these are in sync."""
    high_watermark: int = 0
    """As of some time when it stood still, so that a later leader can serve that much."""
    diverged: tuple[int, ...] = ()
    """Replicas whose logs were written under another branch of the store's history, where the same
    epochs may name other records. Each sets its log aside, and copies the leader's afresh."""

    @property
    def all_replicas(self) -> tuple[int, ...]:
        if not self.target:
            return self.replicas
        return tuple(dict.fromkeys(self.replicas + self.target))


class IsrPolicy(NamedTuple):
    min_in_sync: int
    unclean: bool = False

    def least(self, partition_state: PartitionState) -> int:
        """As in Kafka, no more need be in sync than there are."""
        return min(self.min_in_sync, len(partition_state.replicas))


def initial_state(replicas: tuple[int, ...], leader_epoch: int = 0) -> PartitionState:
    return PartitionState(
        replicas, replicas[0], leader_epoch, replicas, UncleanElection(leader_epoch)
    )


def with_isr(old: PartitionState, isr: Collection[int], policy: IsrPolicy) -> PartitionState:
    kept = tuple(each for each in old.all_replicas if each in isr)
    is_short = len(kept) < policy.least(old)
    elr = _without(old.elr + old.isr, kept) if is_short else ()
    log_ends = tuple(each for each in old.log_ends if each.node_id not in kept)
    diverged = _without(old.diverged, kept)
    new = replace(old, isr=kept, elr=elr, log_ends=log_ends, diverged=diverged)
    return new if new.leader in kept else led_by(new, NO_LEADER)


def led_by(old: PartitionState, leader: int) -> PartitionState:
    if leader == old.leader:
        return old
    return replace(old, leader=leader, leader_epoch=old.leader_epoch + 1)


def after_restart(
    old: PartitionState, node_id: int, log_end: ReplicaLogEnd | None
) -> PartitionState:
    """A broker never leads twice in one epoch, and one that has lost records vouches for none."""
    new = led_by(old, NO_LEADER) if old.leader == node_id else old
    others = tuple(each for each in old.log_ends if each.node_id != node_id)
    if log_end is None or not (node_id in old.isr + old.elr or others != old.log_ends):
        return new
    return replace(
        new,
        isr=_without(old.isr, [node_id]),
        elr=_without(old.elr, [node_id]),
        log_ends=tuple(sorted([*others, log_end])),
    )


def reconciled(
    old: PartitionState,
    policy: IsrPolicy,
    *,
    live: Collection[int],
    stopping: Collection[int],
    now_ms: int,
) -> PartitionState:
    """Take account of who is there: drop the absent, elect, and finish a move."""
    present = [each for each in old.isr if each in live]
    staying = _without(present, stopping) or present
    new = old
    if len(staying) < len(old.isr) or old.elr:
        new = with_isr(old, staying, policy)
    if new.leader == NO_LEADER:
        new = elected(new, policy, live=live, now_ms=now_ms)
    if new.target and set(new.target) <= set(new.isr):
        new = _held_by(new, new.target)
    return new


def elected(
    old: PartitionState, policy: IsrPolicy, *, live: Collection[int], now_ms: int
) -> PartitionState:
    if old.isr:
        return led_by(old, old.isr[0])
    for node_id in old.elr:
        if node_id in live:
            return led_by(with_isr(old, [node_id], policy), node_id)
    # Nobody who is here is known to have everything. Until the eligible are back, they may.
    for node_id in chain(*_ranks(old)) if policy.unclean else awaited(old):
        if node_id in live:
            new = replace(led_by(old, node_id), diverged=_without(old.diverged, [node_id]))
            end_offset = next((c.end_offset for c in old.log_ends if c.node_id == node_id), -1)
            loss = UncleanElection(new.leader_epoch, end_offset, now_ms)
            return replace(new, isr=(node_id,), elr=(), log_ends=(), loss=loss, high_watermark=0)
    return old


def awaited(partition_state: PartitionState) -> tuple[int, ...]:
    """Return the brokers of which any one could lead a partition that has none in sync."""
    if partition_state.isr:
        return ()
    return partition_state.elr or next(filter(None, _ranks(partition_state)))


def _ranks(partition_state: PartitionState) -> list[tuple[int, ...]]:
    """One that is behind comes before one with nothing, which would have the others emptied."""
    log_ends = partition_state.log_ends[::-1]
    empty = (*(each.node_id for each in log_ends if not each.end_offset), *partition_state.diverged)
    behind = _without(partition_state.all_replicas, [*(each.node_id for each in log_ends), *empty])
    return [*((each.node_id,) for each in log_ends if each.end_offset), behind, empty]


def preferred(old: PartitionState) -> PartitionState:
    is_ready = old.replicas[0] in old.isr and old.leader != NO_LEADER
    return led_by(old, old.replicas[0]) if is_ready else old


def moving_to(old: PartitionState, target: tuple[int, ...] | None) -> PartitionState | None:
    """Begin a move, or with None cancel one. Returns None if that would drop every good copy."""
    new = replace(old, target=() if target in (None, old.replicas) else target or ())
    good = old.isr or old.elr or [each.node_id for each in old.log_ends]
    if not set(good) & set(new.all_replicas):
        return None
    return replace(_held_by(new, new.all_replicas), replicas=new.replicas, target=new.target)


def _held_by(old: PartitionState, replicas: tuple[int, ...]) -> PartitionState:
    gone = set(old.isr + old.elr).difference(replicas)
    new = replace(
        old,
        replicas=replicas,
        target=(),
        isr=tuple(each for each in replicas if each in old.isr),
        elr=_without(old.elr, gone),
        log_ends=tuple(each for each in old.log_ends if each.node_id in replicas),
    )
    return led_by(new, next(iter(new.isr), NO_LEADER)) if new.leader in gone else new


def _without(nodes: Iterable[int], gone: Collection[int]) -> tuple[int, ...]:
    return tuple(each for each in nodes if each not in gone)
