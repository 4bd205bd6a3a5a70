"""The brokers under test, and returning the machine to the same state before each run."""

import mmap
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.process import ServerProcess
from headrace_bench.speed.results import Entry

KAFKA_SETTINGS: dict[str, object] = {
    # Kafka's default of 100 KiB would slow large batches. -1 leaves the sizes to the kernel, as
    # Headrace does.
    "socket.receive.buffer.bytes": -1,
    "socket.send.buffer.bytes": -1,
    "log.segment.delete.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
}
SYNC_EVERY_WRITE = {"flush.messages": "1"}
"""The topic config that makes Kafka sync every write. Headrace takes it as `durability=disk`."""
_QUIET_S = 0.1
_MAX_SETTLE_S = 10


@dataclass(frozen=True)
class Contender:
    """A broker under test. `process` and `data_dir` are None if the benchmark did not start it.

    `durability` and `max_unsynced` describe its guarantees, and are only shown in the report.
    """

    name: str
    address: str
    durability: str = "as it is set up"
    max_unsynced: str = "unknown"
    process: ServerProcess | None = None
    data_dir: Path | None = None

    def entry(self, *, synced: bool = False) -> Entry:
        return Entry("disk, synced", "0") if synced else Entry(self.durability, self.max_unsynced)

    def cpu_s(self) -> float:
        return self.process.cpu_s() if self.process else 0

    def finish(self) -> None:
        """Wait until Headrace has spilled all that it acknowledged. For Kafka, do nothing."""
        if isinstance(self.process, Headrace):
            self.process.wait_until_spilled()

    def drop_cached_files(self) -> None:
        """Evict the broker's segment files from the page cache."""
        os.sync()
        for path in self.data_dir.rglob("*.log") if self.data_dir else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def own_mb(process: ServerProcess) -> float:
    """Return a broker's resident memory in MB, excluding the hot tier's slabs."""
    maps = psutil.Process(process.process.pid).memory_maps()
    return float(sum(each.rss for each in maps if not each.path.endswith(".slab")) / 1e6)


def settle(contenders: Sequence[Contender], needed_bytes: int = 0) -> None:
    """Wait until the disk is synced and the brokers are idle, and pre-fault `needed_bytes`."""
    for contender in contenders:
        contender.finish()
    os.sync()
    deadline = time.monotonic() + _MAX_SETTLE_S
    while time.monotonic() < deadline:
        before_s = sum(each.cpu_s() for each in contenders)
        time.sleep(_QUIET_S)
        if sum(each.cpu_s() for each in contenders) - before_s <= _QUIET_S / 8:
            break
    # A virtual machine is slow to hand back pages that have lain idle, which would handicap Kafka's
    # page cache and not Headrace's preallocated pool. So touch and free as many as will be needed.
    if size_bytes := min(needed_bytes, psutil.virtual_memory().available // 2):
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)).close()
