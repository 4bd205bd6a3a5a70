"""Measures the disk's free space, and keeps a reserve file for when the disk is full.

Producers are refused while `min_free_disk` is still free, so that all acknowledged records can be
spilled, and consumer groups, deletions and a restart go on working. Another program may take that
space too. So a small *reserve* file is kept, and is deleted to make room for the writes that must
succeed before space can be freed.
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
    """The manager of the reserve file. Methods block, and only the spill thread may call them."""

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
        """The current size of the reserve file."""

    def measure(self) -> int:
        """Return the free bytes beyond `min_free_disk`. At zero or less, the disk is full."""
        self._refill()
        has_large_journal = self._spill.journal_bytes > self._tuning.disk_reserve_bytes // 4
        if (room_bytes := self._least_room()) <= 0 and has_large_journal:
            with suppress(OSError):
                # Journalled bytes that have been copied are on disk twice.
                self.spend(self._spill.checkpoint)
                room_bytes = self._least_room()
        return room_bytes

    def _least_room(self) -> int:
        """Of several disks the fullest counts, since any write may be for a partition on it."""
        spaces = (self._disk.space(folder.root) for folder in self._layout.folders)
        wanted = self._min_free_bytes
        return min(
            free - (auto_min_free(total) if wanted is None else wanted) for total, free in spaces
        )

    def spill(self, pieces: list[SpillPiece]) -> int:
        """Write pieces, and then `measure`.

        On a full disk the pieces may use the reserve, if they leave enough of it to delete a topic.
        """
        most_bytes = sum(2 * (piece.size_bytes + PAGE_BYTES) for piece in pieces)
        if most_bytes + self._tuning.deletion_reserve_bytes <= self._held_bytes:
            self.spend(lambda: self._spill.write(pieces))
        else:
            self._spill.write(pieces)
        return self.measure()

    def spend(self, work: Callable[[], T]) -> T:
        """Run `work`, and if the disk is full, run it again with the reserve file deleted."""
        try:
            return work()
        except OSError as error:
            if not (is_full(error) and self._held_bytes):
                raise
        return self.without_reserve(work)

    def without_reserve(self, work: Callable[[], T]) -> T:
        """Delete the reserve file, run `work`, and then recreate as much of the file as fits."""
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
