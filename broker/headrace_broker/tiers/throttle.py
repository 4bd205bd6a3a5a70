"""Paces producers to the disk, so that a sustained load slows evenly and is never stopped.

The *backlog* is the appended bytes that are not yet durable. While it is small, producers run as
fast as they can: absorbing bursts is what the hot tier is for. As it nears its limit, each write
costs its connection a pause, at a rate that falls smoothly from unlimited to below the disk's. A
load that lasts therefore settles at the backlog where the two rates meet. Linux throttles writers
to its page cache in much the same way (`balance_dirty_pages`).

All connections share one clock of owed time, so they take turns in the order in which they wrote.
"""

from math import inf
from typing import Final

from headrace.units import MIB

_HEADROOM: Final = 0.75
_MIN_ALLOWANCE_BYTES: Final = 4.0 * MIB
_GUESSED_BYTES_PER_S: Final = 64.0 * MIB
"""The rate to pace by until the disk has been measured. The allowance never relies on it."""
_MIN_SAMPLE_BYTES: Final = MIB
"""Smaller spills measure the disk's latency, not its rate."""
_DECAY: Final = 0.875
_RAMP_S: Final = 0.3
"""Pacing starts this many seconds of disk writes before the backlog's limit, or else halfway."""
_SLOWEST: Final = 0.25
"""The lowest paced rate, as a share of the disk's."""
_MAX_PAUSE_S: Final = 0.25


class Throttle:
    """An estimate of the disk's write rate, and the limits on producers that follow from it."""

    def __init__(self, max_unsynced_s: float) -> None:
        self._max_unsynced_s = max_unsynced_s
        self._sample_bytes = self._sample_s = 0.0
        self._owed_until = -inf
        self.bytes_per_s = _GUESSED_BYTES_PER_S
        self.allowance_bytes = inf if max_unsynced_s == inf else _MIN_ALLOWANCE_BYTES
        """The largest backlog that the disk can be trusted to sync within `max_unsynced`."""

    def note_sync(self, size_bytes: int, elapsed_s: float) -> None:
        if size_bytes >= _MIN_SAMPLE_BYTES:
            self._sample_bytes = self._sample_bytes * _DECAY + size_bytes
            self._sample_s *= _DECAY
            self.note_delay(elapsed_s)

    def note_delay(self, elapsed_s: float) -> None:
        """Count time for which the backlog had to wait, while the disk did other work."""
        if self._sample_bytes and elapsed_s:
            self._sample_s += elapsed_s
            self.bytes_per_s = self._sample_bytes / self._sample_s
            in_time_bytes = self.bytes_per_s * self._max_unsynced_s * _HEADROOM
            self.allowance_bytes = max(_MIN_ALLOWANCE_BYTES, in_time_bytes)

    def pause_s(self, size_bytes: int, backlog_bytes: int, room_bytes: int, now: float) -> float:
        """Return how long a connection that has just written `size_bytes` should wait.

        `room_bytes` is the largest backlog that the hot tier has room for.
        """
        limit_bytes = min(self.allowance_bytes, float(room_bytes))
        ramp_bytes = min(limit_bytes / 2, self.bytes_per_s * _RAMP_S)
        left_bytes = limit_bytes - backlog_bytes
        if left_bytes >= ramp_bytes:
            self._owed_until = now
            return 0.0
        # The rate equals the disk's with a third of the ramp left.
        speed = max(2 * left_bytes / (ramp_bytes - left_bytes), _SLOWEST)
        owed_s = max(self._owed_until - now, 0.0) + size_bytes / (speed * self.bytes_per_s)
        owed_s = min(owed_s, _MAX_PAUSE_S)
        self._owed_until = now + owed_s
        return owed_s
