"""The two small slabs that the pool sets aside for the internal topics."""

from headrace.units import KIB
from headrace_broker.tiers.slab import BlockHolder, HotBlock, Slab

_SLABS = 2
"""One slab takes appends while the other is spilled."""
_MAX_SLAB_BYTES = 384 * KIB


class Reserve:
    """The slabs from which `Pool.take` serves the internal topics as a last resort."""

    def __init__(self, pool_bytes: int) -> None:
        self.slab_bytes = min(_MAX_SLAB_BYTES, pool_bytes // 16 // KIB * KIB)
        self.slabs: list[Slab] = []

    @property
    def missing(self) -> int:
        """How many of the slabs have yet to be created."""
        return _SLABS - len(self.slabs)

    def adopt(self, slab: Slab) -> bool:
        """Keep a new slab if it was made for the reserve, and say whether it was kept."""
        if is_kept := bool(self.missing) and slab.size_bytes == self.slab_bytes:
            self.slabs.append(slab)
        return is_kept

    def take(self, holder: BlockHolder, position: int, data_bytes: int) -> HotBlock | None:
        for slab in self.slabs:
            if slab.is_evictable:
                slab.evict()
            if block := slab.carve(holder, position, data_bytes, data_bytes):
                return block
            if slab.blocks:
                slab.close()  # Further appends could keep the slab from ever being spilled.
        return None
