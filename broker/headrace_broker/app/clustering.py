"""A broker's way into its cluster, and out of it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import UUID, uuid4

from headrace_broker.app.ports import Ports, peer_host, port_of
from headrace_broker.cluster.controller import Controller
from headrace_broker.cluster.joining import Joining, check_badge, open_charter, read_badge
from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.cluster.placement import NOBODY, Placement, awaited
from headrace_broker.cluster.records import Registration
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.shared_topics import SharedTopics
from headrace_broker.cluster.view import View
from headrace_broker.errors import StartupError, warn_seldom
from headrace_broker.node import Node
from headrace_broker.replication.roles import Coordinator, Roles
from headrace_broker.settings import Settings
from headrace_broker.stores.embedded import EmbeddedStore
from headrace_broker.stores.etcd import open_etcd
from headrace_broker.stores.store import Store, Unreachable

log = logging.getLogger(__name__)

_PATIENCE_S = 10.0
_ELECTION_S = 2.0
_HAND_OVER_S = 10.0
_RETRY_S = 0.2


@asynccontextmanager
async def find_cluster(
    settings: Settings, metadata: MetadataStore, shared_store: Path | None
) -> AsyncIterator[Cluster | None]:
    """Yield None for a single broker. Nothing in the data folder is changed."""
    badge = read_badge(metadata)
    check_badge(badge, settings, is_clustered=bool(settings.etcd or shared_store))
    store: Store
    if settings.etcd:
        store = open_etcd(settings)
    elif shared_store:
        store = EmbeddedStore(shared_store)
    else:
        yield None
        return
    try:
        await _patiently((view := View(store)).load)
        async with _running(view.run):
            await _patiently(partial(open_charter, view, badge, metadata.cluster_id))
        yield Cluster(view, settings)
    finally:
        await store.close()


@asynccontextmanager
async def take_part(node: Node, ports: Ports) -> AsyncIterator[None]:
    """Be one of the cluster's brokers for as long as the block lasts."""
    cluster, settings, topics = node.cluster, node.settings, node.topics
    assert cluster
    assert ports.peers
    assert isinstance(topics, SharedTopics)
    joining = Joining(cluster, topics, node.metadata, node.storage.record)
    register = partial(_registration, node, ports, uuid4())
    rack = settings.rack or socket.gethostname()
    coordinators: dict[str, Coordinator] = {
        node.groups.log.name: node.groups,
        node.transactions.log.name: node.transactions,
    }
    async with _running(cluster.view.run):
        await _patiently(partial(joining.join, register, rack=rack, on_etcd=bool(settings.etcd)))
        log.info("this is broker %d of cluster %s", node.id, cluster.id)
        try:
            async with _running(
                cluster.membership.run,
                partial(cluster.peers.serve, ports.peers),
                Controller(cluster.view, cluster.membership, settings).run,
                Roles(cluster, topics, node.logs, settings, coordinators).run,
            ):
                await _until_none(cluster, partial(_awaits_election, node.id), _ELECTION_S)
                await cluster.tell_the_others()  # So a topic made from now on counts this broker.
                yield
        finally:
            await cluster.membership.leave()


async def hand_over(cluster: Cluster) -> None:
    """Wait until other brokers lead whatever they can, and writes no longer wait for this one."""
    live = cluster.view.live

    def is_needed(placement: Placement) -> bool:
        staying = (id for id in placement.in_sync if id in live and not live[id].is_stopping)
        return cluster.node_id in placement.in_sync and any(True for _ in staying)

    with suppress(Unreachable):
        await cluster.membership.announce_stop()
        if await _until_none(cluster, is_needed, _HAND_OVER_S):
            await cluster.publish()
            return
    log.warning("cannot hand this broker's partitions over; they will move when its lease ends")


def _awaits_election(node_id: int, placement: Placement) -> bool:
    return placement.leader == NOBODY and node_id in (placement.in_sync or awaited(placement))


async def _until_none(
    cluster: Cluster, matches: Callable[[Placement], bool], timeout_s: float
) -> bool:
    """Say whether no placement matched in time."""
    view = cluster.view
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while any(map(matches, view.all_placements().values())):
                with suppress(Unreachable):
                    await view.reach(view.revision + 1)
            await cluster.is_settled.wait()
            return True
    return False


def _registration(node: Node, ports: Ports, run_id: UUID, folder_id: UUID) -> Registration:
    assert ports.peers
    return Registration(
        folder_id=folder_id,
        run_id=run_id,
        listeners=tuple(ports.kafka.values()),
        http_port=node.settings.http_port,
        feed_socket=str(node.feed_socket),
        peer_host=peer_host(node.settings),
        peer_port=port_of(ports.peers),
    )


@asynccontextmanager
async def _running(*jobs: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job()) for job in jobs]
        yield
        for task in tasks:
            task.cancel()


async def _patiently(step: Callable[[], Awaitable[None]]) -> None:
    deadline = monotonic() + _PATIENCE_S
    while True:
        try:
            return await step()
        except Unreachable as error:
            if monotonic() > deadline:
                raise StartupError(f"cannot join the cluster: {error}; check --etcd") from None
            warn_seldom(f"waiting to join the cluster: {error}")
            await asyncio.sleep(_RETRY_S)
