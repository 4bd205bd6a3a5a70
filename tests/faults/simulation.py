"""The real storage code on the model devices, with a power cut and a recovery at every step."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from functools import partial
from uuid import UUID

from headrace.formats.batch import read_header, read_records, split_batches
from headrace_broker.log.cleaner import Cleaner
from headrace_broker.log.config import LogConfig
from headrace_broker.log.logs import Logs
from headrace_broker.log.partition import now_ms
from headrace_broker.log.recovery import recover
from headrace_broker.log.validation import check_batch
from headrace_broker.tiers.layout import Layout
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.storage import Storage
from headrace_broker.tiers.threads import Threads
from tests.faults.model import ROOT, ModelDisk, ModelMemory
from tests.support.records import batch_of

KIB = 1024
POOL_BYTES = 96 * KIB
LAYOUT = Layout(ROOT)
KEPT = LogConfig(max_message_bytes=64 * KIB, segment_bytes=40 * KIB, segment_ms=10**12)
TRIMMED = LogConfig(64 * KIB, 12 * KIB, 10**12, retention_bytes=20 * KIB)
EMPTIED = LogConfig(64 * KIB, 40 * KIB, 10**12, retention_ms=10**6)
COMPACTED = LogConfig(64 * KIB, 9 * KIB, 10**12, compact=True, min_dirty_ratio=0)
CONFIGS = {
    (UUID(int=4), 0): COMPACTED,
    (UUID(int=1), 0): KEPT,
    (UUID(int=1), 1): KEPT,
    (UUID(int=2), 0): TRIMMED,
    (UUID(int=3), 0): EMPTIED,
}


def shrink(monkeypatch):
    """Scale the sizes down, so that a short run recycles blocks and turns the journal over."""
    sizes = [8 * KIB, 16 * KIB, 24 * KIB]
    monkeypatch.setattr("headrace_broker.tiers.pool._block_sizes", lambda pool_bytes: sizes)
    monkeypatch.setattr("headrace_broker.tiers.pool.MIN_POOL_BYTES", 0)
    monkeypatch.setattr("headrace_broker.tiers.spill.BULK_BYTES", 6 * KIB)
    monkeypatch.setattr("headrace_broker.tiers.spill.JOURNAL_BYTES", 12 * KIB)
    monkeypatch.setattr("headrace_broker.tiers.spill._CHECKPOINT_SYNCS_PER_WRITE", 1)
    monkeypatch.setattr("headrace_broker.log.logs.UNSAVED_BYTES", 8 * KIB)


@dataclass
class History:
    """What one partition was sent, by offset, and what it has promised."""

    values: list[bytes] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    batches: dict[int, bytes] = field(default_factory=dict)
    """By end offset."""
    promised: int = 0
    deletable: int = 0


class Simulation:
    def __init__(self, seed, *, durability, persistent):
        self.rng = random.Random(seed)
        self.acks_hot, self.persistent = durability == "hot", persistent
        self.histories = {id: History() for id in CONFIGS}
        self.cuts = 0

    async def run(self, generations=2, operations=45):
        """Each generation but the first starts from a power cut in the middle of the last."""
        disk, blocks = ModelDisk(), []
        for _ in range(generations):
            self._boot(disk, blocks)
            for _ in range(operations):
                await self._operate()
            disk, blocks = self._cut(self.disk, self.memory, keep=0.5)
        self._boot(disk, blocks)
        await self.storage.migrator.spill_round()
        await self.logs.checkpoint()

    def _boot(self, disk, blocks):
        disk.on_step = lambda: self._check(disk.after_power_cut(self.rng, 0.5), blocks)
        self.disk, self.memory = disk, ModelMemory(persistent=self.persistent)
        self.logs, self.partitions = self._open(disk, self.memory, blocks, self._offload)
        self.storage = self.logs.storage
        for id, history in self.histories.items():
            history.promised = end = self.partitions[id].end_offset
            del history.values[end:], history.keys[end:]
            history.batches = {at: batch for at, batch in history.batches.items() if at <= end}
        disk.on_step = self.memory.on_step = self._step

    def _open(self, disk, memory, blocks, offload):
        recovered = recover(disk, LAYOUT, list(CONFIGS), blocks)
        assert not recovered.hot_damage
        threads = Threads(offload, _inline)
        limits = {"pool_bytes": POOL_BYTES, "max_unsynced_s": None}
        storage = Storage(disk, memory, LAYOUT, recovered.spill, threads, **limits)
        logs = Logs(storage, recovered.partitions)
        return logs, {
            id: logs.open(*id, replace(config, acks_hot=self.acks_hot), 0)
            for id, config in CONFIGS.items()
        }

    async def _offload(self, work):
        """Let producers run on both sides of the work, as they do beside a real thread."""
        for _ in range(self.rng.randrange(2)):
            self._append()
        result = work()
        for _ in range(self.rng.randrange(2)):
            self._append()
        return result

    async def _operate(self):
        choice = self.rng.random()
        if choice < 0.7:
            while not self._append():
                if not await self.storage.restock():
                    await self.storage.migrator.spill_round()
        elif choice < 0.9:
            await self.storage.migrator.spill_round()
        else:
            for id, history in self.histories.items():
                if CONFIGS[id] in (TRIMMED, EMPTIED):
                    history.deletable = 10**9
            await self.logs.tidy(now_ms=now_ms() + 2 * 10**6)
            for id, history in self.histories.items():
                history.deletable = self.partitions[id].start_offset
            await self._compact()

    async def _compact(self):
        migrating = asyncio.create_task(self.storage.migrator.run())
        await Cleaner(self.logs).clean(self._offload, now_ms=now_ms())
        migrating.cancel()

    def _append(self):
        rng = self.rng
        id = rng.choice([*CONFIGS, (UUID(int=4), 0)])
        history = self.histories[id]
        start = len(history.values)
        # Few sizes, so that a recycled block's old batches often lie where new ones would.
        values = [rng.randbytes(rng.choice([40, 900, 3000])) for _ in range(rng.choice([1, 1, 3]))]
        keys = [bytes([rng.randrange(4)]) for _ in values]
        batch = batch_of(*values, keys=keys, producer_id=7, producer_epoch=0, base_sequence=start)
        end = start + len(values)
        history.values += values
        history.keys += keys
        history.batches[end] = bytes(batch)
        try:
            offset = self.partitions[id].append(batch, check_batch(batch, KEPT, True, False))
        except Backpressure:
            del history.values[start:], history.keys[start:], history.batches[end]
            return False
        assert offset == start
        promise = partial(setattr, history, "promised", end)
        if self.acks_hot and self.persistent:
            promise()
        else:
            self.storage.migrator.when_durable(promise)
        return True

    def _cut(self, disk, memory, keep):
        blocks = memory.after_power_cut(self.rng, keep) if self.persistent else []
        return disk.after_power_cut(self.rng, keep), blocks

    def _step(self):
        self._check(*self._cut(self.disk, self.memory, self.rng.choice([0, 0.5, 0.5, 0.9])))
        if self.acks_hot and not self.persistent and self.rng.random() < 0.2:
            # kill -9: both tiers keep everything, so all that was appended is promised.
            ends = {id: partition.high_watermark for id, partition in self.partitions.items()}
            blocks = self.memory.after_power_cut(self.rng, 1)
            self._check(self.disk.after_power_cut(self.rng, 1), blocks, ends)

    def _check(self, disk, blocks, promised=None):
        self.cuts += 1
        _, partitions = self._open(disk, ModelMemory(persistent=False), blocks, _inline)
        for id, partition in partitions.items():
            history = self.histories[id]
            start, end = partition.start_offset, partition.end_offset
            assert start <= history.deletable, "retention took too much"
            assert end >= (promised[id] if promised else history.promised), "a promise was broken"
            assert end <= len(history.values)
            found = _read_all(partition)
            assert all(history.values[at] == found[at] for at in found), "a record is stale"
            needed = range(start, end)
            if partition.config.compact:
                needed = {history.keys[at]: at for at in needed}.values()
            assert found.keys() >= set(needed), "a record is missing"
            if start < end:
                last = read_header(memoryview(history.batches[end]))
                assert partition.producers.check(last) == end - last.record_count


async def _inline(work):
    return work()


def _read_all(partition):
    values, offset = {}, partition.start_offset
    while offset < partition.end_offset:
        try:
            partition.read(offset, max_bytes=32 * KIB).send(None)
        except StopIteration as done:
            records = (r for pair in split_batches(done.value.data) for r in read_records(*pair))
            values |= {record.offset: bytes(record.value) for record in records}
            offset = done.value.end_offset
    return values
