"""Tracks which slabs readers may still have mapped. `pool.py` explains leases.

A lease ends without notice, and probing one costs three system calls. So leases are probed a few at
a time, in rotation, and `size_bytes` may overestimate what is leased.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from headrace_broker.tiers.device import Memory
from headrace_broker.tiers.slab import Slab


class Leases:
    """The set of slabs that have been leased and not yet found to be unlocked."""

    def __init__(self, memory: Memory) -> None:
        self.size_bytes = 0
        self._memory = memory
        self._slabs: OrderedDict[Slab, None] = OrderedDict()
        """The leased slabs, least recently probed first."""

    def __contains__(self, slab: Slab) -> bool:
        return slab in self._slabs

    def add(self, slab: Slab) -> None:
        if slab not in self._slabs:
            self.size_bytes += slab.size_bytes
            self._slabs[slab] = None

    def longest_unprobed(self, count: int) -> list[Slab]:
        return list(islice(self._slabs, count))

    def probe(self, slabs: Iterable[Slab]) -> list[Slab]:
        """Probe the given slabs, and remove and return those whose leases have all ended."""
        ended = []
        for slab in slabs:
            if self._memory.is_leased(slab.name):
                self._slabs.move_to_end(slab)
            else:
                del self._slabs[slab]
                self.size_bytes -= slab.size_bytes
                ended.append(slab)
        return ended
