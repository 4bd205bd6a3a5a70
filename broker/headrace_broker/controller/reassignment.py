"""What an operator asks of a cluster. Any broker does it, by the same conditional commits."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

from msgspec.structs import replace

from headrace_broker.clock import now_ms
from headrace_broker.controller import default_factor
from headrace_broker.errors import Code, Refused
from headrace_broker.metadata import partition_state as rules
from headrace_broker.metadata.assignment import Replicas, narrowed, rebalanced, widened
from headrace_broker.metadata.cache import View
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import NOBODY, Part, Placement, Policy

Refusals = dict[Part, Refused]


async def reassign(cluster: Cluster, targets: Mapping[Part, Replicas | None]) -> Refusals:
    """Begin moves, or cancel those that are None."""
    return await _change(cluster, targets, lambda part, old: _moved(old, targets[part]))


async def keep_as_assigned(cluster: Cluster, targets: Mapping[Part, Replicas], usual: int) -> None:
    """Stop the controller from widening topics that are about to be given fewer than `usual`."""
    view = cluster.view
    for topic_id in {part[0] for part, replicas in targets.items() if len(replicas) < usual}:
        await default_factor.opt_out(view, view.names.get(topic_id, ""))


async def set_replication_factor(cluster: Cluster, name: str, factor: int) -> None:
    """Begin the moves that give each of a topic's partitions `factor` replicas, for good.

    The cluster must have that many brokers that are not draining.
    """
    view = cluster.view
    await view.catch_up()
    await default_factor.opt_out(view, name)
    racks = {node_id: member.rack for node_id, member in view.members.items()}
    staying = {node_id for node_id, member in view.members.items() if not member.is_draining}
    usable = view.usable_racks()
    load = Counter(id for each in view.all_placements().values() for id in each.holders)

    def resized(_: Part, old: Placement) -> Placement:
        # A move that was under way to more replicas is given up, rather than finished and undone.
        had = old.target if 0 < len(old.target) <= factor else old.replicas
        target = narrowed(had, factor, racks, keep=staying.intersection(old.in_sync))
        by_load = sorted(staying, key=load.__getitem__)
        target = widened(target, factor, racks, [each for each in by_load if each in usable])
        target = widened(target, factor, racks, by_load)
        load.update(set(target).difference(old.holders))
        return _moved(old, target)

    # Every placement is written, changed or not, which voids a widening already decided on.
    for refusal in (await _change(cluster, list(view.parts([name])), resized)).values():
        raise refusal


def _moved(old: Placement, target: Replicas | None) -> Placement:
    if target is None and not old.target:
        raise Refused(Code.NO_REASSIGNMENT_IN_PROGRESS, "the partition is not being moved")
    if (new := rules.moving_to(old, target)) is None:
        cause = "that would drop every replica that has all the records"
        raise Refused(Code.INVALID_REPLICA_ASSIGNMENT, cause)
    return new


async def elect(cluster: Cluster, parts: Collection[Part], *, unclean: bool) -> Refusals:
    choose = partial(_unclean if unclean else _preferred, cluster.view)
    return await _change(cluster, parts, lambda _, old: choose(old))


def _preferred(view: View, old: Placement) -> Placement:
    if old.leader == old.replicas[0]:
        raise Refused(Code.ELECTION_NOT_NEEDED, "the preferred replica already leads")
    if (new := rules.preferred(old)) == old or new.leader not in view.live:
        cause = f"broker {old.replicas[0]} is not in sync"
        raise Refused(Code.PREFERRED_LEADER_NOT_AVAILABLE, cause)
    return new


def _unclean(view: View, old: Placement) -> Placement:
    if old.leader != NOBODY:
        raise Refused(Code.ELECTION_NOT_NEEDED, "the partition has a leader")
    new = rules.elected(old, Policy(1, unclean=True), live=view.live, now_ms=now_ms())
    if new.leader == NOBODY:
        raise Refused(Code.ELIGIBLE_LEADERS_NOT_AVAILABLE, "none of its replicas is running")
    return new


async def _change(
    cluster: Cluster, parts: Collection[Part], decide: Callable[[Part, Placement], Placement]
) -> Refusals:
    view, left, refusals = cluster.view, set(parts), Refusals()
    await view.catch_up()
    while left:
        changes = {}
        for part in left:
            try:
                if (old := view.placement(part)) is None:
                    raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, "the topic has been deleted")
                changes[part] = decide(part, old)
            except Refused as refusal:
                refusals[part] = refusal
        left = await view.place(changes, {})
    await cluster.publish()
    return refusals


async def rebalance(cluster: Cluster, *, even: bool, dry_run: bool) -> dict[Part, Replicas]:
    """Empty the brokers that are draining and, with `even`, level the rest. Returns the moves."""
    await cluster.view.catch_up()
    moves = _plan(cluster.view, (), even=even)
    if not dry_run:
        for refusal in (await reassign(cluster, moves)).values():
            raise refusal
    return moves


def _plan(view: View, leaving: Collection[int], *, even: bool) -> dict[Part, Replicas]:
    staying = {id: m.rack for id, m in view.members.items() if not (m.is_draining or id in leaving)}
    if down := sorted(staying.keys() - view.live.keys()):
        cause = f"broker {down[0]} is not running; start it, or drain it first"
        raise Refused(Code.INVALID_REQUEST, cause)
    current = {part: each.target or each.replicas for part, each in view.all_placements().items()}
    for part, replicas in current.items():
        if len(replicas) > len(staying):
            raise Refused(
                Code.INVALID_REQUEST,
                f"{view.names[part[0]]!r} has {len(replicas)} replicas, and {len(staying)} "
                "broker(s) would be left to hold them; add a broker first",
            )
    return rebalanced(current, staying, even=even)


async def drain(
    cluster: Cluster, node_ids: Collection[int], *, dry_run: bool
) -> dict[Part, Replicas]:
    """Move everything off some brokers, and give them nothing more. Returns the moves."""
    await cluster.view.catch_up()
    for node_id in node_ids:
        _require_member(cluster.view, node_id)
    moves = _plan(cluster.view, node_ids, even=False)
    if dry_run:
        return moves
    for node_id in node_ids:
        await set_draining(cluster, node_id, True)
    return await rebalance(cluster, even=False, dry_run=False)


async def set_draining(cluster: Cluster, node_id: int, is_draining: bool) -> None:
    view = cluster.view
    while True:
        _require_member(view, node_id)
        member = replace(view.members[node_id], is_draining=is_draining)
        if await view.commit(view.members.as_seen(node_id), [view.members.change(node_id, member)]):
            await cluster.publish()
            return


async def remove(cluster: Cluster, node_id: int) -> None:
    """Forget a broker that is stopped and holds nothing."""
    view = cluster.view
    await view.catch_up()
    while True:
        _require_member(view, node_id)
        held = sum(node_id in each.holders for each in view.all_placements().values())
        if held or not view.members[node_id].is_draining:
            cause = f"broker {node_id} holds {held} partition(s); drain it first"
            raise Refused(Code.INVALID_REQUEST, cause)
        if node_id in view.live:
            raise Refused(Code.INVALID_REQUEST, f"broker {node_id} is running; stop it first")
        expect = view.members.as_seen(node_id) | view.live.as_seen(node_id)
        if await view.commit(expect, [view.members.change(node_id, None)]):
            await cluster.publish()
            return


def _require_member(view: View, node_id: int) -> None:
    if node_id not in view.members:
        known = ", ".join(map(str, sorted(view.members)))
        raise Refused(Code.INVALID_REQUEST, f"there is no broker {node_id}; there are {known}")
