"""A partition's settings, in the form that the log works with."""

from dataclasses import dataclass
from functools import cached_property

from headrace.units import MIB
from headrace_broker.tiers.pool import EvictionPolicy

UNLIMITED = -1
NEVER = 2**63 - 1
_MIN_LOCAL_ROLL_MS = 600_000
"""So that keeping nothing on disk does not make an object of every few records."""


@dataclass(frozen=True)
class LogConfig:
    max_message_bytes: int
    segment_bytes: int
    segment_ms: int
    retention_bytes: int = UNLIMITED
    retention_ms: int = UNLIMITED
    acks_hot: bool = True
    hot_policy: EvictionPolicy = EvictionPolicy.CACHE
    append_time: bool = False
    max_past_ms: int = NEVER
    max_future_ms: int = 3_600_000
    """A later timestamp would keep its segment, and all after it, from expiring."""
    compact: bool = False
    delete_retention_ms: int = 86_400_000
    min_compaction_lag_ms: int = 0
    max_compaction_lag_ms: int = NEVER
    min_dirty_ratio: float = 0.5
    is_remote: bool = False
    """Whether its sealed segments belong in object storage."""
    uploads: bool = True
    local_retention_bytes: int = UNLIMITED
    local_retention_ms: int = UNLIMITED

    # Only whole segments are deleted, so a tight retention needs short ones to mean anything.

    @cached_property
    def roll_bytes(self) -> int:
        limits = {self.retention_bytes, self.local_retention_bytes} - {UNLIMITED}
        return min([self.segment_bytes, *(max(limit // 4, MIB) for limit in limits)])

    @cached_property
    def roll_ms(self) -> int:
        retention_ms = NEVER if self.retention_ms == UNLIMITED else self.retention_ms
        lag_ms = self.max_compaction_lag_ms if self.compact else NEVER
        local_ms = NEVER if self.local_retention_ms == UNLIMITED else self.local_retention_ms
        return min(self.segment_ms, retention_ms, lag_ms, max(local_ms, _MIN_LOCAL_ROLL_MS))

    @cached_property
    def is_usual(self) -> bool:
        """Whether a batch needs none of the rarer checks."""
        return not (self.compact or self.append_time) and self.max_past_ms == NEVER
