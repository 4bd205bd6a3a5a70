"""The *backlog*: the appended bytes that are not yet durable, and the spill rounds that they await.

Appends join the newest round. That round is *cut* when the migrator takes it, or when it has grown
large, and later appends begin another. Rounds are spilled in order. So even under a long backlog
the oldest writes become durable first, and their age can be bounded.

A volatile hot tier promises to lose at most the last `max_unsynced` of writes. Two rules keep that
promise, and `throttle.py` slows producers so that neither normally has to act:

1. No write is accepted while the oldest unsynced write is that old. This holds even if the disk
   hangs.
2. No write is accepted while the backlog exceeds the *allowance*: three quarters of what the disk
   has lately synced in that time, and at least 4 MiB. So accepted writes reach the disk in time.

The internal topics may exceed the allowance a little, so that commits go on while producers are
throttled.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Final, Generic, TypeVar

from headrace.units import KIB, MIB
from headrace_broker.clock import current_clock
from headrace_broker.tiers.throttle import Throttle

Channel = TypeVar("Channel")

_RESERVE_BYTES: Final = MIB
"""How much the internal topics may add beyond the allowance in each spill round."""
_URGENT_BYTES: Final = 16 * MIB
"""A round of this size starts at once, and not after the migrator's usual delay."""
_URGENT_BYTES_PER_CHANNEL: Final = 128 * KIB
"""Unless it is full, an urgent round also has this much per channel, as each has a fixed cost."""
_MAX_ROUND_BYTES: Final = 256 * MIB


class Round(Generic[Channel]):
    """Consecutive appends, which one pass of the migrator makes durable."""

    def __init__(self) -> None:
        self.ends: dict[Channel, int] = {}
        """By channel, in the order of their first appends, the position that the round reaches."""
        self.size_bytes = 0
        self.began_at = inf
        self.is_urgent = False
        self.callbacks: list[Callable[[], None]] = []


class Backlog(Generic[Channel]):
    """The queue of spill rounds, and the admission of appends to it."""

    def __init__(self, max_unsynced_s: float | None, pool_bytes: int) -> None:
        self.size_bytes = 0
        self.uncopied_bytes = 0
        """How many durable bytes are only in the journal, and so still need their hot blocks."""
        self.room_bytes = inf
        """How large producers may make the backlog, given the disk's free space."""
        self.is_full = False
        """Whether producers get a disk-full error. Until then they wait while space is freed."""
        self.failure: OSError | None = None
        """The error of the latest write to disk, or None if that write succeeded."""
        self.waits = 0
        """A count of `when_durable` calls. Callers compare it to see if an append needs a sync."""
        self.appended_at = 0.0
        """When the latest round's first append came."""
        self.has_work = asyncio.Event()
        self.is_urgent = asyncio.Event()
        self._max_age_s = inf if max_unsynced_s is None else max_unsynced_s
        self.throttle = Throttle(self._max_age_s)
        self._pool_bytes = pool_bytes
        self._now = current_clock().monotonic
        self._cut: deque[Round[Channel]] = deque()
        """The rounds that take no more appends, oldest first. The first may be under way."""
        self._newest: Round[Channel] = Round()
        self._urgent_bytes = min(_URGENT_BYTES, pool_bytes // 8)
        self._deadline = inf
        self._reserve_left_bytes = _RESERVE_BYTES

    def admits(self) -> bool:
        return self.size_bytes < self.throttle.allowance_bytes and self._is_in_time()

    def _is_in_time(self) -> bool:
        return self.failure is None and self._now() < self._deadline

    def spend_reserve(self, size_bytes: int) -> bool:
        """Admit an internal topic's write beyond the allowance, but never past the deadline."""
        if size_bytes > self._reserve_left_bytes or not self._is_in_time():
            return False
        self._reserve_left_bytes -= size_bytes
        return True

    def pause_s(self, size_bytes: int) -> float:
        """Return how long a producer that has just written `size_bytes` should wait."""
        if self.size_bytes < self._urgent_bytes // 4:
            return 0.0
        room_bytes = self._pool_bytes * 3 // 4 - self.uncopied_bytes
        return self.throttle.pause_s(size_bytes, self.size_bytes, room_bytes, self._now())

    def appended(self, channel: Channel, end_position: int, size_bytes: int) -> None:
        newest = self._newest
        if not newest.ends:
            newest.began_at = self.appended_at = self._now()
            self._deadline = min(self._deadline, newest.began_at + self._max_age_s)
            self.has_work.set()
        newest.ends[channel] = end_position
        newest.size_bytes += size_bytes
        self.size_bytes += size_bytes
        if newest.size_bytes >= self._urgent_bytes:
            most_bytes = min(self._pool_bytes // 4, _MAX_ROUND_BYTES)
            is_full = newest.size_bytes >= min(self.throttle.allowance_bytes / 4, float(most_bytes))
            is_dense = newest.size_bytes >= len(newest.ends) * _URGENT_BYTES_PER_CHANNEL
            if not newest.is_urgent and (is_full or is_dense):
                newest.is_urgent = True
                self.is_urgent.set()
            if is_full:
                self._cut_newest()

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back once all that is appended by now is durable. Callbacks keep their order."""
        self.waits += 1
        if not self._newest.callbacks:
            self.has_work.set()
            self.is_urgent.set()
        self._newest.callbacks.append(callback)

    def _cut_newest(self) -> None:
        self._cut.append(self._newest)
        self._newest = Round()

    def begin_round(self) -> Round[Channel]:
        """Return the oldest round, which takes no more appends. Call `end_round` afterwards."""
        if not self._cut:
            self._cut_newest()
        newest = self._newest
        if len(self._cut) == 1 and not (newest.callbacks or newest.is_urgent):
            self.is_urgent.clear()
            if not newest.ends:
                self.has_work.clear()
        self._reserve_left_bytes = _RESERVE_BYTES
        return self._cut[0]

    def synced(self, size_bytes: int, *, elapsed_s: float) -> None:
        """Take bytes of the round that is under way off the backlog."""
        self._cut[0].size_bytes -= size_bytes
        self.size_bytes -= size_bytes
        self.throttle.note_sync(size_bytes, elapsed_s)

    def end_round(self) -> None:
        # Any bytes that remain were not written because their channels were dropped.
        self.size_bytes -= self._cut.popleft().size_bytes
        self._deadline = (self._cut[0] if self._cut else self._newest).began_at + self._max_age_s
