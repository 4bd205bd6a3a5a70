"""One seed: a broker that is run, crashed and recovered a few times, on devices that misbehave.

At a step of a run, recovery included, the devices are copied. Each copy then loses power,
or only its process, and a new broker on it is audited. One copy goes on as the next run.
"""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from uuid import UUID

from headrace.units import KIB
from headrace_broker.app.assembly import assemble, load_coordinators
from headrace_broker.app.opening import recover_logs
from headrace_broker.errors import Refused, StartupError, SyncFailed
from headrace_broker.settings import Settings
from headrace_broker.tiers.layout import Layout
from tests.faults.simulator.audit import Audit, Promises
from tests.faults.simulator.bucket import ModelBucket, check_sweep, object_patches
from tests.faults.simulator.clock import PROMPT_THREADS, Clock, slow_threads
from tests.faults.simulator.devices import ROOT, Faults, ModelDisk, ModelMemory, ModelMetadata
from tests.faults.simulator.history import History
from tests.faults.simulator.workload import Workload

MODES = {"hot on DAX": ("hot", True), "hot, emulated": ("hot", False), "disk": ("disk", False)}
MAX_UNSYNCED_MS = 100
_SMALL = {
    "tiers.pool._block_sizes": lambda pool_bytes: [8 * KIB, 16 * KIB],
    "tiers.pool.MIN_POOL_BYTES": 0,
    "tiers.journal._ROOM_BYTES": 12 * KIB,
    "tiers.spill.BULK_BYTES": 4 * KIB,
    "tiers.spill.JOURNAL_BYTES": 8 * KIB,
    "tiers.spill._CHECKPOINT_SYNCS_PER_WRITE": 1,
    "tiers.space.RESERVE_BYTES": 8 * KIB,
    "tiers.space._STEP_BYTES": 8 * KIB,
    "tiers.space._KEPT_FOR_DELETING_BYTES": 0,
    "tiers.migrator._COPIES_PER_SLICE": 2,
    "tiers.migrator._RETRY_S": 0.01,
    "tiers.storage._POLL_S": 0.02,
    "log.logs.UNSAVED_BYTES": 4 * KIB,
    "cluster.topics.INTERNAL_PARTITIONS": 1,
    "cluster.internal.INTERNAL_PARTITIONS": 1,
    "cluster.topics._INTERNAL_CONFIG": {"cleanup.policy": "compact", "segment.bytes": "1024"},
}
"""So that a short run recycles blocks, rolls segments and turns the journal over."""

_TIERED = {"object_store": "s3://model", "remote_storage": True, "local_retention_size": 0}


@dataclass(frozen=True)
class Crash:
    disk: ModelDisk
    memory: ModelMemory | None
    bucket: ModelBucket
    metadata: bytes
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


def patch_broker(monkeypatch, clock):
    """Make it small, and take its time and its random names from the test."""
    ids = count(1)
    for name, value in {
        **_SMALL,
        **object_patches(clock, ids),
        "tiers.storage.monotonic": clock.monotonic,
        "tiers.migrator.monotonic": clock.monotonic,
        "log.partition.time": clock,
        "tiers.layout.uuid4": lambda: UUID(int=next(ids)),
        "cluster.topics.uuid4": lambda: UUID(int=next(ids)),
    }.items():
        monkeypatch.setattr(f"headrace_broker.{name}", value)


class World:
    def __init__(self, seed, monkeypatch, *, mode=None, share=1, tiered=False):
        """`share` is how many of the steps are cut at. `tiered` adds the object tier."""
        self.rng, self.clock, self.serials = random.Random(seed), Clock(), count(1)
        self.durability, self.persistent = MODES[mode or list(MODES)[seed % len(MODES)]]
        self.share, self.tiered, self.monkeypatch = share, tiered, monkeypatch
        self.tally = Counter()
        patch_broker(monkeypatch, self.clock)

    def run(self, runs=3, steps=150):
        rng = self.rng
        promises = Promises(History(), 0, 0, {}, True)
        crash = Crash(ModelDisk(), None, ModelBucket(), b"", False, promises, 0)
        for _ in range(runs):
            run = _Run(self, crash, faulty=True)
            self.clock.run(run.until_crash(rng.randint(steps // 10, 2 * steps)))
            self.tally.update(run.faults.injected | {"steps": run.steps})
            for each in run.crashes:
                self._audit(each)
            crash = run.crashes[-1]
            crash = crash.without_power(rng) if rng.random() < 0.6 else crash

    def _audit(self, crash):
        powered = self.rng.random() < 0.2
        self.tally["kills" if powered else "power cuts"] += 1
        crash = crash if powered else crash.without_power(self.rng)
        self.clock.run(_Run(self, crash, faulty=False).recover())


class _Run:
    """A broker's life, from the crash before it."""

    def __init__(self, world, crash, *, faulty):
        self.world, self.before, self.faulty = world, crash, faulty
        self.disk, self.metadata = crash.disk.copy(), ModelMetadata(crash.metadata)
        self.memory = ModelMemory(persistent=world.persistent)
        self.faults = self.disk.faults = self.metadata.faults = Faults(world.rng)
        self.bucket = crash.bucket.copy()
        self.bucket.faults = self.faults if faulty else Faults()
        self.node = self.history = None
        self.recovered = False
        self.steps = 0
        self.crashes = []

    async def recover(self, then=None):
        world, before = self.world, self.before
        blocks = before.memory and before.memory.blocks()
        recovered = recover_logs(
            self.disk, Layout(ROOT), self.metadata, blocks, at_risk=before.at_risk
        )
        self.recovered = True
        world.monkeypatch.setattr("headrace_broker.tiers.s3.S3Bucket", lambda _: self.bucket)
        self.node = node = await assemble(
            Settings(
                data_dir=ROOT,
                hot_size=96 * KIB,
                durability=world.durability,
                max_unsynced=MAX_UNSYNCED_MS,
                **_TIERED if world.tiered else {},
            ),
            disk=self.disk,
            memory=self.memory,
            threads=slow_threads(world.rng) if self.faulty else PROMPT_THREADS,
            metadata=self.metadata,
            recovered=recovered,
            gate=None,
            hot_kind="model",
            feed_socket=ROOT,
        )
        node.storage.pool.max_append_bytes = 8 * KIB
        async with asyncio.TaskGroup() as tasks:
            storage = tasks.create_task(node.storage.run())
            await load_coordinators(node)
            found = await Audit(node, before.promises).run()
            if then:
                self.history = found
                await then()
            elif world.tiered:
                segments = [each for log in node.logs.partitions for each in log.segments]
                world.tally["evicted segments read"] += sum(s.channel.is_evicted for s in segments)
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
        self.bucket.on_step = step
        try:
            await task
        except* asyncio.CancelledError:
            pass
        except* (SyncFailed, OSError, StartupError, Refused) as errors:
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
        state = (self.disk.copy(), memory, self.bucket.copy(), self.metadata.saved, at_risk)
        if history is None:  # No client has been told anything new.
            synced = before.promises.kept if self.recovered else before.synced
            return Crash(*state, replace(before.promises, audited=True), synced)
        synced = moment = world.clock.moment()
        if world.durability == "hot" and not world.persistent:
            synced = max(history.safe, history.last_write - MAX_UNSYNCED_MS / 1000 - 1e-4)
        starts = {
            (name, partition.index): partition.start_offset
            for name, topic in self.node.topics.by_name.items()
            for partition in topic.partitions
        }
        stored = not any(self.faults.injected.values())
        return Crash(*state, Promises(history, moment, moment, starts, stored), synced)
