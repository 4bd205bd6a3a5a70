"""A partition's settings, in the form that the log works with."""

from dataclasses import dataclass, field

from headrace.units import MIB
from headrace_broker.tiers.pool import EvictionPolicy

UNLIMITED = -1
NEVER = 2**63 - 1
_MIN_LOCAL_ROLL_MS = 600_000
"""The least roll interval that local retention can cause. Without it, a local retention of zero
would upload an object for every few records."""


@dataclass(frozen=True, slots=True)
class LogConfig:
    """The topic settings that the log uses, parsed by `metadata/topic_config.py`."""

    max_message_bytes: int
    segment_bytes: int
    segment_ms: int
    retention_bytes: int = UNLIMITED
    retention_ms: int = UNLIMITED
    acks_hot: bool = True
    """Whether a write may be acknowledged from the hot tier, before it is synced to disk."""
    hot_policy: EvictionPolicy = EvictionPolicy.CACHE
    append_time: bool = False
    max_past_ms: int = NEVER
    max_future_ms: int = 3_600_000
    """How far ahead of the clock a timestamp may be. A timestamp far in the future would keep its
    segment, and all later ones, from expiring."""
    compact: bool = False
    delete_retention_ms: int = 86_400_000
    min_compaction_lag_ms: int = 0
    max_compaction_lag_ms: int = NEVER
    min_dirty_ratio: float = 0.5
    is_remote: bool = False
    """Whether sealed segments belong in object storage."""
    uploads: bool = True
    """False if `remote.log.copy.disable` is set: no more segments are uploaded."""
    local_retention_bytes: int = UNLIMITED
    local_retention_ms: int = UNLIMITED

    roll_bytes: int = field(init=False)
    roll_ms: int = field(init=False)
    """When a segment rolls: sooner under a tight retention, which deletes only whole segments."""
    allows_fast_validation: bool = field(init=False)
    """Whether validation can skip the rarer rules: keys for a compacted topic, log append time, and
    a limit on a timestamp's age."""

    def __post_init__(self) -> None:
        # These are not cached on first use, which could happen while a thread is pickling the
        # config for a compaction pass.
        has_rare_rules = self.compact or self.append_time or self.max_past_ms != NEVER
        object.__setattr__(self, "roll_bytes", self._roll_bytes())
        object.__setattr__(self, "roll_ms", self._roll_ms())
        object.__setattr__(self, "allows_fast_validation", not has_rare_rules)

    def _roll_bytes(self) -> int:
        limits = {self.retention_bytes, self.local_retention_bytes} - {UNLIMITED}
        return min([self.segment_bytes, *(max(limit // 4, MIB) for limit in limits)])

    def _roll_ms(self) -> int:
        retention_ms = NEVER if self.retention_ms == UNLIMITED else self.retention_ms
        lag_ms = self.max_compaction_lag_ms if self.compact else NEVER
        local_ms = NEVER if self.local_retention_ms == UNLIMITED else self.local_retention_ms
        return min(self.segment_ms, retention_ms, lag_ms, max(local_ms, _MIN_LOCAL_ROLL_MS))
