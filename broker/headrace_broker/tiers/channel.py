"""`MixChannel`: one log segment's bytes, across hot blocks, a disk file and object storage.

    0                     spilled_bytes   durable_bytes   size_bytes
    |------------- file --------|--- journal ---|
             |-block-|      |-block-|--block--|-----block-----|

A channel is *sealed* when its segment is rolled, and takes no more appends. It is *evicted* when
its local file is deleted after an upload, and *dropped* when the segment is deleted or replaced.

Invariants:
- The bytes below `durable_bytes` survive a power cut.
- The bytes below `spilled_bytes` can also be read from the file or, once that is evicted, from
  object storage. Only a sealed channel is uploaded, and only an uploaded one is evicted.
- The bytes from `spilled_bytes` on are all in blocks. Earlier blocks are a cache, and may have
  gaps.
- An append never spans blocks. Unless the channel is dropped, a block is given up only when all of
  it is in the file.

A view of a block is valid only until its caller next yields to the event loop, since the block may
then be reused. To keep the bytes, copy them or take a lease.
"""

from bisect import bisect_right, insort
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Final, NoReturn, TypeVar

from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.objects import RemoteSegment
from headrace_broker.tiers.pool import Backpressure, Content, EvictionPolicy, Pool
from headrace_broker.tiers.slab import HotBlock
from headrace_broker.tiers.threads import Offload

T = TypeVar("T")

_POSITION: Final = attrgetter("position")
_END_POSITION: Final = attrgetter("end_position")


class WouldBlock(Exception):
    """The bytes are not in memory, so reading them would block the event loop."""


class MixChannel:
    """The append-only bytes of one segment, addressed by position, whichever tier holds them."""

    def __init__(
        self,
        id: ChannelId,
        path: Path,
        size_bytes: int,
        disk: Disk,
        pool: Pool,
        backlog: "Backlog[MixChannel]",
    ) -> None:
        self.id = id
        self.path = path
        self.size_bytes = size_bytes
        self.durable_bytes = size_bytes
        self.spilled_bytes = size_bytes
        self.sealed = False
        self.dropped = False
        self.policy = EvictionPolicy.CACHE
        self.remote: RemoteSegment | None = None
        self.is_evicted = False
        self._disk = disk
        self._pool = pool
        self._backlog = backlog
        self._blocks: list[HotBlock] = []
        self._tail: HotBlock | None = None
        """The block that is open for appends, if any."""
        self._is_tail_for_tables = False
        self._furthest_read = -1

    @property
    def hot_bytes(self) -> int:
        return sum(block.length for block in self._blocks)

    @property
    def disk_bytes(self) -> int:
        return 0 if self.is_evicted else self.spilled_bytes

    @property
    def object_bytes(self) -> int:
        return self.size_bytes if self.remote else 0

    @property
    def _only_remote(self) -> RemoteSegment | None:
        return self.remote if self.is_evicted else None

    def append(self, data: memoryview, has_tables: bool = False) -> bool:
        """Append all of `data`, or raise `Backpressure` and append none.

        Returns whether the data begins a new block. A read never continues from one block into the
        next, so the segment's index must record where each begins.
        """
        backlog, tail, size_bytes = self._backlog, self._tail, len(data)
        if not backlog.admits() and not (
            self.id.topic_id in self._pool.reserved_topics and backlog.spend_reserve(size_bytes)
        ):
            raise Backpressure
        needs_other_slab = has_tables and not self._is_tail_for_tables
        begins_run = tail is None or needs_other_slab or not tail.append(data, size_bytes)
        if begins_run:
            self._append_to_new_block(data, has_tables)
        self.size_bytes += size_bytes
        backlog.appended(self, self.size_bytes, size_bytes)
        return begins_run

    def _append_to_new_block(self, data: memoryview, has_tables: bool) -> None:
        content = Content.TABLES if has_tables else Content.RECORDS
        outgrown_bytes = self._tail.length if self._tail else 0
        block = self._take(self.size_bytes, len(data), content, outgrown_bytes)
        block.label(self.id)
        appended = block.append(data, len(data))
        assert appended, (len(data), block.data_start, block.limit)
        self._blocks.append(block)
        self._set_tail(block)
        self._is_tail_for_tables = has_tables

    def _take(
        self, position: int, size_bytes: int, content: Content, outgrown_bytes: int
    ) -> HotBlock:
        return self._pool.take(
            self,
            position,
            size_bytes,
            topic_id=self.id.topic_id,
            policy=self.policy,
            content=content,
            outgrown_bytes=outgrown_bytes,
        )

    def _set_tail(self, block: HotBlock | None) -> None:
        self._pool.writers += (block is not None) - (self._tail is not None)
        self._tail = block

    def seal(self) -> None:
        """Mark the segment as rolled, so that the next spill round completes and syncs its file."""
        self.sealed = True
        self._set_tail(None)
        self._backlog.appended(self, self.size_bytes, 0)

    def read_downloaded(self, position: int, max_bytes: int) -> memoryview:
        """Read an evicted channel, for a reader that will not wait for object storage.

        Raises `WouldBlock` if the caller should use `read_cold`, `FetchPending` while the bytes are
        being downloaded, or `OSError`.
        """
        assert self.remote is not None
        if not self.remote.fits(max_bytes):
            raise WouldBlock
        return self.remote.read_now(position, max_bytes)

    def prefetch(self, position: int, size_bytes: int) -> bool:
        """Say whether the bytes are only in object storage, and if so start prefetching them."""
        if (remote := self._only_remote) is None or self.block_at(position):
            return False
        remote.prefetch(position, size_bytes)
        return True

    def distrust(self) -> None:
        """Discard cached downloads after a checksum failure, since a new download may be good."""
        if remote := self._only_remote:
            remote.forget()

    def not_ready(self, prepare: Callable[[], Awaitable[object]]) -> NoReturn:
        """Raise as `read_downloaded` does, for a read that needs `prepare` to run first.

        For an evicted channel, this also starts `prepare` in the background.
        """
        if remote := self._only_remote:
            remote.meanwhile(prepare)
        raise WouldBlock

    async def read_cold(
        self, position: int, max_bytes: int, use: Callable[[memoryview], T], work: Offload
    ) -> T:
        """Read from the file or object storage, and call `use` in a thread. Raises `OSError`."""
        while (remote := self._only_remote) is None:
            try:
                return await work(lambda: use(self.read_blocking(position, max_bytes)))
            except FileNotFoundError:
                if not self.is_evicted:
                    raise
        return await work(partial(use, await remote.read(position, max_bytes)))

    async def scan(self, use: Callable[[Path], None], work: Offload) -> None:
        """Call `use` in a thread, on a file that has all the spilled bytes. Raises `OSError`."""
        while (remote := self._only_remote) is None:
            try:
                return await work(partial(use, self.path))
            except FileNotFoundError:
                if not self.is_evicted:
                    raise
        return await remote.scan(use, self.path)

    def read_blocking(self, position: int, max_bytes: int) -> memoryview:
        """Return a copy of bytes from the file. Any thread may call this.

        The first read of a range bypasses the page cache, since most ranges are read only once.
        Later reads go through the page cache, so that several consumers can share them.
        """
        is_first = position > self._furthest_read
        self._furthest_read = max(position, self._furthest_read)
        read = self._disk.read_once if is_first else self._disk.read
        return read(self.path, position, min(max_bytes, self.spilled_bytes - position))

    def cold_until(self, position: int) -> int:
        """Return the first position from `position` on that is hot, or else `spilled_bytes`."""
        if (index := self._first_after(position)) == len(self._blocks):
            return self.spilled_bytes
        return max(position, self._blocks[index].position)

    def promote(self, position: int, data: memoryview) -> None:
        """Cache bytes from the file in a block, unless some are hot. Raises `Backpressure`."""
        if self.dropped or self.cold_until(position) < position + len(data):
            return
        block = self._take(position, len(data), Content.PROMOTED, 0)
        block.label(self.id)  # A trainer would otherwise see the label of an earlier topic.
        block.fill(data)
        insort(self._blocks, block, key=_POSITION)

    def block_at(self, position: int) -> HotBlock | None:
        """Return the hot block that has a position, if any. It is valid until the next await."""
        block = self._tail
        if block is None or position < block.position:
            index = bisect_right(self._blocks, position, key=_POSITION) - 1
            block = self._blocks[index] if index >= 0 else None
        return block if block is not None and position < block.end_position else None

    def unspilled(self, position: int, end_position: int) -> list[memoryview]:
        """Return views of unspilled bytes, valid until they are spilled or `drop` is called."""
        views = []
        for index in range(self._first_after(position), len(self._blocks)):
            if (block := self._blocks[index]).position >= end_position:
                break
            views.append(block.read(max(block.position, position), end_position))
        return views

    def _first_after(self, position: int) -> int:
        """Return the index of the first block that ends after `position`."""
        return bisect_right(self._blocks, position, key=_END_POSITION)

    def surrender(self, block: HotBlock) -> None:
        assert block.end_position <= self.spilled_bytes, (block.end_position, self.spilled_bytes)
        if block is self._tail:
            self._set_tail(None)
        self._blocks.remove(block)

    def drop(self) -> None:
        """Give up the blocks and stop spilling. Removing the file is the caller's job."""
        self.dropped = True
        self._set_tail(None)
        if self.durable_bytes < self.size_bytes:
            # The spill thread may be writing these bytes to the journal. If their block were reused
            # meanwhile, the entry would fail its checksum, and a start would take that for damage.
            self._backlog.when_durable(self._release_blocks)
        else:
            self._release_blocks()

    def _release_blocks(self) -> None:
        while self._blocks:
            self._pool.release(self._blocks.pop())
