"""One seed: a broker that is run, crashed and recovered a few times, on devices that misbehave.

At a step of a run, recovery included, the devices are copied. Each copy then loses power,
or only its process, and a new broker on it is audited. One copy goes on as the next run.
Now and then that copy first leaves its cluster of one, so that the next run has to migrate it.
"""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from headrace.units import KIB
from headrace_broker.app.assembly import Devices, assemble
from headrace_broker.app.cluster_member import cluster_membership, find_cluster
from headrace_broker.app.data_folder import recover_logs
from headrace_broker.app.metadata_store import leave_cluster
from headrace_broker.controller.admission import read_node_identity
from headrace_broker.errors import ApiError, Code, StartupError, SyncFailed
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.stores.embedded import EmbeddedStore
from headrace_broker.settings import Settings
from headrace_broker.tiers.journal import Cause
from headrace_broker.tiers.layout import FolderLayout
from tests.faults.simulator.audit import Audit, Promises
from tests.faults.simulator.bucket import ModelBucket, check_sweep, model_objects
from tests.faults.simulator.clock import PROMPT_THREADS, Clock, slow_threads
from tests.faults.simulator.devices import (
    ROOT,
    SMALL,
    Faults,
    ModelDisk,
    ModelMemory,
    ModelMetadata,
    ModelStoreFile,
)
from tests.faults.simulator.history import History
from tests.faults.simulator.workload import Workload

MODES = {"hot on DAX": ("hot", True), "hot, emulated": ("hot", False), "disk": ("disk", False)}
MAX_UNSYNCED_MS = 100
_TIERED = {"object_store": "s3://model", "remote_storage": True, "local_retention_size": 0}


@dataclass(frozen=True)
class Crash:
    disk: ModelDisk
    memory: ModelMemory | None
    bucket: ModelBucket
    metadata: bytes
    store: bytes
    at_risk: bool
    promises: Promises
    synced: float
    """What a power cut, now or during recovery, would leave of `promises.kept`."""

    def without_power(self, rng):
        keep = rng.choice([0, 0.5, 0.5, 0.9])
        return replace(
            self,
            disk=self.disk.after_power_cut(rng, keep),
            memory=self.memory and self.memory.after_power_cut(rng, keep),
            promises=replace(self.promises, kept=self.synced),
        )


class World:
    def __init__(self, seed, *, mode=None, share=1, tiered=False):
        """`share` is how many of the steps are cut at. `tiered` adds the object tier."""
        self.rng, self.clock, self.serials = random.Random(seed), Clock(), count(1)
        self.durability, self.persistent = MODES[mode or list(MODES)[seed % len(MODES)]]
        self.share, self.tiered = share, tiered
        self.other_folders = [ROOT / "other"] if seed % 4 == 3 else []
        self.tally = Counter()

    def run(self, runs=3, steps=150):
        rng = self.rng
        promises = Promises(History(), 0, 0, {}, True)
        disk = ModelDisk()
        for folder in self.other_folders:
            disk.make_folder(folder)
            disk.sync(ROOT)
        crash = Crash(disk, None, ModelBucket(), b"", b"", False, promises, 0)
        for _ in range(runs):
            run = _Run(self, crash, faulty=True)
            self.clock.run(run.until_crash(rng.randint(steps // 10, 2 * steps)))
            self.tally.update(run.faults.injected | {"steps": run.steps})
            for each in run.crashes:
                self._audit(each)
            crash = run.crashes[-1]
            crash = crash.without_power(rng) if rng.random() < 0.6 else crash
            if run.history and not crash.promises.audited and rng.random() < 0.2:
                self.tally["migrations"] += 1
                crash = self.clock.run(_without_cluster(crash))

    def _audit(self, crash):
        powered = self.rng.random() < 0.2
        self.tally["kills" if powered else "power cuts"] += 1
        crash = crash if powered else crash.without_power(self.rng)
        self.clock.run(_Run(self, crash, faulty=False).recover())


def first_failure(worlds):
    """Run each in turn, and return the message of the first audit or start that fails."""
    for world in worlds:
        try:
            world.run()
        except* (AssertionError, StartupError, ApiError) as errors:
            while isinstance(errors, BaseExceptionGroup):
                errors = errors.exceptions[0]
            message = str(errors)
        else:
            continue
        return message
    return "nothing was caught"


async def _await_retries(node):
    """Wait, as clients would, for the coordinators' loads and the leaders' sweep.

    A start that meets a disk error leaves both to be retried in the background.
    """
    for _ in range(3):
        await asyncio.sleep(1)
        await node.transactions.leader.resolve_open()
    if any(
        len(log.loaded) < len(log.partitions) for log in (node.groups.log, node.transactions.log)
    ):
        raise ApiError(Code.COORDINATOR_LOAD_IN_PROGRESS, "a coordinator has not loaded")


async def _without_cluster(crash):
    metadata = ModelMetadata(crash.metadata)
    cache = MetadataCache(EmbeddedStore(ModelStoreFile(crash.store, PROMPT_THREADS.work)))
    await cache.load()
    await leave_cluster(cache, metadata, read_node_identity(metadata))
    return replace(crash, metadata=metadata.saved, store=b"")


class _Run:
    """A broker's life, from the crash before it."""

    def __init__(self, world, crash, *, faulty):
        self.world, self.before, self.faulty = world, crash, faulty
        self.disk, self.metadata = crash.disk.copy(), ModelMetadata(crash.metadata)
        self.memory = ModelMemory(persistent=world.persistent)
        self.threads = slow_threads(world.rng) if faulty else PROMPT_THREADS
        self.store = ModelStoreFile(crash.store, self.threads.work)
        self.faults = Faults(world.rng)
        self.disk.faults = self.metadata.faults = self.store.faults = self.faults
        self.bucket = crash.bucket.copy()
        self.bucket.faults = self.faults if faulty else Faults()
        self.node = self.history = None
        self.recovered = self.ambiguous_tear = False
        self.steps = 0
        self.crashes = []

    async def _open(self):
        world, before = self.world, self.before
        world.clock.now += 1  # No host restarts within a millisecond.
        settings = Settings(
            data_dir=ROOT,
            hot_size=128 * KIB,
            durability=world.durability,
            max_unsynced=MAX_UNSYNCED_MS,
            **_TIERED if world.tiered else {},
        )
        await (store := EmbeddedStore(self.store)).end_leases()
        cluster = await find_cluster(settings, self.metadata, store, asyncio.Event())
        slabs = before.memory and before.memory.slabs()
        layout = FolderLayout(ROOT, world.other_folders)
        layout.find_partitions(self.disk)
        recovered = recover_logs(
            self.disk,
            layout,
            self.metadata,
            slabs,
            at_risk=before.at_risk,
            tuning=SMALL,
        )
        self.recovered = True
        self.ambiguous_tear = any(each.cause is Cause.EITHER for each in recovered.journal_flaws)
        world.tally["ambiguous tears"] += self.ambiguous_tear
        objects = model_objects(self.bucket, self.disk, self.threads) if world.tiered else None
        return await assemble(
            settings,
            Devices(self.disk, self.memory, objects, self.threads, SMALL),
            cluster=cluster,
            layout=layout,
            metadata=self.metadata,
            recovered=recovered,
            quotas=None,
            hot_kind="model",
            feed_socket=ROOT,
        )

    async def recover(self, then=None):
        self.node = node = await self._open()
        async with asyncio.TaskGroup() as tasks:
            storage = tasks.create_task(node.storage.run())
            async with cluster_membership(node, (), None, asyncio.Event()):
                if any(self.faults.injected.values()):
                    await _await_retries(node)
                promises = replace(self.before.promises, ambiguous_tear=self.ambiguous_tear)
                found = await Audit(node, promises).run()
                if then:
                    self.history = found
                    await then()
                elif self.world.tiered:
                    segments = [each for log in node.logs.partitions for each in log.segments]
                    evicted = sum(each.channel.is_evicted for each in segments)
                    self.world.tally["evicted segments read"] += evicted
                    await check_sweep(node.logs)
            storage.cancel()

    async def until_crash(self, steps):
        # A task of its own, since a fault may end it between its cancelling and its next await.
        world, task = self.world, asyncio.create_task(self.recover(self._work))

        def step():
            if self.steps == steps:
                return
            self.steps += 1
            if self.steps == steps:
                task.cancel()
            if self.steps == steps or world.rng.random() < world.share:
                self.crashes.append(self._crash())
            if world.rng.random() < (0.01 if self.history else 0.002):
                self._misbehave()

        self.disk.on_step = self.memory.on_step = self.metadata.on_step = step
        self.bucket.on_step = self.store.on_step = step
        try:
            await task
        except* asyncio.CancelledError:
            pass
        except* (SyncFailed, OSError, StartupError, ApiError) as errors:
            self._require_cause(errors)
            if self.steps < steps:
                self.crashes.append(self._crash())

    def _require_cause(self, errors):
        """Only a failed sync stops a running broker, and only a fault stops it from starting."""
        while isinstance(errors, BaseExceptionGroup):
            errors = errors.exceptions[0]
        damage = "verify" in str(errors)
        starting = self.history is None and any(self.faults.injected.values()) and not damage
        if not (starting or isinstance(errors, SyncFailed)):
            raise errors

    async def _work(self):
        world = self.world
        await Workload(self.node, self.history, world.clock, world.rng, world.serials).run()

    def _misbehave(self):
        faults, rng = self.faults, self.world.rng
        match rng.randrange(4):
            case 0:
                faults.full, faults.says_full = True, rng.random() < 0.5
            case 1:
                faults.says_full = True
            case 2:
                faults.sync_failure_rate = 0.1
            case 3:
                faults.error_rate = 0.15
        asyncio.get_running_loop().call_later(rng.expovariate(100), faults.mend)

    def _crash(self):
        world, before, history = self.world, self.before, self.history
        memory = self.memory.copy() if self.recovered else before.memory
        at_risk = world.durability == "hot" and (self.recovered or before.at_risk)
        state = (
            self.disk.copy(),
            memory,
            self.bucket.copy(),
            self.metadata.saved,
            self.store.saved,
            at_risk,
        )
        if history is None:  # No client has been told anything new.
            synced = before.promises.kept if self.recovered else before.synced
            return Crash(*state, replace(before.promises, audited=True), synced)
        synced = moment = world.clock.moment()
        if world.durability == "hot" and not world.persistent:
            synced = max(history.safe, history.last_write - MAX_UNSYNCED_MS / 1000 - 1e-4)
        starts = {
            (name, partition.index): partition.log_start_offset
            for name, topic in self.node.topics.by_name.items()
            for partition in topic.partitions
        }
        stored = not any(self.faults.injected.values())
        return Crash(*state, Promises(history, moment, moment, starts, stored), synced)
