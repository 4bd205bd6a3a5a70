"""The hot tier's pool: hands out blocks, and decides when their memory may be reused.

Appends go first to the *hot tier*, a fixed budget of shared or persistent memory. It is allocated
once, as memory-mapped files called *slabs*: 8 MiB each, or as large as keeps their number to
16,384. A *block* is a part of a slab, of any size, that holds consecutive bytes of one *channel*
(one log segment). Reusing memory too early would lose acknowledged records, change bytes that a
*trainer* (a training process that reads a `headrace.Stream`) has mapped, or show one topic's
records to another topic's readers.

Terms:
- *Durable* bytes survive a power cut: they are synced in the segment file, or in the *journal*,
  a write-ahead log for all partitions. A *spill round* sees to that within about 50 ms of an
  append. The pool uses this meaning even on persistent memory, so its rules are the same there.
- *Spilled* bytes are durable and have also been written to the segment file, which can serve reads.
  Bytes that are only in the journal are durable but not spilled.
- A *lease* is a read-only descriptor of a slab, with a shared `flock`, given to a trainer on this
  host. The lease ends when the trainer has closed and unmapped the file, or has died. There is no
  timeout and no notification, so the pool probes the lock. A Kafka fetch takes no lease: it writes
  to its socket at once, and copies whatever the socket does not take. If a thread makes that write,
  the slab is *pinned* until the write returns, which it does without waiting for the consumer.
- A *dedicated* slab holds blocks of one topic alone. A descriptor shows its whole file, so no other
  slab is leased. Table records, which are all that trainers map, go to dedicated slabs.
- A *reader scope* is a topic and an ACL generation. Any change to users or ACLs begins a new
  generation. A slab's first lease binds the slab to that scope for good.

The life of a slab:
1. The slab is *open*, and blocks are carved from it one after another. There is one open slab for
   each `hot.policy`, and one for each topic that has a dedicated slab. Each block of a channel is
   twice as large as what its last one came to hold, up to the channel's share of the pool. So a
   quiet partition ties up 16 KiB, and a busy one writes whole slabs.
2. Once half of the pool has been opened after it, the slab is *closed*: its blocks take no more
   appends, so all of them are soon spilled. They stay in their channels as a read cache, and age
   alone never evicts them.
3. When no slab is empty, `take` evicts all the blocks of one that is spilled. A dropped channel (a
   deleted, truncated or replaced segment) releases its blocks, spilled or not, as soon as no spill
   round can be reading them, and that too can empty a slab.
4. A lease does not prevent eviction, but the slab is then an *orphan*: its data stays intact until
   a probe finds that every lease has ended.
5. An empty slab that was never leased may go to any topic. One that was ever leased goes only to
   the same scope, because its reader could have kept access to the file. To serve another scope,
   `slab_supply.py` deletes the file and creates a new one.

Eviction order, which depends on the topic's `hot.policy` (`drain`, `cache` by default, or `keep`):
1. Slabs of `drain` topics, and closed `cache` slabs whose blocks have all been read to the end. So
   a second consumer group may lag the first by half of the pool. A block that was *promoted*
   (copied back) from disk for a trainer never counts as read.
2. Other `cache` slabs, oldest first.
3. `keep` slabs, oldest first, but only if they fill more than half of the pool or nothing is left
   to spill. Otherwise the writer waits for the spill.

With nothing left to evict, the pool probes the orphans for leases that have ended.

Backpressure: the pool never blocks. If `take` finds no room, it raises `Backpressure` and nothing
is written. `Storage.with_room` retries as slabs are spilled or created. The client gets a retriable
KAFKA_STORAGE_ERROR after 5 s without progress, after 20 s in all, or at once if the disk is
refusing writes. `throttle.py` slows producers before it comes to that.

Two small slabs, created first, form the *reserve*. Only the internal topics get blocks from them,
and only when the rest of the pool has none, so that offset and transaction commits need not wait
behind producers.

Invariants:
- A slab is reused only when its blocks are all spilled (or their channels are dropped), it has no
  lease or pin, and it was either never leased, or leased for the same topic and ACL generation.
- All slabs count against the budget, so the hot tier never exceeds its size. If the filesystem
  fills up first, the budget shrinks for a while.
- A lease is refused if leased slabs would exceed half of the budget, so readers cannot starve
  writers. The trainer is then sent a copy of the bytes.
- Only the event loop calls the pool, so a view of a block is valid at least until the next await.
"""

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, StrEnum, auto
from itertools import islice
from pathlib import Path
from typing import Final
from uuid import UUID

from headrace.units import MIB
from headrace_broker.tiers.device import Memory
from headrace_broker.tiers.leases import Leases
from headrace_broker.tiers.slab import BlockHolder, HotBlock, Slab
from headrace_broker.tiers.slab_supply import SlabSupply
from headrace_broker.tuning import Tuning

_MAX_BLOCK_BYTES: Final = 8 * MIB
_EVICTION_CANDIDATES: Final = 16
"""How far into an eviction queue `take` looks for a slab that is spilled."""
_PROBES_PER_LEASE: Final = 3
_PROBES_PER_REVIEW: Final = 1024


class Backpressure(Exception):
    """A write must wait for a spill or for new slabs, and then be retried. Nothing was written."""


class EvictionPolicy(StrEnum):
    """A topic's `hot.policy`: how soon its spilled blocks are evicted."""

    CACHE = "cache"
    """Evicted oldest first, or sooner once they have been read."""
    KEEP = "keep"
    """Evicted last. While such blocks fill at most half the pool, writers wait for a spill."""
    DRAIN = "drain"
    """Evicted first."""


class Content(Enum):
    """What a new block is for, which decides whether it goes in a dedicated slab."""

    RECORDS = auto()
    TABLES = auto()
    PROMOTED = auto()


_Owner = tuple[EvictionPolicy, UUID | None]
"""Whose blocks an open slab takes: those of one policy and, if it is dedicated, of one topic."""
_Queue = OrderedDict[Slab, None]


class Pool:
    """The allocator of hot blocks. The module docstring gives the rules for reuse.

    `on_need` is called when the supply may have a job to run. `is_spilling` says whether any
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
        self.size_bytes = size_bytes
        self.persistent = memory.persistent
        self.supply = SlabSupply(memory, size_bytes, tuning)
        self.max_append_bytes = self.supply.max_append_bytes
        self.writers = 0
        """How many channels have a block to append to."""
        self.reserved_topics: set[UUID] = set()
        """The topics that may use the reserve: the internal ones."""
        self._memory = memory
        self._on_need = on_need
        self._is_spilling = is_spilling
        self._acl_generation = 0
        self._open: dict[_Owner, Slab] = {}
        self._unclosed: OrderedDict[Slab, _Owner] = OrderedDict()
        """The slabs whose blocks may still take appends, oldest first."""
        self._evict_first: _Queue = OrderedDict()
        self._cached: _Queue = OrderedDict()
        self._kept: _Queue = OrderedDict()
        self._leases = Leases(memory)
        self._orphans: set[Slab] = set()
        """Leased slabs that have no blocks."""

    @property
    def _slab_count(self) -> int:
        return self.supply.limit_bytes // self.supply.standard_bytes

    def take(
        self,
        holder: BlockHolder,
        position: int,
        data_bytes: int,
        *,
        topic_id: UUID,
        policy: EvictionPolicy,
        content: Content,
        outgrown_bytes: int,
    ) -> HotBlock:
        """Return an empty block with room for `data_bytes`. Raises `Backpressure`.

        `outgrown_bytes` is how much the channel's last block holds.
        """
        share_bytes = self.supply.limit_bytes // (4 * (self.writers + 1))
        wanted_bytes = min(2 * outgrown_bytes, share_bytes, _MAX_BLOCK_BYTES)
        # A channel's batches tend to be of one size, and then a multiple of it wastes nothing.
        wanted_bytes = max(wanted_bytes // data_bytes, 1) * data_bytes
        owner: _Owner = (policy, topic_id)
        if not self._deserves_slab(owner, content, wanted_bytes):
            owner = (policy, None)
        slab = self._open.get(owner)
        block = slab.carve(holder, position, data_bytes, wanted_bytes) if slab else None
        if block is None and (slab := self._open_slab(owner, data_bytes)):
            block = slab.carve(holder, position, data_bytes, wanted_bytes)
        if block is None and topic_id in self.reserved_topics:
            block = self.supply.reserve.take(holder, position, data_bytes)
        if block is None:
            raise Backpressure
        return block

    def _deserves_slab(self, owner: _Owner, content: Content, block_bytes: int) -> bool:
        """Say whether a block is to go in a dedicated slab.

        If hundreds of topics each wrote a few small tables, their open slabs would displace all
        other data. So beyond a limit such tables share a slab, and trainers are sent copies.
        """
        if content is not Content.TABLES:
            return content is Content.PROMOTED
        return (
            owner in self._open
            or len(self._open) < max(self._slab_count // 4, 4)
            or block_bytes >= self.supply.standard_bytes // 16
        )

    def _open_slab(self, owner: _Owner, data_bytes: int) -> Slab | None:
        policy, topic_id = owner
        size_bytes = self.supply.size_for(data_bytes)
        scope = None if topic_id is None else (topic_id, self._acl_generation)
        while (slab := self.supply.take(size_bytes, scope)) is None:
            if self.supply.order(size_bytes):
                self._on_need()
                return None
            if not self._evict():
                return None
        slab.topic_id = topic_id
        self._open[owner], self._unclosed[slab] = slab, owner
        if policy is EvictionPolicy.DRAIN:
            self._evict_first[slab] = None
        else:
            (self._kept if policy is EvictionPolicy.KEEP else self._cached)[slab] = None
        while len(self._unclosed) > max(self._slab_count // 2, 2):
            self._close(next(iter(self._unclosed)))
        return slab

    def _close(self, slab: Slab) -> None:
        self._stop_carving(slab)
        slab.close()
        self._demote_if_read(slab)

    def _stop_carving(self, slab: Slab) -> None:
        if (owner := self._unclosed.pop(slab, None)) and self._open.get(owner) is slab:
            del self._open[owner]

    def mark_read(self, block: HotBlock) -> None:
        """Note that a reader has reached the end of a block."""
        if not block.is_copy and block.read_position < block.end_position:
            block.read_position = block.end_position
            self._demote_if_read(block.slab)

    def _demote_if_read(self, slab: Slab) -> None:
        if slab.is_closed and slab in self._cached and slab.is_read:
            self._evict_first[slab] = self._cached.pop(slab)

    def _evict(self) -> bool:
        """Evict the next slab, or else probe the orphans. Return False if neither helped.

        An evicted slab that is leased becomes an orphan, so True does not promise an empty slab.
        """
        queues = [self._evict_first, self._cached]
        if len(self._kept) > self._slab_count // 2 or not self._is_spilling():
            queues.append(self._kept)
        for queue in queues:
            for slab in list(islice(queue, _EVICTION_CANDIDATES)):
                if slab.is_evictable:
                    slab.evict()
                    self._recycle(slab)
                    return True
        # Appends could keep every slab from being spilled at the moment that it is wanted.
        for queue in queues:
            if queue:
                self._close(next(iter(queue)))
        return self._end_leases(list(self._orphans))

    def release(self, block: HotBlock) -> None:
        """Take back a block from a channel that has been dropped."""
        block.slab.release(block)
        self._recycle_if_empty(block.slab)

    def unpin(self, slab: Slab) -> None:
        slab.pins -= 1
        self._recycle_if_empty(slab)

    def _recycle_if_empty(self, slab: Slab) -> None:
        if not (slab.blocks or slab.pins or slab in self.supply.reserve.slabs):
            slab.reset()
            self._recycle(slab)

    def _recycle(self, slab: Slab) -> None:
        """Return a slab that has no blocks to the supply, at once or when its leases end."""
        self._stop_carving(slab)
        for queue in (self._evict_first, self._cached, self._kept):
            queue.pop(slab, None)
        slab.topic_id = None
        if slab in self._leases and not self._leases.probe([slab]):
            self._orphans.add(slab)
        else:
            self.supply.put(slab)

    def lease(self, slab: Slab) -> int | None:
        """Return a descriptor that keeps a slab from being reused while it is open or mapped.

        Returns None if the slab is not dedicated, if writers would be left less than half of the
        pool, or if the file cannot be opened.
        """
        if slab.topic_id is None or not (slab in self._leases or self.may_lease(slab.size_bytes)):
            return None
        if slab.pins and slab.reader_scope is None:
            # `show_to` would erase a dropped channel's bytes while they are being sent.
            return None
        slab.show_to((slab.topic_id, self._acl_generation))
        try:
            fd = self._memory.lease(slab.name)
        except OSError:
            return None
        self._leases.add(slab)
        return fd

    def is_leased(self, slab: Slab) -> bool:
        return slab in self._leases

    def path_of(self, slab: Slab) -> Path:
        return self._memory.path_of(slab.name)

    def advance_acl_generation(self) -> None:
        """Begin a new ACL generation, so that no slab leased so far is ever written to again.

        The readers of those slabs may have lost their right to the topic.
        """
        self._acl_generation += 1
        for slab in list(self._unclosed):
            if slab.reader_scope:
                self._close(slab)

    def may_lease(self, size_bytes: int) -> bool:
        """Say whether this many more bytes can be leased, probing for ended leases if need be."""
        while self.leased_bytes + size_bytes > self.supply.limit_bytes // 2:
            before_bytes = self.leased_bytes
            self._end_leases(self._leases.longest_unprobed(_PROBES_PER_LEASE))
            if self.leased_bytes == before_bytes:
                return False
        return True

    @property
    def leased_bytes(self) -> int:
        return self._leases.size_bytes

    def _end_leases(self, slabs: list[Slab]) -> bool:
        """Probe some leased slabs, and say whether that freed any orphan."""
        freed = [slab for slab in self._leases.probe(slabs) if slab in self._orphans]
        for slab in freed:
            self._orphans.remove(slab)
            self.supply.put(slab)
        return bool(freed)

    def review(self) -> None:
        """Recheck what changes without notice: leases, and the filesystem's free space."""
        self._end_leases(self._leases.longest_unprobed(_PROBES_PER_REVIEW))
        self.supply.review()
        self._on_need()
