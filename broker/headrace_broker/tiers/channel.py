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
from typing import NoReturn, Protocol, TypeVar

from headrace_broker.tiers.block import ChannelId, HotBlock
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.objects import RemoteSegment
from headrace_broker.tiers.pool import Backpressure, EvictionPolicy, Pool
from headrace_broker.tiers.threads import Offload

T = TypeVar("T")

_POSITION = attrgetter("position")


class WouldBlock(Exception):
    """The bytes are not in memory, so reading them would block the event loop."""


class Spiller(Protocol):
    """What a channel needs of the migrator."""

    def admit(self) -> None:
        """Raise `Backpressure` if too much is unsynced."""

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back at the end of the next spill round."""

    def admit_from_reserve(self, size_bytes: int) -> None:
        """As `admit`, for an internal topic's write that `admit` has refused."""

    def appended(self, channel: "MixChannel", size_bytes: int) -> None:
        """Schedule newly appended bytes for the next spill round."""


class MixChannel:
    """The append-only bytes of one segment, addressed by position, whichever tier holds them."""

    def __init__(
        self, id: ChannelId, path: Path, size_bytes: int, disk: Disk, pool: Pool, spiller: Spiller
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
        self._spiller = spiller
        self._blocks: list[HotBlock] = []
        self._tail: HotBlock | None = None
        """The block that is open for appends, if any."""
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

    def append(self, data: memoryview) -> bool:
        """Append all of `data`, or raise `Backpressure` and append none.

        Returns whether the data begins a new block. A read never continues from one block into the
        next, so the segment's index must record where each begins.
        """
        try:
            self._spiller.admit()
        except Backpressure:
            if self.id.topic_id not in self._pool.reserved_topics:
                raise
            self._spiller.admit_from_reserve(len(data))
        begins_run = self._tail is None or not self._tail.append(data)
        if begins_run:
            self._append_to_new_block(data)
        self.size_bytes += (size_bytes := len(data))
        self._spiller.appended(self, size_bytes)
        return begins_run

    def _append_to_new_block(self, data: memoryview) -> None:
        outgrown_bytes = self._tail.size_bytes if self._tail else 0
        block = self._pool.take(len(data), topic_id=self.id.topic_id, outgrown_bytes=outgrown_bytes)
        block.assign(self.id, self.size_bytes)
        appended = block.append(data)
        assert appended, (len(data), block.size_bytes)
        self._blocks.append(block)
        self._set_tail(block)

    def _set_tail(self, block: HotBlock | None) -> None:
        self._pool.writers += (block is not None) - (self._tail is not None)
        self._tail = block

    def leave_shown_block(self) -> None:
        """Close the open block if it was ever leased, so that its readers see no later appends."""
        if self._tail and self._tail.reader_scope:
            self._set_tail(None)

    def seal(self) -> None:
        """Mark the segment as rolled, so that the next spill round completes and syncs its file."""
        self.sealed = True
        self._set_tail(None)
        self._spiller.appended(self, 0)

    def read_now(self, position: int, max_bytes: int) -> memoryview:
        """Return a view of hot bytes, valid until the next await. Raises `WouldBlock`."""
        block = self._block_at(position)
        if block is None:
            raise WouldBlock
        # Reading a block to its end makes it the next to evict. A promoted block keeps its place,
        # for trainers that are a little behind the first.
        if position + max_bytes >= block.end_position and not (
            block is self._tail or block.is_copy
        ):
            self._pool.mark_read(block)
        return block.read(position, position + max_bytes)

    def read_ready(self, position: int, max_bytes: int) -> memoryview:
        """As `read_now`, for a reader that will wait for the disk but not for object storage.

        Raises `WouldBlock` if the caller should use `read_cold`, `FetchPending` while the bytes are
        being downloaded, or `OSError`.
        """
        if self.is_evicted and not self._block_at(position):
            assert self.remote is not None
            if self.remote.fits(max_bytes):
                return self.remote.read_now(position, max_bytes)
        return self.read_now(position, max_bytes)

    def prefetch(self, position: int, size_bytes: int) -> bool:
        """Say whether the bytes are only in object storage, and if so start prefetching them."""
        if (remote := self._only_remote) is None or self._block_at(position):
            return False
        remote.prefetch(position, size_bytes)
        return True

    def distrust(self) -> None:
        """Discard cached downloads after a checksum failure, since a new download may be good."""
        if remote := self._only_remote:
            remote.forget()

    def not_ready(self, prepare: Callable[[], Awaitable[object]]) -> NoReturn:
        """Raise as `read_ready` does, for a read that needs `prepare` to run first.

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
        later = self._blocks_after(position)
        return max(position, later[0].position) if later else self.spilled_bytes

    def promote(self, position: int, data: memoryview) -> None:
        """Cache bytes from the file in a block, unless some are hot. Raises `Backpressure`."""
        if self.dropped or self.cold_until(position) < position + len(data):
            return
        block = self._pool.take(len(data), topic_id=self.id.topic_id, outgrown_bytes=0)
        block.fill(position, data)
        insort(self._blocks, block, key=_POSITION)
        self._pool.spilled(block, self)

    def lease(self, position: int) -> tuple[int, int] | None:
        """Return a descriptor for another process to map, and where `position` is in its file.

        Returns None if the bytes are not hot, or if the pool refuses the lease.
        """
        block = self._block_at(position)
        fd = self._pool.lease(block, self.id.topic_id) if block else None
        if block is None or fd is None:
            return None
        return fd, block.data_start + position - block.position

    def _block_at(self, position: int) -> HotBlock | None:
        index = bisect_right(self._blocks, position, key=_POSITION) - 1
        if index >= 0 and position < self._blocks[index].end_position:
            return self._blocks[index]
        return None

    def unspilled(self, position: int, end_position: int) -> list[memoryview]:
        """Return views of unspilled bytes, valid until they are spilled or `drop` is called."""
        return [
            block.read(max(block.position, position), end_position)
            for block in self._blocks_after(position)
            if block.position < end_position
        ]

    def mark_spilled(self, end_position: int) -> None:
        """Advance `spilled_bytes`, and queue the blocks that are now fully spilled for eviction."""
        for block in self._blocks_after(self.spilled_bytes):
            if block.end_position > end_position:
                break
            self._pool.spilled(block, self)
        self.spilled_bytes = end_position

    def _blocks_after(self, position: int) -> list[HotBlock]:
        return self._blocks[bisect_right(self._blocks, position, key=attrgetter("end_position")) :]

    def surrender(self, block: HotBlock) -> bool:
        if block.end_position > self.spilled_bytes:
            return False  # The block has been appended to since it was spilled.
        if block is self._tail:
            self._set_tail(None)
        self._blocks.remove(block)
        return True

    def drop(self) -> None:
        """Give up the blocks and stop spilling. Removing the file is the caller's job."""
        self.dropped = True
        self._set_tail(None)
        if self.durable_bytes < self.size_bytes:
            # The spill thread may be writing these bytes to the journal. If their block were reused
            # meanwhile, the entry would fail its checksum, and a start would take that for damage.
            self._spiller.when_durable(self._release_blocks)
        else:
            self._release_blocks()

    def _release_blocks(self) -> None:
        while self._blocks:
            self._pool.release(self._blocks.pop())
