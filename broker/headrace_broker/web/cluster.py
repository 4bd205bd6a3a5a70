"""The routes that `headrace cluster` uses."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.controller import reassignment
from headrace_broker.metadata.assignment import Replicas
from headrace_broker.metadata.cache import View
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import NOBODY, Part, Placement, awaited
from headrace_broker.web.calls import Call


class _Wanted(msgspec.Struct, forbid_unknown_fields=True):
    brokers: list[int] = []
    dry_run: bool = False


async def status(call: Call) -> web.StreamResponse:
    """It lists only the partitions that are not as they should be, or have lost records."""
    cluster = _cluster(call, Op.DESCRIBE)
    view = cluster.view
    placements, recovery = view.all_placements(), view.recovery.get(None)
    leads = Counter(each.leader for each in placements.values())
    holds = Counter(id for each in placements.values() for id in each.holders)
    return await call.json(
        {
            "cluster_id": cluster.id,
            "controller": view.controller.get(None),
            "is_current": not cluster.membership.has_lapsed,
            "recovery": {"waiting_for": recovery.awaited} if recovery else None,
            "partition_count": len(placements),
            "brokers": [
                _broker(view, id) | {"leads": leads[id], "holds": holds[id]}
                for id in sorted(view.members)
            ],
            "partitions": [
                _partition(view, part, each)
                for part, each in placements.items()
                if each.target
                or each.loss.elected_ms
                or len(each.in_sync) < len(each.replicas)
                or each.leader == NOBODY
            ],
        }
    )


def _broker(view: View, node_id: int) -> dict[str, Any]:
    member, running = view.members[node_id], view.live.get(node_id)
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


def _partition(view: View, part: Part, placement: Placement) -> dict[str, Any]:
    loss = placement.loss
    return {
        "topic": view.names[part[0]],
        "partition": part[1],
        "leader": None if placement.leader == NOBODY else placement.leader,
        "leader_epoch": placement.leader_epoch,
        "replicas": placement.replicas,
        "in_sync": placement.in_sync,
        "waiting_for": awaited(placement),
        "moving_to": placement.target or None,
        "loss": msgspec.structs.asdict(loss) if loss.elected_ms else None,
    }


async def rebalance(call: Call) -> web.StreamResponse:
    cluster, wanted = _change(call)
    moves = await reassignment.rebalance(cluster, even=True, dry_run=wanted.dry_run)
    return await _answer(call, cluster, moves)


async def drain(call: Call) -> web.StreamResponse:
    cluster, wanted = _change(call)
    moves = await reassignment.drain(cluster, wanted.brokers, dry_run=wanted.dry_run)
    return await _answer(call, cluster, moves)


async def undrain(call: Call) -> web.StreamResponse:
    cluster, wanted = _change(call)
    for node_id in () if wanted.dry_run else wanted.brokers:
        await reassignment.set_draining(cluster, node_id, False)
    return await _answer(call, cluster, {})


async def remove(call: Call) -> web.StreamResponse:
    cluster, wanted = _change(call)
    for node_id in () if wanted.dry_run else wanted.brokers:
        await reassignment.remove(cluster, node_id)
    return await _answer(call, cluster, {})


def _cluster(call: Call, operation: Op) -> Cluster:
    call.caller.require(operation, Resource.CLUSTER)
    return call.node.cluster


def _change(call: Call) -> tuple[Cluster, _Wanted]:
    return _cluster(call, Op.ALTER), msgspec.json.decode(call.body or b"{}", type=_Wanted)


async def _answer(
    call: Call, cluster: Cluster, moves: Mapping[Part, Replicas]
) -> web.StreamResponse:
    names = cluster.view.names
    listed = [
        {"topic": names[topic_id], "partition": index, "replicas": replicas}
        for (topic_id, index), replicas in moves.items()
        if topic_id in names
    ]
    return await call.json({"moves": listed})
