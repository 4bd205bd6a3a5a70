"""Converts a rank's records to Chrome trace events, in whole microseconds.

Slices on one track must nest, so overlapping records are put on separate tracks. A transfer becomes
two slices, its start and its wait, joined by a flow arrow.
"""

from collections.abc import Iterator
from typing import Any

from headrace.profiling.records import RankProfile, Span, Transfer

Event = dict[str, Any]

_NUDGE_US = 2
"""How far a slice may be delayed to reuse a track. Padding slices to 1 us causes such overlaps."""
_IDS_PER_RANK = 1_000_000


class _Lanes:
    """An allocator of tracks (trace thread ids), such that the records on each do not overlap."""

    def __init__(self, pid: int) -> None:
        self.names: list[Event] = []
        self._pid = pid
        self._lanes: dict[str, list[int]] = {}
        self.free_at: dict[int, int] = {}

    def find(self, name: str, at_us: int) -> tuple[int, int]:
        """Return a track of this name that is free at about `at_us`, and the start time to use."""
        lanes = self._lanes.setdefault(name, [])
        for track in lanes:
            if self.free_at[track] <= at_us + _NUDGE_US:
                return track, max(at_us, self.free_at[track])
        lanes.append(track := self._pid * _IDS_PER_RANK // 100 + len(self.names) + 1)
        where = {"pid": self._pid, "tid": track}
        self.names.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
        return track, at_us


def events_of(rank: RankProfile) -> Iterator[Event]:
    pid = rank.rank + 1  # Viewers treat process 0 as the kernel's idle task.
    title = f"rank {rank.rank} on {rank.host}, {rank.gpu.name if rank.gpu else 'CPU'}"
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": title}}
    lanes = _Lanes(pid)
    for number, record in enumerate(sorted(rank.records, key=lambda record: record.started)):
        if isinstance(record, Transfer):
            yield from _transfer(record, rank.clock_ns, lanes, pid, pid * _IDS_PER_RANK + number)
        else:
            yield _span(record, rank.clock_ns, lanes, pid)
    yield from lanes.names


def _transfer(record: Transfer, clock_ns: int, lanes: _Lanes, pid: int, id: int) -> list[Event]:
    track, started = lanes.find(record.name, (record.started + clock_ns) // 1000)
    launched = max((record.launched + clock_ns) // 1000, started + 1)
    waited = max((record.waited + clock_ns) // 1000, launched)
    ended = lanes.free_at[track] = max((record.ended + clock_ns) // 1000, waited + 1)
    where = {"cat": record.name, "pid": pid, "tid": track}
    facts = {
        "size_bytes": record.size_bytes,
        "stall_ms": record.stall_ns / 1e6,
        "slack_ms": record.slack_ns / 1e6,
    }
    return [
        {"ph": "X", "name": "start", **where, "ts": started, "dur": launched - started},
        {"ph": "s", "name": record.name, **where, "ts": started, "id": id},
        {"ph": "X", "name": "wait", **where, "ts": waited, "dur": ended - waited, "args": facts},
        {"ph": "f", "name": record.name, **where, "ts": waited, "id": id, "bp": "e"},
    ]


def _span(record: Span, clock_ns: int, lanes: _Lanes, pid: int) -> Event:
    track, started = lanes.find(record.stage, (record.started + clock_ns) // 1000)
    ended = lanes.free_at[track] = max((record.ended + clock_ns) // 1000, started + 1)
    event = {"ph": "X", "name": record.stage, "cat": "stream", "pid": pid, "tid": track}
    facts = {"disk_ms": record.disk_ns / 1e6} if record.disk_ns else {}
    return event | {"ts": started, "dur": ended - started, "args": facts}
