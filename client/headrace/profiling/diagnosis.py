"""Turns a profile into a diagnosis in plain words, with advice."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from headrace.gpu.packing import HEADROOM_BYTES
from headrace.profiling.blame import BATCHING, DISK, LOADER, blame_all_reduces, blame_fetches
from headrace.profiling.records import ALL_REDUCE, COPY, PipelineStage, RankProfile

COMPUTE_BOUND_BELOW = 0.1
"""A job is compute-bound if every rank stalls for less than this fraction of training time."""
_MAX_TRAINERS = 16
_ONE_STRAGGLER_FROM = 2 / 3
_LOCAL_READ = "local read"


class _Finding(NamedTuple):
    cause: str
    waits_for: str
    advice: str


_TITLES = {
    "producer": "Waiting on the producer",
    "tier": "Waiting on a slower tier",
    "bandwidth": "Waiting on bandwidth",
    "decoding": "Waiting on decoding",
    "straggler": "Waiting on a straggler",
    "loader": "Waiting on a loader",
}
_FINDINGS = {
    PipelineStage.PRODUCER: _Finding(
        "producer",
        "rows that have not been written yet",
        "Write faster or from more producers, or train on the rows that exist, without follow.",
    ),
    DISK: _Finding(
        "tier",
        "data that the broker has to read from disk",
        "Give the broker a --hot-size of twice the data, or a faster disk.",
    ),
    PipelineStage.READ: _Finding(
        "bandwidth",
        "data to cross the network",
        "Read fewer columns, filter at the broker, or train on the broker's host.",
    ),
    _LOCAL_READ: _Finding(
        "bandwidth",
        "the broker to check and hand over blocks",
        "Write larger blocks, and leave the broker a core of its own.",
    ),
    PipelineStage.DECODE: _Finding(
        "decoding",
        "records to be decoded and filtered",
        "Write the topic as tables, with send_table, and read fewer columns.",
    ),
    PipelineStage.SHUFFLE: _Finding(
        "decoding",
        "rows to be converted and shuffled",
        "Read fewer columns, text above all, or lower shuffle_memory.",
    ),
    PipelineStage.TRANSFORM: _Finding(
        "decoding",
        "the stream's transform",
        "Raise transform_threads, or store the data as the transform leaves it.",
    ),
    BATCHING: _Finding(
        "decoding",
        "rows to be converted and cut into batches",
        "Use larger batches, and read fewer columns, text above all.",
    ),
    PipelineStage.UPLOAD: _Finding(
        "bandwidth",
        "batches to be copied to the device",
        "Send narrow types such as uint8, and widen them on the device.",
    ),
    ALL_REDUCE: _Finding(
        "bandwidth",
        "gradients to be exchanged",
        "Use larger batches, accumulate steps under no_sync, compress gradients, or use a faster "
        "link.",
    ),
    LOADER: _Finding(
        "loader",
        "a loader whose work is out of sight, such as a DataLoader's workers or collate_fn",
        "Profile a bare Stream, with transform= for that work, to see which stage it is.",
    ),
}


@dataclass(frozen=True)
class Diagnosis:
    """The main cause of a job's stalls, and what to do about it."""

    cause: str
    """`compute`, or a key of `shares`."""
    summary: str
    advice: str
    straggler_rank: int | None
    shares: dict[str, float]
    """The fraction of training time lost to each cause."""


@dataclass(frozen=True)
class Fit:
    """An estimate of how many trainers like the profiled one could share a GPU."""

    trainers: int
    summary: str


def stall_share(ranks: Sequence[RankProfile]) -> float:
    return fmean(rank.stall_share() for rank in ranks)


def diagnose(ranks: Sequence[RankProfile]) -> Diagnosis:
    own = {rank.rank: _own_waits(rank) for rank in ranks}
    gradients = blame_all_reduces(ranks)
    waits = {key: fmean(each.get(key, 0) for each in own.values()) for key in _FINDINGS}
    waits[ALL_REDUCE] = gradients.exchange
    shares: defaultdict[str, float] = defaultdict(float)
    for key, share in waits.items():
        shares[_FINDINGS[key].cause] += share
    shares["straggler"] = min(sum(gradients.lateness.values()), 1)
    found = {cause: share for cause, share in shares.items() if share}
    cause = max(shares, key=shares.__getitem__)
    if (stalled := max(rank.stall_share() for rank in ranks)) < COMPUTE_BOUND_BELOW:
        summary = f"Compute-bound: transfers stall at most {stalled:.1%} of the time."
        advice = "Nothing here is worth tuning; speed must come from the model or the device."
        return Diagnosis("compute", summary, advice, None, found)
    if cause == "straggler":
        return _straggler(ranks, gradients.lateness, own, found)
    key = max((key for key in waits if _FINDINGS[key].cause == cause), key=waits.__getitem__)
    _, waits_for, advice = _FINDINGS[key]
    if key == ALL_REDUCE and sum(ALL_REDUCE in r.totals for r in ranks) < ranks[0].world_size:
        advice += " A straggler would look the same: give every rank's trace to rule one out."
    summary = f"{_TITLES[cause]} for {shares[cause]:.0%} of the time, above all for {waits_for}."
    return Diagnosis(cause, summary, advice, None, found)


def _own_waits(rank: RankProfile) -> dict[str, float]:
    """Return the fractions of time that a rank waited for its own data, by `_FINDINGS` key."""
    waits = blame_fetches(rank)
    if rank.transport == "local":
        waits[_LOCAL_READ] = waits.pop(PipelineStage.READ, 0)
    waits[PipelineStage.UPLOAD] = waits.get(PipelineStage.UPLOAD, 0) + rank.stall_share(COPY)
    return waits


def _straggler(
    ranks: Sequence[RankProfile],
    lateness: Mapping[int, float],
    own: Mapping[int, Mapping[str, float]],
    shares: dict[str, float],
) -> Diagnosis:
    worst = max(lateness, key=lateness.__getitem__)
    part = lateness[worst] / sum(lateness.values())
    host = next(rank.host for rank in ranks if rank.rank == worst)
    lost = f"{_TITLES['straggler']} for {shares['straggler']:.0%} of the time"
    if part < _ONE_STRAGGLER_FROM:
        summary = f"{lost}. Ranks take turns; rank {worst} causes the most, {part:.0%} of it."
        advice = "Even out the work per step, and give every rank cores of its own."
        return Diagnosis("straggler", summary, advice, worst, shares)
    summary = f"{lost}: rank {worst}, on {host}, is the last to each step."
    waits = own[worst]
    if sum(waits.values()) < lateness[worst] / 2:
        advice = "It has its data in time, so look at its device, its CPU and any extra work."
    else:
        finding = _FINDINGS[max(waits, key=waits.__getitem__)]
        advice = f"That rank waits for {finding.waits_for}. {finding.advice}"
    return Diagnosis("straggler", summary, advice, worst, shares)


def fit(ranks: Sequence[RankProfile]) -> Fit:
    """Estimate how many such trainers fit one GPU, by busy time and, if known, by memory."""
    busy = 1 - stall_share(ranks)
    # Allow the GPU to be oversubscribed by 5%, since that last trainer is still worth running.
    trainers = max(1, int(1.05 / max(busy, 1 / _MAX_TRAINERS)))
    reason = f"each is busy {busy:.0%} of the time"
    gpus = [rank.gpu for rank in ranks if rank.gpu]
    by_memory = min((g.total_bytes // (g.peak_bytes + HEADROOM_BYTES) for g in gpus), default=None)
    if by_memory is not None and by_memory < trainers:
        trainers, reason = max(by_memory, 1), f"{reason}, but memory allows no more"
    basis = f"on {gpus[0].name}" if gpus else "an estimate from a CPU run: no GPU was seen in use"
    count = "1 such trainer" if trainers == 1 else f"{trainers} such trainers"
    return Fit(trainers, f"{count} would fit one GPU: {reason} ({basis}).")
