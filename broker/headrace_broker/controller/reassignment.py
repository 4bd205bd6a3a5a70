"""Operators' requests: reassign partitions, elect leaders, and drain or remove brokers.

Whichever broker receives a request commits it to the metadata store with a compare-and-swap;
nothing is forwarded to the controller. A reassignment only sets a partition's `target`. The new
replicas then catch up, and the controller completes the move once all of them are in the ISR.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

from msgspec.structs import replace

from headrace_broker.clock import now_ms
from headrace_broker.controller import default_factor
from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata import partition_state as rules
from headrace_broker.metadata.assignment import Replicas, narrowed, rebalanced, widened
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    IsrPolicy,
    PartitionState,
    TopicIdPartition,
)

Refusals = dict[TopicIdPartition, ApiError]


async def reassign(
    cluster: Cluster, targets: Mapping[TopicIdPartition, Replicas | None]
) -> Refusals:
    """Begin reassignments, or cancel those whose target is None. Returns errors by partition."""
    return await _change(cluster, targets, lambda part, old: _moved(old, targets[part]))


async def keep_as_assigned(
    cluster: Cluster, targets: Mapping[TopicIdPartition, Replicas], usual: int
) -> None:
    """Stop the controller from adding replicas to topics being assigned fewer than `usual`."""
    cache = cluster.cache
    for topic_id in {part[0] for part, replicas in targets.items() if len(replicas) < usual}:
        await default_factor.opt_out(cache, cache.names.get(topic_id, ""))


async def set_replication_factor(cluster: Cluster, name: str, factor: int) -> None:
    """Begin the reassignments that give each of a topic's partitions `factor` replicas.

    The topic stops following the default factor. The cluster must have at least `factor` brokers
    that are not draining.
    """
    cache = cluster.cache
    await cache.catch_up()
    await default_factor.opt_out(cache, name)
    racks = {node_id: member.rack for node_id, member in cache.members.items()}
    staying = {node_id for node_id, member in cache.members.items() if not member.is_draining}
    usable = cache.usable_racks()
    load = Counter(id for each in cache.all_partition_states().values() for id in each.all_replicas)

    def resized(_: TopicIdPartition, old: PartitionState) -> PartitionState:
        # Abandon a reassignment to more than `factor` replicas, rather than finish and undo it.
        had = old.target if 0 < len(old.target) <= factor else old.replicas
        target = narrowed(had, factor, racks, keep=staying.intersection(old.isr))
        by_load = sorted(staying, key=load.__getitem__)
        target = widened(target, factor, racks, [each for each in by_load if each in usable])
        target = widened(target, factor, racks, by_load)
        load.update(set(target).difference(old.all_replicas))
        return _moved(old, target)

    # Write every partition's state, even if unchanged. The new revision fails any commit by which
    # the controller was about to add replicas.
    for refusal in (await _change(cluster, list(cache.parts([name])), resized)).values():
        raise refusal


def _moved(old: PartitionState, target: Replicas | None) -> PartitionState:
    if target is None and not old.target:
        raise ApiError(Code.NO_REASSIGNMENT_IN_PROGRESS, "the partition is not being moved")
    if (new := rules.moving_to(old, target)) is None:
        cause = "that would drop every replica that has all the records"
        raise ApiError(Code.INVALID_REPLICA_ASSIGNMENT, cause)
    return new


async def elect(
    cluster: Cluster, parts: Collection[TopicIdPartition], *, unclean: bool
) -> Refusals:
    """Run preferred or unclean elections, as ElectLeaders does. Returns errors by partition."""
    choose = partial(_unclean if unclean else _preferred, cluster.cache)
    return await _change(cluster, parts, lambda _, old: choose(old))


def _preferred(cache: MetadataCache, old: PartitionState) -> PartitionState:
    if old.leader == old.replicas[0]:
        raise ApiError(Code.ELECTION_NOT_NEEDED, "the preferred replica already leads")
    if (new := rules.preferred(old)) == old or new.leader not in cache.live:
        cause = f"broker {old.replicas[0]} is not in sync"
        raise ApiError(Code.PREFERRED_LEADER_NOT_AVAILABLE, cause)
    return new


def _unclean(cache: MetadataCache, old: PartitionState) -> PartitionState:
    if old.leader != NO_LEADER:
        raise ApiError(Code.ELECTION_NOT_NEEDED, "the partition has a leader")
    new = rules.elected(old, IsrPolicy(1, unclean=True), live=cache.live, now_ms=now_ms())
    if new.leader == NO_LEADER:
        raise ApiError(Code.ELIGIBLE_LEADERS_NOT_AVAILABLE, "none of its replicas is running")
    return new


async def _change(
    cluster: Cluster,
    parts: Collection[TopicIdPartition],
    decide: Callable[[TopicIdPartition, PartitionState], PartitionState],
) -> Refusals:
    """Commit the state that `decide` returns for each partition, deciding again on a conflict.

    Returns the errors that `decide` raised, by partition.
    """
    cache, left, refusals = cluster.cache, set(parts), Refusals()
    await cache.catch_up()
    while left:
        changes = {}
        for part in left:
            try:
                if (old := cache.partition_state(part)) is None:
                    raise ApiError(Code.UNKNOWN_TOPIC_OR_PARTITION, "the topic has been deleted")
                changes[part] = decide(part, old)
            except ApiError as refusal:
                refusals[part] = refusal
        left = await cache.commit_partition_states(changes, {})
    await cluster.publish()
    return refusals


async def rebalance(
    cluster: Cluster, *, even: bool, dry_run: bool
) -> dict[TopicIdPartition, Replicas]:
    """Move replicas off draining brokers and, with `even`, balance the rest. Returns the moves."""
    await cluster.cache.catch_up()
    moves = _plan(cluster.cache, (), even=even)
    if not dry_run:
        for refusal in (await reassign(cluster, moves)).values():
            raise refusal
    return moves


def _plan(
    cache: MetadataCache, leaving: Collection[int], *, even: bool
) -> dict[TopicIdPartition, Replicas]:
    staying = {
        id: m.rack for id, m in cache.members.items() if not (m.is_draining or id in leaving)
    }
    if down := sorted(staying.keys() - cache.live.keys()):
        cause = f"broker {down[0]} is not running; start it, or drain it first"
        raise ApiError(Code.INVALID_REQUEST, cause)
    current = {
        part: each.target or each.replicas for part, each in cache.all_partition_states().items()
    }
    for part, replicas in current.items():
        if len(replicas) > len(staying):
            raise ApiError(
                Code.INVALID_REQUEST,
                f"{cache.names[part[0]]!r} has {len(replicas)} replicas, and {len(staying)} "
                "broker(s) would be left to hold them; add a broker first",
            )
    return rebalanced(current, staying, even=even)


async def drain(
    cluster: Cluster, node_ids: Collection[int], *, dry_run: bool
) -> dict[TopicIdPartition, Replicas]:
    """Mark brokers as draining and begin moving their replicas away. Returns the moves."""
    await cluster.cache.catch_up()
    for node_id in node_ids:
        _require_member(cluster.cache, node_id)
    moves = _plan(cluster.cache, node_ids, even=False)
    if dry_run:
        return moves
    for node_id in node_ids:
        await set_draining(cluster, node_id, True)
    return await rebalance(cluster, even=False, dry_run=False)


async def set_draining(cluster: Cluster, node_id: int, is_draining: bool) -> None:
    cache = cluster.cache
    while True:
        _require_member(cache, node_id)
        member = replace(cache.members[node_id], is_draining=is_draining)
        if await cache.commit(
            cache.members.if_unchanged(node_id), [cache.members.change(node_id, member)]
        ):
            await cluster.publish()
            return


async def remove(cluster: Cluster, node_id: int) -> None:
    """Remove a broker from the cluster. It must be drained and stopped."""
    cache = cluster.cache
    await cache.catch_up()
    while True:
        _require_member(cache, node_id)
        held = sum(node_id in each.all_replicas for each in cache.all_partition_states().values())
        if held or not cache.members[node_id].is_draining:
            cause = f"broker {node_id} holds {held} partition(s); drain it first"
            raise ApiError(Code.INVALID_REQUEST, cause)
        if node_id in cache.live:
            raise ApiError(Code.INVALID_REQUEST, f"broker {node_id} is running; stop it first")
        expect = cache.members.if_unchanged(node_id) | cache.live.if_unchanged(node_id)
        if await cache.commit(expect, [cache.members.change(node_id, None)]):
            await cluster.publish()
            return


def _require_member(cache: MetadataCache, node_id: int) -> None:
    if node_id not in cache.members:
        known = ", ".join(map(str, sorted(cache.members)))
        raise ApiError(Code.INVALID_REQUEST, f"there is no broker {node_id}; there are {known}")
