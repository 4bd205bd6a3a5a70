"""What a profile holds. Times are nanoseconds on the process's monotonic clock.

A *transfer* is what the training thread starts and later waits for:

    started     launched                waited           ended
       |--stall--|--------slack-----------|-----stall------|

A *span* is a stretch of a stream's own work, on any thread. Spans explain the waits for batches.
"""

from enum import StrEnum

import msgspec

FETCH = "stream fetch"
COPY = "host-to-device copy"
ALL_REDUCE = "all-reduce"
BROADCAST = "buffer broadcast"
UNFINISHED = "wait without a batch"
"""One that an idle timeout, an error or the end of an epoch ended. It stalls, but moves nothing."""


class PipelineStage(StrEnum):
    """In the order that data passes through them."""

    PRODUCER = "await producer"
    READ = "read"
    DECODE = "decode"
    SHUFFLE = "shuffle"
    TRANSFORM = "transform"
    UPLOAD = "upload"


class Transfer(msgspec.Struct, array_like=True, gc=False, tag="t"):
    name: str
    started: int
    launched: int
    waited: int
    ended: int
    size_bytes: int
    step: int = 0
    """Of a collective: which backward pass it leads up to, the same on every rank."""
    through_loader: bool = False
    """Of a fetch: whether something other than a stream was waited for."""

    @property
    def stall_ns(self) -> int:
        return self.launched - self.started + self.ended - self.waited

    @property
    def slack_ns(self) -> int:
        return self.waited - self.launched


class Span(msgspec.Struct, array_like=True, gc=False, tag="s"):
    stage: PipelineStage
    started: int
    ended: int
    disk_ns: int = 0
    """Of a read: how much of it the broker spent on data that was not in its hot tier."""


class Totals(msgspec.Struct):
    occurrences: int = 0
    stall_ns: int = 0
    slack_ns: int = 0
    size_bytes: int = 0


class Gpu(msgspec.Struct):
    name: str
    total_bytes: int
    peak_bytes: int


class Rank(msgspec.Struct):
    """One process's profile. The totals cover all of it, and the records only its end."""

    rank: int
    world_size: int
    host: str
    clock_ns: int
    """What to add to a time, to make it one since the Unix epoch."""
    saved: int
    busy_from: int
    busy_until: int
    """From the first transfer's start to the last one's end."""
    totals: dict[str, Totals]
    records: list[Transfer | Span]
    transport: str | None = None
    """That of its streams, or None if none ran in this process."""
    link_bytes_per_s: float | None = None
    gpu: Gpu | None = None

    @property
    def elapsed_ns(self) -> int:
        return max(self.busy_until - self.busy_from, 1)

    def transfers(self, *names: str) -> list[Transfer]:
        """Return those of some kinds, or of all."""
        found = (record for record in self.records if isinstance(record, Transfer))
        return [each for each in found if not names or each.name in names]

    def spans(self) -> list[Span]:
        return [record for record in self.records if isinstance(record, Span)]

    def stall_share(self, *names: str) -> float:
        stall_ns = sum(t.stall_ns for kind, t in self.totals.items() if not names or kind in names)
        return min(stall_ns / self.elapsed_ns, 1.0)
