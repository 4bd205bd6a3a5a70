"""The block pool: which hot blocks exist, and who gets the next one.

A block is free, held by a channel, or held by a reader's lease after its channel let go. All three
count against the budget, so the hot tier never exceeds its size. A channel keeps a spilled block as
a cache until the pool wants it back. The pool never blocks: files are made and removed by `AllocationJob`
jobs, which its owner runs in a thread.

A few small blocks are the *reserve*. They are made first, and only `reserved_topics` are given
them, when the rest of the pool has no block for them. So a commit need not wait for the spill that
producers are waiting for. A reserved block is never leased or unmade, and returns to the reserve.
"""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, count
from typing import Protocol
from uuid import UUID

from headrace.units import KIB, MIB
from headrace_broker.tiers.block import OVERHEAD_BYTES, HotBlock, ReaderScope
from headrace_broker.tiers.device import Memory
from headrace_broker.tiers.leases import Leases
from headrace_broker.tiers.reserve import Reserve
from headrace_broker.tuning import Tuning

log = logging.getLogger(__name__)

MIN_POOL_BYTES = 4 * MIB
BLOCK_SUFFIX = ".block"
_SLACK_BYTES = 8 * KIB
"""Lets a block of some MiB hold as many of Kafka's largest default batches."""
_SMALL_BLOCK_BYTES = (32 * KIB, 128 * KIB, 256 * KIB)
_MAX_BLOCK_BYTES = 8 * MIB
_FAIR_BLOCK_BYTES = 128 * KIB
_FAIR_BLOCKS_PER_SHARE = 32
_MAX_SPARE_BLOCKS = 32
_RESERVE_SHARE = 8
"""The reserve takes at most one part in this many of the pool."""
_SMALLEST_PER_LARGER = 8
_WRITERS_PER_SPARE = 8
_PROBES_PER_LEASE = 3
_PROBES_PER_REVIEW = 1024


class Backpressure(Exception):
    """The write must wait for spilling or restocking. Nothing was written."""


class EvictionPolicy(StrEnum):
    """What becomes of a block once it is on disk."""

    CACHE = "cache"
    KEEP = "keep"
    """It goes last. Up to half the pool, writers wait for a spill rather than take it."""
    DRAIN = "drain"
    """It is the first to go."""


class BlockHolder(Protocol):
    policy: EvictionPolicy

    def surrender(self, block: HotBlock) -> bool:
        """Let go of a block, unless it holds bytes that are not on disk."""


@dataclass
class AllocationJob:
    """Files to remove, then to make."""

    memory: Memory
    remove: list[HotBlock] = field(default_factory=list)
    create: list[tuple[str, int]] = field(default_factory=list)
    has_freed_room: bool = False

    def run(self) -> list[HotBlock]:
        """Return the new blocks, which are fewer than asked if the filesystem is full."""
        made, self.has_freed_room = [], bool(self.remove)
        try:
            while self.remove:
                self.memory.remove(self.remove.pop().name)  # Unmaps it too, in this thread.
            for name, size_bytes in self.create:
                made.append(HotBlock(self.memory.create(name, size_bytes)))
        except OSError as error:
            log.warning("the hot tier cannot grow (%s); going on with what it has", error)
        return made


class Pool:
    def __init__(
        self,
        memory: Memory,
        size_bytes: int,
        tuning: Tuning,
        *,
        on_need: Callable[[], None],
        is_spilling: Callable[[], bool],
    ) -> None:
        assert tuning.block_sizes or size_bytes >= MIN_POOL_BYTES, size_bytes
        self.size_bytes = size_bytes
        self.persistent = memory.persistent
        largest_bytes = size_bytes // 2 // MIB * MIB - MIB + _SLACK_BYTES
        self.max_append_bytes = max(tuning.block_sizes, default=largest_bytes) - OVERHEAD_BYTES
        self.allocated_bytes = 0
        self.writers = 0
        """How many channels have a block open for appends."""
        self._memory = memory
        self._on_need = on_need
        self._is_spilling = is_spilling
        self._sizes = list(tuning.block_sizes) or _block_sizes(size_bytes)
        self._limit_bytes = size_bytes
        self._freed_space_was_taken = False
        """Whether something else has lately taken the room that it freed for new blocks."""
        self._names = count()
        self._acl_generation = 0
        self._free: dict[tuple[int, ReaderScope | None], list[HotBlock]] = {}
        self._free_bytes = 0
        self._wanted: Counter[int] = Counter()
        self._evictable: OrderedDict[HotBlock, BlockHolder] = OrderedDict()
        self._kept: OrderedDict[HotBlock, BlockHolder] = OrderedDict()
        self._leases = Leases(memory)
        self._orphans: set[HotBlock] = set()
        """Leased blocks that no channel holds."""
        self.reserved_topics: set[UUID] = set()
        self._reserve = Reserve(_reserve_sizes(size_bytes, self._sizes))

    def take(self, data_bytes: int, *, topic_id: UUID, outgrown_bytes: int) -> HotBlock:
        """Return an empty block with room for `data_bytes`. Raises `Backpressure`.

        A channel that has just filled a block of `outgrown_bytes` gets the next size up, as far
        as its share of the pool allows.
        """
        sizes = self._sizes_for(data_bytes, outgrown_bytes)
        best, scope = sizes[-1], (topic_id, self._acl_generation)
        self._on_need()
        if self._freed_space_was_taken and (block := self._take_any_fitting(sizes[0], scope)):
            return block
        while not (block := self._pop_free(best, scope) or self._pop_fair(sizes, scope)):
            if self._limit_bytes - self.allocated_bytes + self._free_bytes >= best:
                self._wanted[best] += 1
                break
            if not self._evict():
                break
        for size in reversed(sizes[:-1]):
            block = block or self._pop_free(size, scope)
        if block is None and topic_id in self.reserved_topics:
            block = self._reserve.take(sizes[0])
        if block is None:
            if self._limit_bytes - self.allocated_bytes + self._free_bytes >= sizes[0] != best:
                self._wanted[sizes[0]] += 1
            raise Backpressure
        return block

    @property
    def expects_blocks(self) -> bool:
        """Whether blocks are to be made for those who found none."""
        return bool(self._wanted)

    @property
    def is_filesystem_full(self) -> bool:
        """Whether its filesystem has lately refused it a block."""
        return self._limit_bytes < self.size_bytes

    def _sizes_for(self, data_bytes: int, outgrown_bytes: int) -> list[int]:
        """Return the sizes that would do, ending with the best."""
        fitting = [size for size in self._sizes if size >= data_bytes + OVERHEAD_BYTES]
        if not fitting:
            return [-(-(data_bytes + OVERHEAD_BYTES - _SLACK_BYTES) // MIB) * MIB + _SLACK_BYTES]
        share = self._share_bytes()
        steps = sum(size <= outgrown_bytes for size in fitting)
        return fitting[:1] + [size for size in fitting[1 : steps + 1] if size <= share]

    def _share_bytes(self) -> int:
        return self._limit_bytes // (4 * (self.writers + 1))

    def _pop_fair(self, sizes: list[int], scope: ReaderScope) -> HotBlock | None:
        """Return a block that is not far too small, if the best would take unmaking others."""
        if self._limit_bytes - self.allocated_bytes >= sizes[-1]:
            return None
        least_bytes = max(_FAIR_BLOCK_BYTES, self._share_bytes() // _FAIR_BLOCKS_PER_SHARE)
        blocks = (self._pop_free(size, scope) for size in sizes[::-1] if size >= least_bytes)
        return next(filter(None, blocks), None)

    def _take_any_fitting(self, least_bytes: int, scope: ReaderScope) -> HotBlock | None:
        """Return any block that is large enough, since unmaking one for a better may lose both."""
        while True:
            for size in sorted({size for size, _ in self._free if size >= least_bytes}):
                if block := self._pop_free(size, scope):
                    return block
            if not self._evict():
                return None

    def _pop_free(self, size_bytes: int, scope: ReaderScope | None) -> HotBlock | None:
        for key in ((size_bytes, scope), (size_bytes, None)):
            if blocks := self._free.get(key):
                self._free_bytes -= size_bytes
                if len(blocks) == 1:
                    del self._free[key]
                return blocks.pop()
        return None

    def _push_free(self, block: HotBlock) -> None:
        self._free.setdefault((block.size_bytes, block.shown_to), []).append(block)
        self._free_bytes += block.size_bytes

    def _evict(self) -> bool:
        while queue := self._evictable or (self._kept if self._may_evict_kept() else None):
            block, holder = queue.popitem(last=False)
            if holder.surrender(block):
                self.release(block)
                return True
        return self._end_leases(list(self._orphans))

    def _may_evict_kept(self) -> bool:
        kept_bytes = sum(block.size_bytes for block in self._kept)
        return kept_bytes > self._limit_bytes // 2 or not self._is_spilling()

    def spilled(self, block: HotBlock, holder: BlockHolder) -> None:
        """Note that a block is wholly on disk. It is evicted after those spilled before it."""
        if block in self._reserve:
            self._reserve.spilled(block, holder.surrender)
            return
        self._forget(block)
        queue = self._kept if holder.policy is EvictionPolicy.KEEP else self._evictable
        queue[block] = holder
        queue.move_to_end(block, last=holder.policy is not EvictionPolicy.DRAIN)

    def _forget(self, block: HotBlock) -> None:
        self._evictable.pop(block, None)
        self._kept.pop(block, None)

    def passed(self, block: HotBlock) -> None:
        """Note that a reader has finished with a block, which makes it the first to evict."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def release(self, block: HotBlock) -> None:
        """Take back a block that its channel no longer holds."""
        if block in self._reserve:
            self._reserve.release(block)
            return
        self._forget(block)
        block.clear()
        if block in self._leases and not self._leases.probe([block]):
            self._orphans.add(block)
        else:
            self._push_free(block)

    def lease(self, block: HotBlock, topic_id: UUID) -> int | None:
        """Return a descriptor that keeps the block's bytes as they are while it is open or mapped.

        Returns None if that would leave writers less than half of the pool.
        """
        if block in self._reserve:
            return None
        if block not in self._leases and not self.may_lease(block.size_bytes):
            return None
        block.show_to((topic_id, self._acl_generation))
        try:
            fd = self._memory.lease(block.name)
        except OSError:
            return None
        self._leases.add(block)
        return fd

    def forget_readers(self) -> None:
        """Reuse no file that has been handed out, since its reader may no longer be entitled."""
        self._acl_generation += 1

    def may_lease(self, size_bytes: int) -> bool:
        while self.leased_bytes + size_bytes > self._limit_bytes // 2:
            before_bytes = self.leased_bytes
            self._end_leases(self._leases.longest_unprobed(_PROBES_PER_LEASE))
            if self.leased_bytes == before_bytes:
                return False
        return True

    @property
    def leased_bytes(self) -> int:
        return self._leases.size_bytes

    def _end_leases(self, blocks: list[HotBlock]) -> bool:
        """Forget those of some leases that have ended, and say whether that freed a block."""
        freed = self._orphans.intersection(self._leases.probe(blocks))
        self._orphans -= freed
        for block in freed:
            self._push_free(block)
        return bool(freed)

    def review(self) -> None:
        """Look again at what changes without notice: leases, and the filesystem's free space."""
        self._end_leases(self._leases.longest_unprobed(_PROBES_PER_REVIEW))
        self._freed_space_was_taken &= self.is_filesystem_full
        self._limit_bytes = self.size_bytes
        self._on_need()

    def plan_allocation(self) -> AllocationJob | None:
        """Return the next job, whose result must come back through `allocated`."""
        job = AllocationJob(self._memory)
        for size_bytes in self._reserve.missing.elements():
            if self._limit_bytes - self.allocated_bytes >= size_bytes:
                self._order(job, size_bytes)
        wanted, self._wanted = self._wanted, Counter()
        for size_bytes, blocks in wanted.items():
            # A request stops at the first partition that lacks one, and its others come next.
            ahead = self.writers // _WRITERS_PER_SPARE if size_bytes in _SMALL_BLOCK_BYTES else 0
            for _ in range(min(blocks + ahead, _MAX_SPARE_BLOCKS)):
                if self._limit_bytes - self.allocated_bytes + self._free_bytes < size_bytes:
                    break
                while self._limit_bytes - self.allocated_bytes < size_bytes:
                    job.remove.append(self._discard_free())
                self._order(job, size_bytes)
        if not job.create:
            self._request_allocation(job)
        return job if job.create else None

    def _discard_free(self) -> HotBlock:
        key = max(self._free, key=lambda key: (key[1] is not None, key[0]))
        block = self._pop_free(*key)
        assert block is not None
        self.allocated_bytes -= block.size_bytes
        return block

    def _request_allocation(self, job: AllocationJob) -> None:
        """Spend unallocated budget on a few blocks of each small size, then on the largest."""
        *small_sizes, largest = self._sizes
        for size_bytes in small_sizes:
            target = min(_MAX_SPARE_BLOCKS, self.size_bytes // 64 // size_bytes)
            missing = target - len(self._free.get((size_bytes, None), ()))
            for _ in range(min(missing, (self._limit_bytes - self.allocated_bytes) // size_bytes)):
                self._order(job, size_bytes)
        if not job.create and self._limit_bytes - self.allocated_bytes >= largest:
            self._order(job, largest)

    def _order(self, job: AllocationJob, size_bytes: int) -> None:
        job.create.append((f"{next(self._names)}{BLOCK_SUFFIX}", size_bytes))
        self.allocated_bytes += size_bytes

    def allocated(self, job: AllocationJob, blocks: list[HotBlock]) -> None:
        blocks, made = [block for block in blocks if not self._reserve.adopt(block)], len(blocks)
        for block in blocks:
            self._push_free(block)
        self._wanted -= Counter(block.size_bytes for block in blocks)  # Asked for again meanwhile.
        if missing := job.create[made:]:
            self.allocated_bytes -= sum(size_bytes for _, size_bytes in missing)
            self._limit_bytes = self.allocated_bytes
            self._freed_space_was_taken |= job.has_freed_room


def _reserve_sizes(pool_bytes: int, block_sizes: list[int]) -> list[int]:
    """Return reserved block sizes that fit in the MiB left by leases and the largest append."""
    smallest, *larger = block_sizes[: len(_SMALL_BLOCK_BYTES)]
    sizes = [size for each in larger for size in [smallest] * _SMALLEST_PER_LARGER + [each]]
    totals = accumulate(sizes)
    return sizes[: sum(total <= pool_bytes // _RESERVE_SHARE for total in totals)]


def _block_sizes(pool_bytes: int) -> list[int]:
    largest = min(pool_bytes // 16 // MIB * MIB, _MAX_BLOCK_BYTES)
    return sorted({*_SMALL_BLOCK_BYTES, MIB + _SLACK_BYTES, max(largest, MIB) + _SLACK_BYTES})
