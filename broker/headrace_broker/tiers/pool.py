"""The hot tier's block pool: allocates blocks, and decides when one may be reused.

Appends go first to the *hot tier*, a fixed budget of shared or persistent memory divided into
*blocks*. A block is a memory-mapped file that holds consecutive bytes of one *channel* (one log
segment). Blocks come in a few sizes. Reusing one too early would lose acknowledged records, change
bytes that a *trainer* (a training process that reads a `headrace.Stream`) has mapped, or show one
topic's records to another topic's readers.

Terms:
- *Durable* bytes survive a power cut: they are synced in the segment file, or in the *journal*,
  a write-ahead log for all partitions. A *spill round* sees to that within about 50 ms of an
  append. The pool uses this meaning even on persistent memory, so its rules are the same there.
- *Spilled* bytes are durable and have also been written to the segment file, which can serve reads.
  Bytes that are only in the journal are durable but not spilled.
- A *lease* is a read-only descriptor of a block's file, with a shared `flock`, given to a trainer
  on this host. The lease ends when the trainer has closed and unmapped the file, or has died. There
  is no timeout and no notification, so the pool probes the lock. A Kafka fetch takes no lease: it
  writes to its socket at once, and copies whatever the socket does not take.
- A *reader scope* is a topic and an ACL generation. Any change to users or ACLs begins a new
  generation. A block's first lease binds the block to that scope for good.

The life of a block:
1. A channel calls `take`, and appends to the block that it gets.
2. Once all of the block's bytes are spilled, the block joins an eviction queue. Being durable is
   not enough. The block stays in its channel as a read cache: age alone never evicts it.
3. `take` evicts only when no free block suits and the budget, counting free blocks, has no room for
   a new one. A channel refuses to give up a block that was appended to since its spill; the next
   spill queues that block again. A dropped channel (a deleted, truncated or replaced segment)
   releases all its blocks, spilled or not, as soon as no spill round can be reading them.
4. A released block becomes free, unless it is leased. A lease does not prevent eviction, but the
   block is then an *orphan*: its data stays intact until a probe finds that every lease has ended.
5. A free block that was never leased may go to any topic. One that was ever leased goes only to the
   same scope, because its reader could have kept access to the file. To serve another scope or
   size, the pool deletes free blocks' files (scoped ones first) and creates new files.

Eviction order, which depends on the topic's `hot.policy` (`drain`, `cache` by default, or `keep`):
1. Blocks of `drain` topics, and queued `cache` blocks that a reader has since read to the end.
   That leaves out a block still being appended to, and one *promoted* (copied back) from disk for a
   trainer.
2. Other `cache` blocks, in the order in which they were spilled or promoted.
3. `keep` blocks, oldest first, but only if they fill more than half of the pool or nothing is left
   to spill. Otherwise the writer waits for the spill.

With nothing left to evict, the pool probes the orphans for leases that have ended.

Backpressure: the pool never blocks. If `take` finds no block, not even a smaller one that fits, it
raises `Backpressure` and nothing is written. `Storage.with_room` retries as blocks are spilled or
created (by an `AllocationJob`, in a thread). The client gets a retriable KAFKA_STORAGE_ERROR after
5 s without progress, after 20 s in all, or at once if the disk is refusing writes.

A few small blocks, created first, form the *reserve*. Only the internal topics get them, and only
when the rest of the pool has nothing, so that offset and transaction commits need not wait behind
producers. A reserved block is never leased or deleted, and returns to the reserve once spilled.

Invariants:
- A block is reused only when its bytes are all spilled (or its channel is dropped), no lease on it
  remains, and it was either never leased, or leased for the same topic and ACL generation.
- Free, channel-held, orphaned and reserved blocks all count against the budget, so the hot tier
  never exceeds its size. If the filesystem fills up first, the budget shrinks for a while.
- A lease is refused if leased blocks would exceed half of the budget, so readers cannot starve
  writers. The trainer is then sent a copy of the bytes.
- Only the event loop calls the pool, so an unleased view of a block is valid until the next await.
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
"""Added to sizes in whole MiB, so that N MiB hold N of Kafka's largest default batches."""
_SMALL_BLOCK_BYTES = (32 * KIB, 128 * KIB, 256 * KIB)
_MAX_BLOCK_BYTES = 8 * MIB
_FAIR_BLOCK_BYTES = 128 * KIB
_FAIR_BLOCKS_PER_SHARE = 32
"""With `_FAIR_BLOCK_BYTES`, sets the smallest substitute that `_pop_fair` accepts."""
_MAX_SPARE_BLOCKS = 32
_RESERVE_SHARE = 8
"""The reserve takes at most the pool's size divided by this number."""
_SMALLEST_PER_LARGER = 8
"""How many blocks of the smallest size the reserve has for each larger block."""
_WRITERS_PER_SPARE = 8
"""When small blocks run out, one spare is created for every this many writing channels."""
_PROBES_PER_LEASE = 3
_PROBES_PER_REVIEW = 1024


class Backpressure(Exception):
    """A write must wait for a spill or for new blocks, and then be retried. Nothing was written."""


class EvictionPolicy(StrEnum):
    """A topic's `hot.policy`: how soon its spilled blocks are evicted."""

    CACHE = "cache"
    """Evicted in spill order, or sooner once a reader has read the block to its end."""
    KEEP = "keep"
    """Evicted last. While such blocks fill at most half the pool, writers wait for a spill."""
    DRAIN = "drain"
    """Evicted first."""


class BlockHolder(Protocol):
    """The owner of a block, as the pool sees it. `MixChannel` implements this."""

    policy: EvictionPolicy

    def surrender(self, block: HotBlock) -> bool:
        """Give up a block and return True, or return False if some of its bytes are unspilled."""


@dataclass
class AllocationJob:
    """Block files to delete and then to create. `run` blocks, so it is called in a thread."""

    memory: Memory
    remove: list[HotBlock] = field(default_factory=list)
    create: list[tuple[str, int]] = field(default_factory=list)
    has_freed_room: bool = False

    def run(self) -> list[HotBlock]:
        """Return the new blocks, which are fewer than asked if the filesystem is full."""
        made, self.has_freed_room = [], bool(self.remove)
        try:
            while self.remove:
                self.memory.remove(self.remove.pop().name)  # Also unmaps it, in this thread.
            for name, size_bytes in self.create:
                made.append(HotBlock(self.memory.create(name, size_bytes)))
        except OSError as error:
            log.warning("the hot tier cannot grow (%s); going on with what it has", error)
        return made


class Pool:
    """The allocator of hot blocks. The module docstring gives the rules for reuse.

    `on_need` is called when `plan_allocation` may have work. `is_spilling` says whether any
    appended bytes have yet to be spilled.
    """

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
        """The budget in force: `size_bytes`, or less after the filesystem has refused a block."""
        self._freed_space_was_taken = False
        """Whether creating a block lately failed even though others were deleted to make room."""
        self._names = count()
        self._acl_generation = 0
        self._free: dict[tuple[int, ReaderScope | None], list[HotBlock]] = {}
        """Free blocks, by size and reader scope. The scope is None for blocks never leased."""
        self._free_bytes = 0
        self._wanted: Counter[int] = Counter()
        """By size, how many blocks `take` has asked the next allocation job to create."""
        self._evictable: OrderedDict[HotBlock, BlockHolder] = OrderedDict()
        """The eviction queue of `cache` and `drain` blocks. The first is evicted next."""
        self._kept: OrderedDict[HotBlock, BlockHolder] = OrderedDict()
        """The eviction queue of `keep` blocks."""
        self._leases = Leases(memory)
        self._orphans: set[HotBlock] = set()
        """Leased blocks that no channel holds."""
        self.reserved_topics: set[UUID] = set()
        """The topics that may use the reserve: the internal ones."""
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
        """Whether a failed or downsized `take` has requested blocks that no job has taken on."""
        return bool(self._wanted)

    @property
    def is_filesystem_full(self) -> bool:
        """Whether the hot tier's filesystem has refused a new block since the last `review`."""
        return self._limit_bytes < self.size_bytes

    def _sizes_for(self, data_bytes: int, outgrown_bytes: int) -> list[int]:
        """Return the acceptable block sizes in ascending order. The last is the preferred one."""
        fitting = [size for size in self._sizes if size >= data_bytes + OVERHEAD_BYTES]
        if not fitting:
            return [-(-(data_bytes + OVERHEAD_BYTES - _SLACK_BYTES) // MIB) * MIB + _SLACK_BYTES]
        share = self._share_bytes()
        steps = sum(size <= outgrown_bytes for size in fitting)
        return fitting[:1] + [size for size in fitting[1 : steps + 1] if size <= share]

    def _share_bytes(self) -> int:
        """Return the largest block size that one writing channel may grow to."""
        return self._limit_bytes // (4 * (self.writers + 1))

    def _pop_fair(self, sizes: list[int], scope: ReaderScope) -> HotBlock | None:
        """Return a smaller free block, if creating the preferred size would mean deleting others.

        Blocks that are far smaller than the channel's share of the pool are not considered.
        """
        if self._limit_bytes - self.allocated_bytes >= sizes[-1]:
            return None
        least_bytes = max(_FAIR_BLOCK_BYTES, self._share_bytes() // _FAIR_BLOCKS_PER_SHARE)
        blocks = (self._pop_free(size, scope) for size in sizes[::-1] if size >= least_bytes)
        return next(filter(None, blocks), None)

    def _take_any_fitting(self, least_bytes: int, scope: ReaderScope) -> HotBlock | None:
        """Return any block that is large enough, evicting if necessary.

        This is for a full filesystem that another program competes for. Deleting a block to create
        a better one could then lose both.
        """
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
        self._free.setdefault((block.size_bytes, block.reader_scope), []).append(block)
        self._free_bytes += block.size_bytes

    def _evict(self) -> bool:
        """Evict the next block, or else probe the orphans. Return False if neither helped.

        An evicted block that is leased becomes an orphan, so True does not promise a free block.
        """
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
        """Queue a block for eviction, now that all of its bytes are in the segment file."""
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

    def mark_read(self, block: HotBlock) -> None:
        """Move a queued block that a reader has finished to the front, unless it is `keep`."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def release(self, block: HotBlock) -> None:
        """Take back a block from its channel. A leased block is not free until its leases end."""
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
        """Return a descriptor that keeps the block from being reused while it is open or mapped.

        Returns None if the block is in the reserve, if writers would be left less than half of the
        pool, or if the file cannot be opened.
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

    def advance_acl_generation(self) -> None:
        """Begin a new ACL generation, so that no block leased so far is ever reused.

        The readers of those blocks may have lost their right to the topic.
        """
        self._acl_generation += 1

    def may_lease(self, size_bytes: int) -> bool:
        """Say whether this many more bytes can be leased, probing for ended leases if need be."""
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
        """Probe some leased blocks, and say whether that freed any orphan."""
        freed = self._orphans.intersection(self._leases.probe(blocks))
        self._orphans -= freed
        for block in freed:
            self._push_free(block)
        return bool(freed)

    def review(self) -> None:
        """Recheck what changes without notice: leases, and the filesystem's free space."""
        self._end_leases(self._leases.longest_unprobed(_PROBES_PER_REVIEW))
        self._freed_space_was_taken &= self.is_filesystem_full
        self._limit_bytes = self.size_bytes
        self._on_need()

    def plan_allocation(self) -> AllocationJob | None:
        """Return the next allocation job, if any. Pass its result to `allocated`."""
        job = AllocationJob(self._memory)
        for size_bytes in self._reserve.missing.elements():
            if self._limit_bytes - self.allocated_bytes >= size_bytes:
                self._plan_block(job, size_bytes)
        wanted, self._wanted = self._wanted, Counter()
        for size_bytes, blocks in wanted.items():
            # A Produce request stops at the first partition that lacks a block. Its other
            # partitions will ask next, so create some spares.
            ahead = self.writers // _WRITERS_PER_SPARE if size_bytes in _SMALL_BLOCK_BYTES else 0
            for _ in range(min(blocks + ahead, _MAX_SPARE_BLOCKS)):
                if self._limit_bytes - self.allocated_bytes + self._free_bytes < size_bytes:
                    break
                while self._limit_bytes - self.allocated_bytes < size_bytes:
                    job.remove.append(self._discard_free())
                self._plan_block(job, size_bytes)
        if not job.create:
            self._plan_spare_blocks(job)
        return job if job.create else None

    def _discard_free(self) -> HotBlock:
        """Take a free block out of the budget for deletion: scoped ones first, largest first."""
        key = max(self._free, key=lambda key: (key[1] is not None, key[0]))
        block = self._pop_free(*key)
        assert block is not None
        self.allocated_bytes -= block.size_bytes
        return block

    def _plan_spare_blocks(self, job: AllocationJob) -> None:
        """Spend unallocated budget on a few blocks of each small size, then on the largest."""
        *small_sizes, largest = self._sizes
        for size_bytes in small_sizes:
            target = min(_MAX_SPARE_BLOCKS, self.size_bytes // 64 // size_bytes)
            missing = target - len(self._free.get((size_bytes, None), ()))
            for _ in range(min(missing, (self._limit_bytes - self.allocated_bytes) // size_bytes)):
                self._plan_block(job, size_bytes)
        if not job.create and self._limit_bytes - self.allocated_bytes >= largest:
            self._plan_block(job, largest)

    def _plan_block(self, job: AllocationJob, size_bytes: int) -> None:
        job.create.append((f"{next(self._names)}{BLOCK_SUFFIX}", size_bytes))
        self.allocated_bytes += size_bytes

    def allocated(self, job: AllocationJob, blocks: list[HotBlock]) -> None:
        """Add a finished job's blocks. If some could not be created, shrink the budget."""
        blocks, made = [block for block in blocks if not self._reserve.adopt(block)], len(blocks)
        for block in blocks:
            self._push_free(block)
        # Requests that were repeated while the job ran are met by these blocks.
        self._wanted -= Counter(block.size_bytes for block in blocks)
        if missing := job.create[made:]:
            self.allocated_bytes -= sum(size_bytes for _, size_bytes in missing)
            self._limit_bytes = self.allocated_bytes
            self._freed_space_was_taken |= job.has_freed_room


def _reserve_sizes(pool_bytes: int, block_sizes: list[int]) -> list[int]:
    """Return the sizes of the reserve's blocks.

    Leases can take half of the pool, and the largest append 1 MiB less than the other half. The
    reserve fits in that remaining MiB.
    """
    smallest, *larger = block_sizes[: len(_SMALL_BLOCK_BYTES)]
    sizes = [size for each in larger for size in [smallest] * _SMALLEST_PER_LARGER + [each]]
    totals = accumulate(sizes)
    return sizes[: sum(total <= pool_bytes // _RESERVE_SHARE for total in totals)]


def _block_sizes(pool_bytes: int) -> list[int]:
    largest = min(pool_bytes // 16 // MIB * MIB, _MAX_BLOCK_BYTES)
    return sorted({*_SMALL_BLOCK_BYTES, MIB + _SLACK_BYTES, max(largest, MIB) + _SLACK_BYTES})
