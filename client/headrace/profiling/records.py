"""The records that a profile holds. Times are nanoseconds on the process's monotonic clock.

A *transfer* is a movement of data that the training thread starts and later waits for:

    started     launched                waited           ended
       |--stall--|--------slack-----------|-----stall------|

*Stall* is the time for which the thread is blocked, either starting the transfer or waiting for it.
*Slack* is the time in between, which it spends on other work.

A *span* is an interval of a stream's own work, on any thread. Spans explain waits for batches.
"""

from enum import StrEnum

import msgspec

FETCH = "stream fetch"
COPY = "host-to-device copy"
ALL_REDUCE = "all-reduce"
BROADCAST = "buffer broadcast"
UNFINISHED = "wait without a batch"
"""A wait ended by an idle timeout, an error or the epoch's end: a stall that moves no data."""


class PipelineStage(StrEnum):
    """The stages of a stream's pipeline, in the order that data passes through them."""

    PRODUCER = "await producer"
    READ = "read"
    DECODE = "decode"
    SHUFFLE = "shuffle"
    TRANSFORM = "transform"
    UPLOAD = "upload"


class Transfer(msgspec.Struct, array_like=True, gc=False, tag="t"):
    """One batch fetch, device copy or collective. The module's docstring shows its four times."""

    name: str
    started: int
    launched: int
    waited: int
    ended: int
    size_bytes: int
    step: int = 0
    """For a collective, the number of the backward pass it belongs to, the same on every rank."""
    through_loader: bool = False
    """For a fetch, whether the wait was on another loader, such as a DataLoader, not a stream."""

    @property
    def stall_ns(self) -> int:
        return self.launched - self.started + self.ended - self.waited

    @property
    def slack_ns(self) -> int:
        return self.waited - self.launched


class Span(msgspec.Struct, array_like=True, gc=False, tag="s"):
    """An interval of work in one stage of a stream's pipeline."""

    stage: PipelineStage
    started: int
    ended: int
    disk_ns: int = 0
    """For a read, the time that the broker spent on data that was not in its hot tier."""


class Totals(msgspec.Struct):
    """Sums over all the transfers of one name."""

    occurrences: int = 0
    stall_ns: int = 0
    slack_ns: int = 0
    size_bytes: int = 0


class Gpu(msgspec.Struct):
    name: str
    total_bytes: int
    peak_bytes: int


class RankProfile(msgspec.Struct):
    """One process's profile. `totals` cover all of it, while `records` are only the newest."""

    rank: int
    world_size: int
    host: str
    clock_ns: int
    """The offset that converts this rank's monotonic times to nanoseconds since the Unix epoch."""
    saved: int
    busy_from: int
    busy_until: int
    """The end of the last transfer. `busy_from` is the start of the first."""
    totals: dict[str, Totals]
    records: list[Transfer | Span]
    transport: str | None = None
    """How this process's streams reached the broker, or None if no stream ran in it."""
    link_bytes_per_s: float | None = None
    gpu: Gpu | None = None

    @property
    def elapsed_ns(self) -> int:
        return max(self.busy_until - self.busy_from, 1)

    def transfers(self, *names: str) -> list[Transfer]:
        """Return the transfers with any of these names, or all of them if none is given."""
        found = (record for record in self.records if isinstance(record, Transfer))
        return [each for each in found if not names or each.name in names]

    def spans(self) -> list[Span]:
        return [record for record in self.records if isinstance(record, Span)]

    def stall_share(self, *names: str) -> float:
        """Return the fraction of elapsed time stalled in the named transfers, or in all."""
        stall_ns = sum(t.stall_ns for kind, t in self.totals.items() if not names or kind in names)
        return min(stall_ns / self.elapsed_ns, 1.0)
