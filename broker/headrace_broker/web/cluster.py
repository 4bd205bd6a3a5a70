"""The routes that `headrace cluster` uses."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.controller import reassignment
from headrace_broker.metadata.assignment import Replicas
from headrace_broker.metadata.broker_config import CLUSTER, MOVE_RATE
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    PartitionState,
    TopicIdPartition,
    awaited,
)
from headrace_broker.web.calls import HttpCall


class _BrokerChange(msgspec.Struct, forbid_unknown_fields=True):
    brokers: list[int] = []
    dry_run: bool = False
    rate: int | None = None
    """The cluster's `move.rate` from now on."""


async def status(call: HttpCall) -> web.StreamResponse:
    """Report the brokers, and the partitions that need attention.

    A partition is listed if it is being reassigned, is under-replicated, has no leader, or has had
    an election that may have lost records.
    """
    cluster = _cluster(call, Op.DESCRIBE)
    cache = cluster.cache
    partition_states, recovery = cache.all_partition_states(), cache.recovery.get(None)
    leads = Counter(each.leader for each in partition_states.values())
    holds = Counter(id for each in partition_states.values() for id in each.all_replicas)
    return await call.json(
        {
            "cluster_id": cluster.id,
            "controller": cache.controller.get(None),
            "is_current": not cluster.lease.has_lapsed,
            "recovery": {"waiting_for": recovery.awaited} if recovery else None,
            "partition_count": len(partition_states),
            "move_rate": call.node.settings.move_rate,
            "brokers": [
                _broker(cache, id) | {"leads": leads[id], "holds": holds[id]}
                for id in sorted(cache.members)
            ],
            "partitions": [
                _partition(cache, part, each)
                for part, each in partition_states.items()
                if each.target
                or each.loss.elected_ms
                or len(each.isr) < len(each.replicas)
                or each.leader == NO_LEADER
            ],
        }
    )


def _broker(cache: MetadataCache, node_id: int) -> dict[str, Any]:
    member, running = cache.members[node_id], cache.live.get(node_id)
    state = "down" if running is None else "stopping" if running.is_stopping else "up"
    return {
        "node_id": node_id,
        "state": state,
        "draining": member.is_draining,
        "rack": member.rack,
        "host": running and running.listeners[0].host,
        "port": running and running.listeners[0].port,
        "http_port": running and running.http_port,
    }


def _partition(
    cache: MetadataCache, part: TopicIdPartition, partition_state: PartitionState
) -> dict[str, Any]:
    loss = partition_state.loss
    return {
        "topic": cache.names[part[0]],
        "partition": part[1],
        "leader": None if partition_state.leader == NO_LEADER else partition_state.leader,
        "leader_epoch": partition_state.leader_epoch,
        "replicas": partition_state.replicas,
        "in_sync": partition_state.isr,
        "waiting_for": awaited(partition_state),
        "moving_to": partition_state.target or None,
        "loss": msgspec.structs.asdict(loss) if loss.elected_ms else None,
    }


async def rebalance(call: HttpCall) -> web.StreamResponse:
    cluster, wanted = _change(call)
    return await _move(call, wanted, partial(reassignment.rebalance, cluster, even=True))


async def drain(call: HttpCall) -> web.StreamResponse:
    cluster, wanted = _change(call)
    return await _move(call, wanted, partial(reassignment.drain, cluster, wanted.brokers))


async def undrain(call: HttpCall) -> web.StreamResponse:
    cluster, wanted = _change(call)
    for node_id in () if wanted.dry_run else wanted.brokers:
        await reassignment.set_draining(cluster, node_id, False)
    return await _answer(call, cluster, {})


async def remove(call: HttpCall) -> web.StreamResponse:
    cluster, wanted = _change(call)
    for node_id in () if wanted.dry_run else wanted.brokers:
        await reassignment.remove(cluster, node_id)
    return await _answer(call, cluster, {})


async def _move(
    call: HttpCall,
    wanted: _BrokerChange,
    begin: Callable[..., Awaitable[Mapping[TopicIdPartition, Replicas]]],
) -> web.StreamResponse:
    if wanted.rate is not None:
        call.caller.require(Op.ALTER_CONFIGS, Resource.CLUSTER)
        await begin(dry_run=True)  # A request that is refused must not change the rate.
        await call.node.config.alter(
            CLUSTER, lambda old: {**old, MOVE_RATE: str(wanted.rate)}, validate_only=wanted.dry_run
        )
    return await _answer(call, call.node.cluster, await begin(dry_run=wanted.dry_run))


def _cluster(call: HttpCall, operation: Op) -> Cluster:
    call.caller.require(operation, Resource.CLUSTER)
    return call.node.cluster


def _change(call: HttpCall) -> tuple[Cluster, _BrokerChange]:
    return _cluster(call, Op.ALTER), msgspec.json.decode(call.body or b"{}", type=_BrokerChange)


async def _answer(
    call: HttpCall, cluster: Cluster, moves: Mapping[TopicIdPartition, Replicas]
) -> web.StreamResponse:
    names = cluster.cache.names
    listed = [
        {"topic": names[topic_id], "partition": index, "replicas": replicas}
        for (topic_id, index), replicas in moves.items()
        if topic_id in names
    ]
    return await call.json({"moves": listed})
