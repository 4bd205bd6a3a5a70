"""When a segment ends, and when it may be deleted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from headrace.units import MIB
from headrace_broker.log.segment import Segment

UNLIMITED = -1


@dataclass(frozen=True)
class LogConfig:
    max_message_bytes: int
    segment_bytes: int
    segment_ms: int
    retention_bytes: int = UNLIMITED
    retention_ms: int = UNLIMITED

    # Only whole segments are deleted, so a tight retention needs short ones to mean anything.

    @cached_property
    def roll_bytes(self) -> int:
        if self.retention_bytes == UNLIMITED:
            return self.segment_bytes
        return min(self.segment_bytes, max(self.retention_bytes // 4, MIB))

    @property
    def roll_ms(self) -> int:
        if self.retention_ms == UNLIMITED:
            return self.segment_ms
        return min(self.segment_ms, self.retention_ms)


def should_roll(active: Segment, config: LogConfig, *, now_ms: int) -> bool:
    aged = now_ms - active.changed_ms >= config.roll_ms
    return active.summary.size_bytes > 0 and (aged or _expired(active, config, now_ms))


def deletable(
    segments: Sequence[Segment], config: LogConfig, *, now_ms: int, held_offset: int | None
) -> int:
    """Return how many of the oldest segments may go. As in Kafka, `retention_bytes` is a floor."""
    left_bytes = sum(segment.summary.size_bytes for segment in segments)
    for count, segment in enumerate(segments[:-1]):
        size_bytes = segment.summary.size_bytes
        left_bytes -= size_bytes
        surplus = UNLIMITED != config.retention_bytes <= left_bytes
        # A log must not start beyond what a power cut would leave of it.
        durable = segment.channel.spilled_bytes == size_bytes
        held = held_offset is not None and segment.summary.end_offset > held_offset
        if held or not durable or not (surplus or _expired(segment, config, now_ms)):
            return count
    return len(segments) - 1


def _expired(segment: Segment, config: LogConfig, now_ms: int) -> bool:
    newest_ms = segment.summary.max_timestamp
    if newest_ms <= 0:
        newest_ms = segment.changed_ms
    return UNLIMITED != config.retention_ms < now_ms - newest_ms
