"""Attributes stall time to its causes. Every result is a fraction of training time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from headrace.profiling.records import (
    ALL_REDUCE,
    BROADCAST,
    FETCH,
    UNFINISHED,
    PipelineStage,
    RankProfile,
)

DISK = "disk"
BATCHING = "batching"
LOADER = "loader"

_IN_ORDER_OF_BLAME = (*reversed(PipelineStage), LOADER, BATCHING)


def blame_fetches(rank: RankProfile) -> dict[str, float]:
    """Return the time that a rank lost to each stage, and to `DISK`, `BATCHING` or `LOADER`.

    Each instant of a wait for a batch is attributed to the busy pipeline stage nearest the trainer.
    That finds the bottleneck, which is busy all the time, while later stages starve and earlier
    ones soon fill their queues. If no stage is busy, the instant goes to `LOADER` for a wait on
    some other loader, and otherwise to `BATCHING`.
    """
    share, spans = rank.stall_share(FETCH, UNFINISHED), rank.spans()
    edges: list[tuple[int, int, str]] = []
    for wait in rank.transfers(FETCH, UNFINISHED):
        unexplained = LOADER if wait.through_loader else BATCHING
        edges += [(wait.waited, 1, unexplained), (wait.ended, -1, unexplained)]
    for span in spans:
        edges += [(span.started, 1, span.stage), (span.ended, -1, span.stage)]
    busy: Counter[str] = Counter()
    blamed: defaultdict[str, float] = defaultdict(float)
    last = 0
    for now, change, name in sorted(edges):
        if busy[BATCHING] > 0 or busy[LOADER] > 0:
            blamed[next(name for name in _IN_ORDER_OF_BLAME if busy[name] > 0)] += now - last
        busy[name] += change
        last = now
    if read_ns := sum(s.ended - s.started for s in spans if s.stage == PipelineStage.READ):
        blamed[DISK] = blamed[PipelineStage.READ] * min(sum(s.disk_ns for s in spans) / read_ns, 1)
        blamed[PipelineStage.READ] -= blamed[DISK]
    total = sum(blamed.values())
    return {name: share * part / total for name, part in blamed.items()} if total else {}


class AllReduceCost(NamedTuple):
    """The time lost to gradient all-reduces, split into communication and stragglers."""

    exchange: float
    """The cost of communication itself: what even the last rank to arrive had to wait."""
    lateness: dict[int, float]
    """By rank, the time that the other ranks lost waiting for that rank."""


def blame_all_reduces(ranks: Sequence[RankProfile]) -> AllReduceCost:
    """Split the stalls in collectives into communication and waiting for late ranks.

    The rank that waits least in a step is the one that arrived last, so no common clock is needed.
    """
    ranks = [rank for rank in ranks if ALL_REDUCE in rank.totals]
    stalls: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for rank in ranks:
        for transfer in rank.transfers(ALL_REDUCE, BROADCAST):
            stalls[transfer.step][rank.rank] += transfer.stall_ns
    exchange_ns = total_ns = 0
    late_ns: Counter[int] = Counter()
    for step in (step for step in stalls.values() if len(step) == len(ranks)):
        last, least_ns = step.most_common()[-1]
        exchange_ns += least_ns * len(step)
        late_ns[last] += step.total() - least_ns * len(step)
        total_ns += step.total()
    share = fmean(rank.stall_share(ALL_REDUCE, BROADCAST) for rank in ranks) if ranks else 0
    if not total_ns or len(ranks) == 1:
        return AllReduceCost(share, {})
    # A late rank does not wait for itself, so average its cost over the other ranks only.
    scale = share / total_ns * len(ranks) / (len(ranks) - 1)
    lateness = {rank: min(ns * scale, 1) for rank, ns in late_ns.items()}
    return AllReduceCost(share * exchange_ns / total_ns, lateness)
