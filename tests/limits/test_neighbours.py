"""One topic's heavy work does not hold up another's writes. The disk is held still to show it."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from glob import glob

import pytest

from headrace.units import KIB, MIB
from headrace_broker.app.assembly import Devices, assemble
from headrace_broker.app.cluster_member import cluster_membership, find_cluster
from headrace_broker.app.data_folder import open_metadata
from headrace_broker.app.metadata_store import open_store
from headrace_broker.clock import now_ms, use_clock
from headrace_broker.log.recovery import recover
from headrace_broker.metadata.topics import OFFSETS_TOPIC, TRANSACTIONS_TOPIC
from headrace_broker.settings import Settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.memory import FolderMemory
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.threads import start_threads
from tests.faults.simulator.clock import Clock
from tests.support.commands import eventually
from tests.support.records import batch_of

HANG_S = 10


class HeldDisk(LocalDisk):
    """The operation that `held` names waits until `released` is set."""

    def __init__(self):
        super().__init__()
        self.held, self.entered, self.released = None, threading.Event(), threading.Event()

    def _wait(self, operation):
        if operation == self.held:
            self.entered.set()
            self.released.wait()

    def remove(self, path):
        if "partitions" in path.parts:
            self._wait("remove")
        super().remove(path)

    def sync(self, path):
        self._wait("sync")

    sync_each = sync_bytes = sync


@pytest.fixture
def running(tmp_path, hot_dir):
    @asynccontextmanager
    async def running(pool_bytes=8 * MIB, max_unsynced=None):
        disk, layout, memory = HeldDisk(), FolderLayout(tmp_path), FolderMemory(hot_dir, flush=None)
        settings = Settings(data_dir=tmp_path, hot_size=pool_bytes, max_unsynced=max_unsynced)
        async with AsyncExitStack() as stack:
            metadata = stack.enter_context(closing(open_metadata(disk, layout)))
            devices = Devices(disk, memory, None, stack.enter_context(start_threads()))
            store = await stack.enter_async_context(open_store(settings, metadata, layout.store))
            node = await assemble(
                settings,
                devices,
                cluster=await find_cluster(settings, metadata, store, asyncio.Event()),
                layout=layout,
                metadata=metadata,
                recovered=recover(disk, layout, [], {}),
                quotas=None,
                hot_kind="emulated",
                feed_socket=tmp_path,
            )
            while await node.storage.allocate():
                pass
            stack.callback(asyncio.create_task(node.storage.run()).cancel)
            await stack.enter_async_context(cluster_membership(node, (), None, asyncio.Event()))
            stack.callback(disk.released.set)
            yield node

    return running


async def write(logs, *partitions):
    for partition in partitions:
        await logs.storage.with_room(partial(partition.append_own, batch_of(b"value")))
    await logs.storage.spill_all()


@pytest.mark.parametrize("cause", ["deletion", "retention"])
async def test_writes_become_durable_while_files_are_being_removed(running, cause):
    async with running() as node:
        logs, topics = node.logs, node.topic_admin
        disk, folder = logs.storage.disk, logs.storage.layout.partitions
        big = await topics.create("big", 40, {"retention.ms": "1"})
        other = await topics.create("other", 1, {"retention.ms": "-1"})
        await write(logs, *big.partitions)
        disk.held = "remove"
        is_deleted = cause == "deletion"
        removal = asyncio.create_task(
            topics.delete(big) if is_deleted else logs.tidy(now_ms=now_ms() + 1000)
        )
        assert await asyncio.to_thread(disk.entered.wait, HANG_S)
        await asyncio.wait_for(write(logs, *other.partitions), HANG_S)
        assert len(list(folder.glob("*/*.log"))) == 41
        disk.released.set()
        await removal
        left = [str(other.partitions[0].segments[0].channel.path)]
        # Unlike `Path.glob`, this passes over a folder that is removed while it is being listed.
        await asyncio.to_thread(eventually, lambda: glob(f"{folder}/*/*.log") == left)  # noqa: PTH207


async def test_retention_seals_few_segments_for_any_one_round_to_sync(running):
    async with running() as node:
        logs, topics = node.logs, node.topic_admin
        big = await topics.create("big", 100, {"retention.ms": "1"})
        await write(logs, *big.partitions)
        spill, sizes = logs.storage.spill, []
        write_pieces = spill.write
        spill.write = lambda pieces: sizes.append(len(pieces)) or write_pieces(pieces)
        await logs.tidy(now_ms=now_ms() + 1000)
        await logs.storage.flush()
        assert all(each.log_start_offset == 1 for each in big.partitions)
        assert 0 < max(sizes) <= 16


async def test_the_event_loop_turns_while_thousands_of_partitions_are_made(running):
    async with running() as node:
        logs, topics = node.logs, node.topic_admin
        made, channel = [], logs.storage.channel
        logs.storage.channel = lambda *arguments: made.append(1) or channel(*arguments)
        for change in (partial(topics.create, "big", 3000, {}), partial(topics.grow, "big", 6000)):
            task = asyncio.create_task(change())
            while not task.done():
                made.clear()
                await asyncio.sleep(0)
                assert len(made) <= 256
            await task
        assert [each.index for each in node.topics.named("big").partitions] == list(range(6000))


@pytest.mark.parametrize("name", [OFFSETS_TOPIC, TRANSACTIONS_TOPIC])
@pytest.mark.parametrize(
    "limits",
    [{"pool_bytes": 8 * MIB}, {"pool_bytes": 32 * MIB, "max_unsynced": 10}],
    ids=["no free block", "too much unsynced"],
)
async def test_commits_go_on_while_producers_wait(running, name, limits):
    with use_clock(Clock()):  # The time stands still, so that no backlog grows too old.
        async with running(**limits) as node:
            logs, topics = node.logs, node.topic_admin
            storage, internal = (
                logs.storage,
                node.groups.log if name == OFFSETS_TOPIC else node.transactions.log,
            )
            await internal.topic()
            [busy] = (await topics.create("busy", 1, {})).partitions
            storage.disk.held = "sync"

            def produce(size_bytes):
                while True:
                    busy.append_own(batch_of(bytes(size_bytes)))

            for size_bytes in (200 * KIB, 20 * KIB, 1):
                is_first = True
                while is_first or storage.pool.supply.is_awaited or await storage.allocate():
                    is_first = False
                    await asyncio.sleep(0.001)
                    with pytest.raises(Backpressure):
                        produce(size_bytes)

            async def commit(key, size_bytes):
                records = [(b"key", bytes(size_bytes))]
                await internal.write(key, lambda partition: internal.append(partition, records))

            for number in range(200):
                await commit(f"group-{number}", 100)
            await commit("large", 200 * KIB)
            assert sum(each.end_offset for each in internal.partitions) == 201
            with pytest.raises(Backpressure):
                busy.append_own(batch_of(bytes(20 * KIB)))
            # Many times the reserve, which has to be spilled and used again.
            storage.disk.released.set()
            for number in range(200):
                await commit(f"group-{number}", 20 * KIB)
