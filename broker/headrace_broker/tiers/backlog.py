"""Admission control for appends, which bounds how much a power cut can lose.

The *backlog* is the appended bytes that are not yet durable on disk. A volatile hot tier promises
to lose at most the last `max_unsynced` of writes. Two rules keep that promise:

1. No write is accepted while the oldest unsynced write is that old. This holds even if the disk
   hangs.
2. No write is accepted while the backlog exceeds the *allowance*: three quarters of what the disk
   has lately synced in that time, and at least 4 MiB. So accepted writes reach the disk in time.

The internal topics may exceed the allowance a little, so that commits go on while producers are
throttled.
"""

from math import inf

from headrace.units import MIB

_HEADROOM = 0.75
_MIN_ALLOWANCE_BYTES = 4 * MIB
_MIN_SAMPLE_BYTES = MIB
"""Smaller spills measure the disk's latency, not its rate."""
_DECAY = 0.875
_RESERVE_BYTES = MIB
"""How much the internal topics may add beyond the allowance in each spill round."""


class Backlog:
    """The size and age of the unsynced bytes, and an estimate of the disk's write rate."""

    def __init__(self, max_unsynced_s: float | None) -> None:
        self.size_bytes = 0
        self.room_bytes = inf
        """How large producers may make the backlog, given the disk's free space."""
        self.is_full = False
        """Whether producers get a disk-full error. Until then they wait while space is freed."""
        self._max_age_s = inf if max_unsynced_s is None else max_unsynced_s
        self._spilling_since = inf
        self._waiting_since = inf
        self._deadline = inf
        self._reserve_left_bytes = _RESERVE_BYTES
        # Until it has been measured, the disk is taken to be a slow SSD.
        self._sample_bytes = 32.0 * MIB
        self._sample_s = 0.125
        self._allowance_bytes = self._allowance()

    def admits(self, now: float) -> bool:
        return now < self._deadline and self.size_bytes < self._allowance_bytes

    def spend_reserve(self, size_bytes: int, now: float) -> bool:
        """Admit an internal topic's write beyond the allowance, but never past the deadline."""
        if now >= self._deadline or size_bytes > self._reserve_left_bytes:
            return False
        self._reserve_left_bytes -= size_bytes
        return True

    def begin_waiting(self, now: float) -> None:
        """Note the first write since the last spill began."""
        self._waiting_since = now
        self._reset_deadline()

    def begin_spill(self) -> None:
        """Note that everything added so far is now on its way to disk."""
        self._spilling_since, self._waiting_since = self._waiting_since, inf
        self._reserve_left_bytes = _RESERVE_BYTES

    def synced(self, size_bytes: int, *, elapsed_s: float) -> None:
        """Take synced bytes off the backlog, and update the estimate of the disk's rate."""
        self.size_bytes -= size_bytes
        if size_bytes >= _MIN_SAMPLE_BYTES:
            self._sample_bytes = self._sample_bytes * _DECAY + size_bytes
            self._sample_s = self._sample_s * _DECAY + elapsed_s
            self._allowance_bytes = self._allowance()

    def end_spill(self, *, dropped_bytes: int) -> None:
        """End a round. `dropped_bytes` were not written, because their channels were dropped."""
        self.size_bytes -= dropped_bytes
        self._spilling_since = inf
        self._reset_deadline()

    def _reset_deadline(self) -> None:
        self._deadline = min(self._spilling_since, self._waiting_since) + self._max_age_s

    def _allowance(self) -> float:
        bytes_per_s = self._sample_bytes / self._sample_s
        return max(_MIN_ALLOWANCE_BYTES, bytes_per_s * self._max_age_s * _HEADROOM)
