"""The hot blocks that the pool sets aside for the internal topics."""

from collections import Counter
from collections.abc import Callable, Iterable

from headrace_broker.tiers.block import HotBlock


class Reserve:
    """A small pool of blocks from which `Pool.take` serves the internal topics as a last resort."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.missing = Counter(sizes)
        """By size, how many reserved blocks have yet to be created."""
        self._blocks: list[HotBlock] = []
        """All reserved blocks, smallest first."""
        self._free: set[HotBlock] = set()
        self._spilled: dict[HotBlock, Callable[[HotBlock], bool]] = {}
        """The spilled blocks, each with the `surrender` method of the channel that holds it."""

    def __contains__(self, block: HotBlock) -> bool:
        return block in self._blocks

    def adopt(self, block: HotBlock) -> bool:
        """Keep a new block if one of its size is missing, and say whether it was kept."""
        if not self.missing[block.size_bytes]:
            return False
        self.missing[block.size_bytes] -= 1
        self._blocks = sorted([*self._blocks, block], key=lambda each: each.size_bytes)
        self._free.add(block)
        return True

    def take(self, least_bytes: int) -> HotBlock | None:
        """Return the smallest block that is large enough, and is free or fully spilled."""
        for block in (each for each in self._blocks if each.size_bytes >= least_bytes):
            if (surrender := self._spilled.pop(block, None)) and surrender(block):
                self.release(block)
            if block in self._free:
                self._free.remove(block)
                return block
        return None

    def spilled(self, block: HotBlock, surrender: Callable[[HotBlock], bool]) -> None:
        self._spilled[block] = surrender

    def release(self, block: HotBlock) -> None:
        self._spilled.pop(block, None)
        block.clear()
        self._free.add(block)
