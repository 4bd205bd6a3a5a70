"""Tracks which hot blocks readers may still have mapped. `pool.py` explains leases.

A lease ends without notice, and probing one costs three system calls. So leases are probed a few at
a time, in rotation, and `size_bytes` may overestimate what is leased.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from headrace_broker.tiers.block import HotBlock
from headrace_broker.tiers.device import Memory


class Leases:
    """The set of blocks that have been leased and not yet found to be unlocked."""

    def __init__(self, memory: Memory) -> None:
        self.size_bytes = 0
        self._memory = memory
        self._blocks: OrderedDict[HotBlock, None] = OrderedDict()
        """The leased blocks, least recently probed first."""

    def __contains__(self, block: HotBlock) -> bool:
        return block in self._blocks

    def add(self, block: HotBlock) -> None:
        if block not in self._blocks:
            self.size_bytes += block.size_bytes
            self._blocks[block] = None

    def longest_unprobed(self, count: int) -> list[HotBlock]:
        return list(islice(self._blocks, count))

    def probe(self, blocks: Iterable[HotBlock]) -> list[HotBlock]:
        """Probe the given blocks, and remove and return those whose leases have all ended."""
        ended = []
        for block in blocks:
            if self._memory.is_leased(block.name):
                self._blocks.move_to_end(block)
            else:
                del self._blocks[block]
                self.size_bytes -= block.size_bytes
                ended.append(block)
        return ended
