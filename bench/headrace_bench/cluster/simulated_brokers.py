"""How fast the controller of a large cluster of **simulated** brokers handles a broker's death.

A simulated broker is only a registration in etcd, on a lease that this process renews. It has no
data and no metadata cache. Two of them are candidates for controller, and each of those also has a
process that runs the broker's real `MetadataCache` and `Controller`. etcd is real, and a third
`MetadataCache`, in this process, observes the controller's changes.
"""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from uuid import uuid4

import uvloop
from msgspec.structs import replace

from headrace.errors import Error
from headrace_bench.harness.etcd import Etcd
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.results import Entry
from headrace_broker.controller.controller import Controller
from headrace_broker.metadata.assignment import spread
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.lease import BrokerLease
from headrace_broker.metadata.partition_state import NO_LEADER, preferred
from headrace_broker.metadata.records import (
    VERSION,
    BrokerRecord,
    BrokerRegistration,
    ClusterIdentity,
    TopicSpec,
)
from headrace_broker.metadata.stores.etcd import EtcdStore
from headrace_broker.metadata.stores.store import StoreUnavailable
from headrace_broker.settings import Settings

REPLICAS = 3
CANDIDATES = 2
_TOPIC_PARTITIONS = 100
_RENEWALS_PER_LEASE = 6
_PATIENCE_S = 60
_SPAWN = multiprocessing.get_context("spawn")


class Scale(NamedTuple):
    brokers: int
    partitions: int


def measure(
    folder: Path, scale: Scale, *, lease_s: int, repeats: int, say: Callable[[str], None]
) -> dict[bool, Entry]:
    """Return the measurements, keyed by whether the dead broker was the controller."""
    entries = {False: Entry(), True: Entry()}

    async def trials(url: str) -> None:
        async with _running_cache(url) as (cache, tasks):
            simulated_brokers = _SimulatedBrokers(url, cache, tasks, lease_s)
            try:
                await simulated_brokers.gather(scale)
                for turn in range(repeats):
                    bystander = CANDIDATES + turn % (scale.brokers - CANDIDATES)
                    for is_controller, entry in entries.items():
                        figures = await simulated_brokers.lose(
                            cache.controller_id if is_controller else bystander
                        )
                        say(f"  run {turn + 1} of {repeats}: {figures['moved_s']:.3g} s")
                        entry.note(figures)
            finally:
                for node_id in range(scale.brokers):
                    simulated_brokers.end(node_id)

    with Etcd(folder) as etcd:
        try:
            uvloop.run(trials(etcd.url))
        except (Error, StoreUnavailable) as error:
            raise Error(f"the simulated cluster failed: {error}") from error
        except ExceptionGroup as errors:
            if errors.split((Error, StoreUnavailable))[1]:
                raise
            raise Error(f"the simulated cluster failed: {errors.exceptions[0]}") from errors
    return entries


@asynccontextmanager
async def _running_cache(url: str) -> AsyncIterator[tuple[MetadataCache, asyncio.TaskGroup]]:
    cache = MetadataCache(EtcdStore([url], prefix=Settings().etcd_prefix))
    try:
        await cache.load()
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(cache.run())
            yield cache, tasks
            following.cancel()
    finally:
        await cache.store.close()


def _run_candidate(url: str, node_id: int, lease: int, has_loaded: Event) -> None:
    """Run a real `Controller` under a simulated broker's lease, until the process is killed."""

    async def run() -> None:
        settings = Settings(node_id=node_id, etcd=(url,), min_insync_replicas=2)
        async with _running_cache(url) as (cache, _):
            own = BrokerLease(cache, node_id, lease_ms=settings.lease_time)
            own.id = lease
            has_loaded.set()
            await Controller(cache, own, settings).run()

    with suppress(KeyboardInterrupt):
        uvloop.run(run())


class _SimulatedBrokers:
    def __init__(
        self, url: str, cache: MetadataCache, tasks: asyncio.TaskGroup, lease_s: int
    ) -> None:
        self._url = url
        self._cache = cache
        self._tasks = tasks
        self._lease_s = lease_s
        self._renewing: dict[int, asyncio.Task[None]] = {}
        self._candidates: dict[int, BaseProcess] = {}

    async def gather(self, scale: Scale) -> None:
        """Create the cluster's metadata, register every broker, and wait for a controller."""
        cache = self._cache
        racks = {node_id: f"rack-{node_id % REPLICAS}" for node_id in range(scale.brokers)}
        placed = spread(scale.partitions, REPLICAS, racks, start=0)
        changes = [cache.identity.change(None, ClusterIdentity(VERSION, "simulated", b""))]
        changes += [
            cache.members.change(node_id, BrokerRecord(rack)) for node_id, rack in racks.items()
        ]
        for start in range(0, scale.partitions, _TOPIC_PARTITIONS):
            spec = TopicSpec(uuid4(), {}, tuple(placed[start : start + _TOPIC_PARTITIONS]))
            changes.append(cache.topics.change(f"topic-{start}", spec))
        await cache.commit_all(changes)
        # Store a state record for every partition, as a long-running cluster would have.
        await cache.commit_partition_states(cache.all_partition_states(), {})
        for node_id in racks:
            await self._register(node_id)
        for node_id in range(CANDIDATES):
            await self._start_candidate(node_id)
        await self._until(lambda: cache.controller_id != NO_LEADER, "elect a controller")

    async def lose(self, node_id: int) -> Figures:
        """Kill a broker, time how long its partitions take to fail over, and then restore it.

        The broker dies just after renewing its lease, which is the worst case.
        """
        cache = self._cache
        held = {
            p: each for p, each in cache.all_partition_states().items() if node_id in each.replicas
        }
        if not any(each.leader == node_id for each in held.values()):
            raise Error(f"broker {node_id} leads nothing, so there is nothing to measure")

        def has_moved() -> bool:
            found = (cache.partition_states[part] for part in held)
            return all(node_id not in p.isr and p.leader in cache.live for p in found)

        self.end(node_id)
        renewed_at = perf_counter()
        await self._renew(cache.live[node_id].lease)
        await self._until(lambda: node_id not in cache.live, "end a lease")
        lapsed_at = perf_counter()
        await self._until(has_moved, "move a dead broker's partitions")
        moved_at = perf_counter()
        await self._register(node_id)
        if node_id < CANDIDATES:
            await self._start_candidate(node_id)
        # Restore the ISRs and preferred leaders, as would happen once the broker caught up.
        while held:
            back = {p: replace(cache.partition_states[p], isr=held[p].replicas) for p in held}
            left = await cache.commit_partition_states(
                {p: preferred(each) for p, each in back.items()}, {}
            )
            held = {part: held[part] for part in left}
        return {"moved_s": moved_at - renewed_at, "after_lease_s": moved_at - lapsed_at}

    def end(self, node_id: int) -> None:
        """Stop renewing a broker's lease, and kill its candidate process if it has one."""
        if renewing := self._renewing.pop(node_id, None):
            renewing.cancel()
        if process := self._candidates.pop(node_id, None):
            process.kill()
            process.join()

    async def _register(self, node_id: int) -> None:
        cache = self._cache
        lease = await cache.store.grant(self._lease_s)
        self._renewing[node_id] = self._tasks.create_task(self._keep_renewing(lease))
        registration = BrokerRegistration(
            folder_id=uuid4(),
            run_id=uuid4(),
            lease=lease,
            listeners=(),
            http_port=0,
            feed_socket="",
            peer_host="",
            peer_port=0,
        )
        await cache.commit({}, [cache.live.change(node_id, registration, lease)])

    async def _keep_renewing(self, lease: int) -> None:
        while True:
            await asyncio.sleep(self._lease_s / _RENEWALS_PER_LEASE)
            await self._renew(lease)

    async def _renew(self, lease: int) -> None:
        if not await self._cache.store.renew(lease):
            raise Error("a lease ran out before it was renewed; this machine is too busy")

    async def _start_candidate(self, node_id: int) -> None:
        has_loaded = _SPAWN.Event()
        job = self._url, node_id, self._cache.live[node_id].lease, has_loaded
        process = _SPAWN.Process(target=_run_candidate, args=job, daemon=True)
        process.start()
        self._candidates[node_id] = process
        if not await asyncio.to_thread(has_loaded.wait, _PATIENCE_S):
            raise Error("a candidate for controller did not start")

    async def _until(self, holds: Callable[[], bool], what: str) -> None:
        deadline = perf_counter() + _PATIENCE_S
        while not holds():
            if perf_counter() > deadline:
                raise Error(f"it did not {what} within {_PATIENCE_S} s")
            with suppress(StoreUnavailable):
                await self._cache.wait_for_revision(self._cache.revision + 1)
