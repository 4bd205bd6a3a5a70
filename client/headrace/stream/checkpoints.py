"""Which rows a following stream must keep held, so that its trainer can resume."""

from collections import deque
from time import monotonic

from headrace.formats import feed


class Checkpoints:
    """The trainer's thread writes to this, and the thread that renews the hold reads it."""

    def __init__(self, slot: int, slots: int, delivered: feed.Snapshot) -> None:
        self.slot, self.slots = slot, slots
        self.delivered = delivered
        """The snapshot that a state would have if it were taken now."""
        self._taken: deque[tuple[feed.Snapshot, float]] = deque(maxlen=2)

    def note(self, snapshot: feed.Snapshot) -> None:
        """Hear that the trainer has taken or loaded a state."""
        self._taken.append((snapshot, monotonic()))

    def member(self, *, saving_s: float, expiry_s: float) -> feed.JobSlot:
        """Return this slot's place in its job.

        The last state is good for `expiry_s`. The one before it is good until the last has had
        `saving_s` to reach the trainer's disk.
        """
        needed, taken = [self.delivered], list(self._taken)
        age_s = monotonic() - taken[-1][1] if taken else 0
        if age_s < expiry_s:
            needed += [snapshot for snapshot, _ in (taken if age_s < saving_s else taken[-1:])]
        offsets = map(min, zip(*(snapshot.starts for snapshot in needed), strict=False))
        return feed.JobSlot(self.slot, self.slots, tuple(offsets))
