"""Which blocks readers may still have mapped.

A lease ends without notice, and asking about one costs three system calls. So they are probed a few
at a time, in turn, and the count here errs on the high side.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from headrace_broker.tiers.block import HotBlock
from headrace_broker.tiers.device import Memory


class Leases:
    def __init__(self, memory: Memory) -> None:
        self.size_bytes = 0
        self._memory = memory
        self._blocks: OrderedDict[HotBlock, None] = OrderedDict()
        """Those that were probed longest ago come first."""

    def __contains__(self, block: HotBlock) -> bool:
        return block in self._blocks

    def add(self, block: HotBlock) -> None:
        if block not in self._blocks:
            self.size_bytes += block.size_bytes
            self._blocks[block] = None

    def longest_unprobed(self, count: int) -> list[HotBlock]:
        return list(islice(self._blocks, count))

    def probe(self, blocks: Iterable[HotBlock]) -> list[HotBlock]:
        """Forget those of some leased blocks whose leases have ended, and return them."""
        ended = []
        for block in blocks:
            if self._memory.is_leased(block.name):
                self._blocks.move_to_end(block)
            else:
                del self._blocks[block]
                self.size_bytes -= block.size_bytes
                ended.append(block)
        return ended
