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

NOBODY = -1

Part = tuple[UUID, int]
"""A topic's id and one of its partitions."""


class Claim(msgspec.Struct, frozen=True, order=True, array_like=True):
    """What a replica has left, after losing records that it may have acknowledged."""

    last_epoch: int
    end_offset: int
    node_id: int


class Loss(msgspec.Struct, frozen=True, array_like=True):
    """The last election of a leader that may have lacked acknowledged records."""

    leader_epoch: int
    end_offset: int = -1
    """Where its log ended, if that is known."""
    elected_ms: int = 0


class Placement(msgspec.Struct, frozen=True, omit_defaults=True):
    replicas: tuple[int, ...]
    """The first is the preferred leader."""
    leader: int
    leader_epoch: int
    in_sync: tuple[int, ...]
    loss: Loss
    eligible: tuple[int, ...] = ()
    """Those that left when too few stayed in sync for any more to be committed."""
    claims: tuple[Claim, ...] = ()
    target: tuple[int, ...] = ()
    """What `replicas` becomes once all of these are in sync."""
    high_watermark: int = 0
    """As of some time when it stood still, so that a later leader can serve that much."""
    diverged: tuple[int, ...] = ()
    """Replicas whose logs were written under another branch of the store's history, where the same
    epochs may name other records. Each sets its log aside, and copies the leader's afresh."""

    @property
    def holders(self) -> tuple[int, ...]:
        if not self.target:
            return self.replicas
        return tuple(dict.fromkeys(self.replicas + self.target))


class Policy(NamedTuple):
    min_in_sync: int
    unclean: bool = False

    def least(self, placement: Placement) -> int:
        """As in Kafka, no more need be in sync than there are."""
        return min(self.min_in_sync, len(placement.replicas))


def first_placement(replicas: tuple[int, ...], leader_epoch: int = 0) -> Placement:
    return Placement(replicas, replicas[0], leader_epoch, replicas, Loss(leader_epoch))


def with_in_sync(old: Placement, in_sync: Collection[int], policy: Policy) -> Placement:
    kept = tuple(each for each in old.holders if each in in_sync)
    is_short = len(kept) < policy.least(old)
    eligible = _without(old.eligible + old.in_sync, kept) if is_short else ()
    claims = tuple(each for each in old.claims if each.node_id not in kept)
    diverged = _without(old.diverged, kept)
    new = replace(old, in_sync=kept, eligible=eligible, claims=claims, diverged=diverged)
    return new if new.leader in kept else led_by(new, NOBODY)


def led_by(old: Placement, leader: int) -> Placement:
    if leader == old.leader:
        return old
    return replace(old, leader=leader, leader_epoch=old.leader_epoch + 1)


def after_restart(old: Placement, node_id: int, claim: Claim | None) -> Placement:
    """A broker never leads twice in one epoch, and one that has lost records vouches for none."""
    new = led_by(old, NOBODY) if old.leader == node_id else old
    others = tuple(each for each in old.claims if each.node_id != node_id)
    if claim is None or not (node_id in old.in_sync + old.eligible or others != old.claims):
        return new
    return replace(
        new,
        in_sync=_without(old.in_sync, [node_id]),
        eligible=_without(old.eligible, [node_id]),
        claims=tuple(sorted([*others, claim])),
    )


def reconciled(
    old: Placement, policy: Policy, *, live: Collection[int], stopping: Collection[int], now_ms: int
) -> Placement:
    """Take account of who is there: drop the absent, elect, and finish a move."""
    present = [each for each in old.in_sync if each in live]
    staying = _without(present, stopping) or present
    new = old
    if len(staying) < len(old.in_sync) or old.eligible:
        new = with_in_sync(old, staying, policy)
    if new.leader == NOBODY:
        new = elected(new, policy, live=live, now_ms=now_ms)
    if new.target and set(new.target) <= set(new.in_sync):
        new = _held_by(new, new.target)
    return new


def elected(old: Placement, policy: Policy, *, live: Collection[int], now_ms: int) -> Placement:
    if old.in_sync:
        return led_by(old, old.in_sync[0])
    for node_id in old.eligible:
        if node_id in live:
            return led_by(with_in_sync(old, [node_id], policy), node_id)
    # Nobody who is here is known to have everything. Until the eligible are back, they may.
    for node_id in chain(*_ranks(old)) if policy.unclean else awaited(old):
        if node_id in live:
            new = replace(led_by(old, node_id), diverged=_without(old.diverged, [node_id]))
            end_offset = next((c.end_offset for c in old.claims if c.node_id == node_id), -1)
            loss = Loss(new.leader_epoch, end_offset, now_ms)
            return replace(
                new, in_sync=(node_id,), eligible=(), claims=(), loss=loss, high_watermark=0
            )
    return old


def awaited(placement: Placement) -> tuple[int, ...]:
    """Return the brokers of which any one could lead a partition that has none in sync."""
    if placement.in_sync:
        return ()
    return placement.eligible or next(filter(None, _ranks(placement)))


def _ranks(placement: Placement) -> list[tuple[int, ...]]:
    """One that is behind comes before one with nothing, which would have the others emptied."""
    claims = placement.claims[::-1]
    empty = (*(each.node_id for each in claims if not each.end_offset), *placement.diverged)
    behind = _without(placement.holders, [*(each.node_id for each in claims), *empty])
    return [*((each.node_id,) for each in claims if each.end_offset), behind, empty]


def preferred(old: Placement) -> Placement:
    is_ready = old.replicas[0] in old.in_sync and old.leader != NOBODY
    return led_by(old, old.replicas[0]) if is_ready else old


def moving_to(old: Placement, target: tuple[int, ...] | None) -> Placement | None:
    """Begin a move, or with None cancel one. Returns None if that would drop every good copy."""
    new = replace(old, target=() if target in (None, old.replicas) else target or ())
    good = old.in_sync or old.eligible or [each.node_id for each in old.claims]
    if not set(good) & set(new.holders):
        return None
    return replace(_held_by(new, new.holders), replicas=new.replicas, target=new.target)


def _held_by(old: Placement, replicas: tuple[int, ...]) -> Placement:
    gone = set(old.in_sync + old.eligible).difference(replicas)
    new = replace(
        old,
        replicas=replicas,
        target=(),
        in_sync=tuple(each for each in replicas if each in old.in_sync),
        eligible=_without(old.eligible, gone),
        claims=tuple(each for each in old.claims if each.node_id in replicas),
    )
    return led_by(new, next(iter(new.in_sync), NOBODY)) if new.leader in gone else new


def _without(nodes: Iterable[int], gone: Collection[int]) -> tuple[int, ...]:
    return tuple(each for each in nodes if each not in gone)
