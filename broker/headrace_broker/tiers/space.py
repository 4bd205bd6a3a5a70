"""The disk's free space.

Producers are refused while there is still some, so that all that was acknowledged can be spilled,
and groups, deletions and a restart go on working. For when something else takes the rest, a small
file is held in reserve, and given up to whatever must be written before space can be freed.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from headrace.units import KIB, MIB
from headrace_broker.tiers.device import PAGE_BYTES, Disk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.spill import Spill, SpillPiece
from headrace_broker.tuning import Tuning

T = TypeVar("T")

_STEP_BYTES = 256 * KIB
_MAX_AUTO_BYTES = 128 * MIB


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def auto_min_free(total_bytes: int) -> int:
    return min(total_bytes // 8, _MAX_AUTO_BYTES)


class Space:
    """Its methods block, and only the thread that spills may call them."""

    def __init__(
        self,
        disk: Disk,
        layout: FolderLayout,
        spill: Spill,
        min_free_bytes: int | None,
        tuning: Tuning,
    ) -> None:
        self._tuning = tuning
        self._disk = disk
        self._layout = layout
        self._spill = spill
        self._min_free_bytes = min_free_bytes
        self._held_bytes = 0

    def measure(self) -> int:
        """Return how many more bytes producers may be allowed."""
        self._refill()
        total_bytes, free_bytes = self._disk.space(self._layout.root)
        if self._min_free_bytes is None:
            self._min_free_bytes = auto_min_free(total_bytes)
        has_large_journal = self._spill.journal_bytes > self._tuning.disk_reserve_bytes // 4
        if free_bytes <= self._min_free_bytes and has_large_journal:
            with suppress(OSError):
                self.spend(self._spill.checkpoint)  # What the journal holds is on disk twice.
                _, free_bytes = self._disk.space(self._layout.root)
        return free_bytes - self._min_free_bytes

    def spill(self, pieces: list[SpillPiece]) -> int:
        """Write pieces, out of the reserve if they leave enough of it, and then `measure`."""
        most_bytes = sum(2 * (piece.size_bytes + PAGE_BYTES) for piece in pieces)
        if most_bytes + self._tuning.deletion_reserve_bytes <= self._held_bytes:
            self.spend(lambda: self._spill.write(pieces))
        else:
            self._spill.write(pieces)
        return self.measure()

    def spend(self, work: Callable[[], T]) -> T:
        """Do some work, and if the disk is full, do it again with the reserve given up."""
        try:
            return work()
        except OSError as error:
            if not (is_full(error) and self._held_bytes):
                raise
        return self.without_reserve(work)

    def without_reserve(self, work: Callable[[], T]) -> T:
        """Do some work with the reserve given up, and then take back what is left of it."""
        self._disk.remove(self._layout.reserve)
        self._held_bytes = 0
        try:
            return work()
        finally:
            self._refill()

    def _refill(self) -> None:
        with suppress(OSError):
            while (missing_bytes := self._tuning.disk_reserve_bytes - self._held_bytes) > 0:
                # Random bytes, because a filesystem may compress zeros.
                noise = memoryview(os.urandom(min(missing_bytes, _STEP_BYTES)))
                self._disk.write(self._layout.reserve, self._held_bytes, [noise])
                self._held_bytes += len(noise)
