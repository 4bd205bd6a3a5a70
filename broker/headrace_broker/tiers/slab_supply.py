"""The pool's empty slabs, its budget, and the jobs that create and delete slab files.

Slabs of one standard size are created in the background after a start, until they fill the budget.
After that a file is deleted, and another created, in only two cases: an append is larger than a
standard slab, or the only empty slabs have been leased in another reader scope.
"""

import logging
from dataclasses import dataclass, field
from itertools import count

from headrace.units import KIB, MIB
from headrace_broker.tiers.block import SLAB_SUFFIX
from headrace_broker.tiers.device import Memory
from headrace_broker.tiers.reserve import Reserve
from headrace_broker.tiers.slab import ReaderScope, Slab, capacity
from headrace_broker.tuning import Tuning

log = logging.getLogger(__name__)

MIN_POOL_BYTES = 4 * MIB
MAX_SLABS = 16_384
"""A quarter of Linux's default `vm.max_map_count`. A larger tier has larger slabs."""
_USUAL_SLAB_MIB = 8
_MIN_USUAL_SLABS = 32
"""A tier too small for this many slabs of the usual size has smaller ones, down to 1 MiB."""


def _slab_bytes(mib: int) -> int:
    """Return a size that holds the directory and `mib` of Kafka's largest default batches."""
    return mib * MIB + min(16 * mib, 128) * KIB


def _standard_mib(pool_bytes: int) -> int:
    usual_mib = min(pool_bytes // _MIN_USUAL_SLABS // MIB, _USUAL_SLAB_MIB)
    return max(usual_mib, -(-pool_bytes // (MAX_SLABS * MIB)))


@dataclass
class AllocationJob:
    """Slab files to delete and then to create. `run` blocks, so it is called in a thread."""

    memory: Memory
    remove: list[Slab] = field(default_factory=list)
    create: list[tuple[str, int]] = field(default_factory=list)
    has_freed_room: bool = False

    def run(self) -> list[Slab]:
        """Return the new slabs, which are fewer than asked if the filesystem is full."""
        made, self.has_freed_room = [], bool(self.remove)
        try:
            while self.remove:
                self.memory.remove(self.remove.pop().name)  # Also unmaps it, in this thread.
            for name, size_bytes in self.create:
                made.append(Slab(self.memory.create(name, size_bytes)))
        except OSError as error:
            log.warning("the hot tier cannot grow (%s); going on with what it has", error)
        return made


class SlabSupply:
    """The keeper of empty slabs. All slabs, empty or not, count against its budget."""

    def __init__(self, memory: Memory, size_bytes: int, tuning: Tuning) -> None:
        assert tuning.slab_bytes or size_bytes >= MIN_POOL_BYTES, size_bytes
        self.standard_bytes = tuning.slab_bytes or _slab_bytes(_standard_mib(size_bytes))
        # Leases may take half of the pool, and the reserve takes less than 1 MiB of the other half.
        largest_bytes = tuning.slab_bytes or _slab_bytes(size_bytes // 2 // MIB - 1)
        self.max_append_bytes = capacity(largest_bytes)
        self.allocated_bytes = 0
        self.limit_bytes = size_bytes
        """The budget in force: the tier's size, or less after the filesystem has refused a slab."""
        self.reserve = Reserve(size_bytes)
        self._size_bytes = size_bytes
        self._memory = memory
        self._names = count()
        self._empty: dict[tuple[int, ReaderScope | None], list[Slab]] = {}
        """By size and reader scope. The scope is None for slabs that were never leased."""
        self._empty_bytes = 0
        self._wanted: set[int] = set()
        """The sizes of the slabs that the next job is to create."""
        self._freed_space_was_taken = False
        """Whether creating a slab lately failed even though others were deleted to make room.

        Another program is then competing for the filesystem, and each further attempt would shrink
        the pool.
        """

    @property
    def is_awaited(self) -> bool:
        """Whether slabs have been ordered that no job has taken on."""
        return bool(self._wanted)

    @property
    def is_filesystem_full(self) -> bool:
        """Whether the hot tier's filesystem has refused a new slab since the last `review`."""
        return self.limit_bytes < self._size_bytes

    def size_for(self, data_bytes: int) -> int:
        """Return the size of the slab that an append needs."""
        if data_bytes <= capacity(self.standard_bytes):
            return self.standard_bytes
        mib = data_bytes // MIB
        return _slab_bytes(mib if data_bytes <= capacity(_slab_bytes(mib)) else mib + 1)

    def take(self, size_bytes: int, scope: ReaderScope | None) -> Slab | None:
        """Return an empty slab that was never leased, or was leased only in `scope`."""
        sizes = [size_bytes]
        if size_bytes > self.standard_bytes or self._freed_space_was_taken:
            sizes = sorted({size for size, _ in self._empty if size >= size_bytes})
        for size in sizes:
            for key in ((size, scope), (size, None)):
                if key in self._empty:
                    return self._pop(key)
        return None

    def _pop(self, key: tuple[int, ReaderScope | None]) -> Slab:
        slab = self._empty[key].pop()
        if not self._empty[key]:
            del self._empty[key]
        self._empty_bytes -= slab.size_bytes
        return slab

    def put(self, slab: Slab) -> None:
        self._empty.setdefault((slab.size_bytes, slab.reader_scope), []).append(slab)
        self._empty_bytes += slab.size_bytes

    def order(self, size_bytes: int) -> bool:
        """Have the next job create a slab. Return False if deleting empty ones makes no room."""
        if can_fit := self._can_fit(size_bytes):
            self._wanted.add(size_bytes)
        return can_fit

    def _can_fit(self, size_bytes: int) -> bool:
        deletable_bytes = self._empty_bytes
        if self._freed_space_was_taken:  # Risk only the slabs that most topics cannot use anyway.
            deletable_bytes = sum(
                size * len(slabs) for (size, scope), slabs in self._empty.items() if scope
            )
        return self._unallocated_bytes + deletable_bytes >= size_bytes

    @property
    def _unallocated_bytes(self) -> int:
        return self.limit_bytes - self.allocated_bytes

    def review(self) -> None:
        """Let the next job find out whether the filesystem has room again."""
        self._freed_space_was_taken &= self.is_filesystem_full
        self.limit_bytes = self._size_bytes

    def plan_allocation(self) -> AllocationJob | None:
        """Return the next job, if any. Pass its result to `allocated`."""
        job = AllocationJob(self._memory)
        for _ in range(self.reserve.missing):
            if self._unallocated_bytes >= self.reserve.slab_bytes:
                self._plan_slab(job, self.reserve.slab_bytes)
        wanted, self._wanted = self._wanted, set()
        for size_bytes in sorted(wanted, reverse=True):
            if self._can_fit(size_bytes):
                while self._unallocated_bytes < size_bytes:
                    job.remove.append(self._discard())
                self._plan_slab(job, size_bytes)
        if not job.create and self._unallocated_bytes >= self.standard_bytes:
            self._plan_slab(job, self.standard_bytes)
        return job if job.create else None

    def _discard(self) -> Slab:
        """Take an empty slab out of the budget for deletion: scoped ones first, largest first."""
        slab = self._pop(max(self._empty, key=lambda key: (key[1] is not None, key[0])))
        self.allocated_bytes -= slab.size_bytes
        return slab

    def _plan_slab(self, job: AllocationJob, size_bytes: int) -> None:
        job.create.append((f"{next(self._names)}{SLAB_SUFFIX}", size_bytes))
        self.allocated_bytes += size_bytes

    def allocated(self, job: AllocationJob, slabs: list[Slab]) -> None:
        """Add a finished job's slabs. If some could not be created, shrink the budget."""
        for slab in slabs:
            if not self.reserve.adopt(slab):
                self.put(slab)
                # Orders that were repeated while the job ran are met by this slab.
                self._wanted.discard(slab.size_bytes)
        if missing := job.create[len(slabs) :]:
            self.allocated_bytes -= sum(size_bytes for _, size_bytes in missing)
            self.limit_bytes = self.allocated_bytes
            self._freed_space_was_taken |= job.has_freed_room
