"""A broker's way into its cluster, and out of it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar
from uuid import UUID, uuid4

from headrace.errors import Error
from headrace_broker.app.ports import Ports, peer_host, port_of
from headrace_broker.cluster.admission import Admission, check_auth, check_badge, read_badge
from headrace_broker.cluster.controller import Controller
from headrace_broker.cluster.joining import Joining
from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.cluster.placement import NOBODY, Placement, awaited
from headrace_broker.cluster.records import Registration
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.shared_topics import SharedTopics
from headrace_broker.cluster.store_recovery import StoreRecovery
from headrace_broker.cluster.view import list_state
from headrace_broker.errors import StartupError, warn_seldom
from headrace_broker.node import Node
from headrace_broker.replication.roles import Coordinator, Roles
from headrace_broker.settings import Settings
from headrace_broker.stores.embedded import EmbeddedStore
from headrace_broker.stores.etcd import open_etcd
from headrace_broker.stores.store import Store, Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_S = 10.0
_ELECTION_S = 2.0
_HAND_OVER_S = 10.0
_RETRY_S = 0.2


@asynccontextmanager
async def find_cluster(
    settings: Settings, metadata: MetadataStore, shared_store: Path | None, stopping: asyncio.Event
) -> AsyncIterator[Cluster | None]:
    """Yield None for a single broker. Nothing in the data folder is changed."""
    badge = read_badge(metadata)
    if badge and shared_store and not (shared_store.exists() or settings.recover):
        shared_store = None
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
        yield await _patiently(partial(Admission(store, metadata, settings).admit, stopping))
    finally:
        await store.close()


@asynccontextmanager
async def take_part(node: Node, ports: Ports, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Be one of the cluster's brokers for as long as the block lasts.

    If the view halts, this sets `stopping`, and the caller raises the view's failure once it has
    stopped cleanly.
    """
    member = _Member(node, ports)
    view = member.cluster.view

    async def stop_at_halt() -> None:
        await view.has_halted.wait()
        stopping.set()

    assert ports.peers
    try:
        async with _running(
            partial(member.cluster.peers.serve, ports.peers), member.run, stop_at_halt
        ):
            await member.has_started.wait()
            yield
    finally:
        await member.cluster.membership.leave()


class _Member:
    def __init__(self, node: Node, ports: Ports) -> None:
        assert node.cluster
        assert isinstance(node.topics, SharedTopics)
        self.cluster = cluster = node.cluster
        self.has_started = asyncio.Event()
        self._node = node
        self._topics = node.topics
        self._joining = Joining(
            cluster, node.topics, node.metadata, node.storage.record, node.settings
        )
        self._registration = _registration(node, ports, cluster.view.folder_id)

    async def run(self) -> None:
        if self.cluster.view.is_recovering:
            await self._recover()
        await self._replicate()

    async def _recover(self) -> None:
        cluster, node, view = self.cluster, self._node, self.cluster.view
        if node.settings.recover and node.topics.by_name and not view.charter:
            node.logs.keeps_all = True
            log.warning(
                "this folder has no copy of the store, so snapshots may be lost; retention and "
                "compaction are off until this broker is restarted (see docs/recovery.md)"
            )
        recovery = StoreRecovery(cluster, node.topics, node.metadata, node.storage.threads.work)
        async with _running(view.run):
            await _patiently(self._register)
            async with _running(cluster.membership.run):
                self.has_started.set()
                await recovery.run()
        await cluster.membership.leave()
        view.adopt(await _patiently(partial(list_state, view.store)), is_recovering=False)
        try:
            check_auth(view, view.charter[None], node.settings)
        except StartupError as error:
            view.halt(error)  # At once, since clients are already being served.

    async def _register(self) -> None:
        try:
            await self._joining.register(self._registration)
        except Unreachable:
            if self.cluster.view.recovery:  # Or it has just ended, without this broker.
                raise

    async def _replicate(self) -> None:
        cluster, node, view = self.cluster, self._node, self.cluster.view
        coordinators: dict[str, Coordinator] = {
            node.groups.log.name: node.groups,
            node.transactions.log.name: node.transactions,
        }
        async with _running(view.run):
            await self._join()
            log.info("this is broker %d of cluster %s", node.id, cluster.id)
            view.charter.observers.append(self._check_auth)
            self._check_auth()
            async with _running(
                cluster.membership.run,
                partial(cluster.saver.run, node.metadata, node.storage.record),
                Controller(view, cluster.membership, node.settings).run,
                Roles(cluster, self._topics, node.logs, node.settings, coordinators).run,
            ):
                await _until_none(cluster, partial(_awaits_election, node.id), _ELECTION_S)
                await cluster.tell_the_others()  # So a topic made from now on counts this broker.
                self.has_started.set()
                await asyncio.Event().wait()

    async def _join(self) -> None:
        async def join() -> None:
            if failure := self.cluster.view.failure:
                raise failure
            await self._joining.join(self._registration)
            await self._topics.take_recovered_names()

        await _patiently(join)

    def _check_auth(self, _: object = None) -> None:
        """Stop if a broker that started while this one was out of touch has changed `auth`."""
        view = self.cluster.view
        if view.charter[None].has_auth != bool(self._node.settings.auth):
            view.halt(Error("auth has been changed in this broker's cluster; give it that setting"))


async def hand_over(cluster: Cluster) -> None:
    """Wait until other brokers lead whatever they can, and writes no longer wait for this one."""
    live = cluster.view.live
    if cluster.view.failure or cluster.view.is_recovering:
        return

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


def _registration(node: Node, ports: Ports, folder_id: UUID) -> Registration:
    assert ports.peers
    return Registration(
        folder_id=folder_id,
        run_id=uuid4(),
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


async def _patiently(step: Callable[[], Awaitable[T]]) -> T:
    deadline = monotonic() + _PATIENCE_S
    while True:
        try:
            return await step()
        except Unreachable as error:
            if monotonic() > deadline:
                raise StartupError(f"cannot join the cluster: {error}; check --etcd") from None
            warn_seldom(f"waiting to join the cluster: {error}")
            await asyncio.sleep(_RETRY_S)
