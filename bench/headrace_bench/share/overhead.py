"""What the profiler costs a trainer. Short runs with and without it alternate, to cancel noise."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

import headrace
from headrace_bench.loader.case import DatasetLocation
from headrace_bench.processes import in_processes
from headrace_bench.share.devices import CPU, GPU
from headrace_bench.share.workloads import WORKLOADS, Learner

_BATCH_SIZE = 256
"""A small batch is the hard case: the shorter a step, the larger the profiler's share of it."""
_STEPS_PER_TURN = 8


class Setup(NamedTuple):
    device: str
    backend: str | None = None
    """The process group's backend if the model is wrapped in DDP, or None."""
    ranks: int = 1


ON_CPU = (Setup(CPU), Setup(CPU, "gloo", 2))
ON_GPU = (Setup(GPU), Setup(GPU, "nccl"))


@dataclass(frozen=True)
class Overhead:
    """A step's time without the profiler, and the fraction (`share`) that the profiler adds."""

    device: str
    backend: str | None
    ranks: int
    step_ms: float
    share: float


def measure_overhead(place: DatasetLocation, setup: Setup, pairs: int) -> Overhead:
    meeting = place.folder / f"meeting-{setup.backend}"
    jobs = [(place, setup, rank, pairs, meeting) for rank in range(setup.ranks)]
    return in_processes(_turns, jobs)[0][0]


def _turns(place: DatasetLocation, setup: Setup, rank: int, pairs: int, meeting: Path) -> Overhead:
    on_gpu = setup.device == GPU
    device, drain = ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", lambda: None)
    models = [WORKLOADS["clicks"].model().to(device) for _ in range(2)]
    trace = place.folder / f"overhead-{rank}.json"
    if setup.backend:
        torch.distributed.init_process_group(
            setup.backend, meeting.as_uri(), rank=rank, world_size=setup.ranks
        )
        models = list(map(torch.nn.parallel.DistributedDataParallel, models))
        headrace.profile(trace).attach(models[True])
    learners = [Learner(model, device) for model in models]
    stream = headrace.Stream(
        place.address,
        place.topic,
        batch_size=_BATCH_SIZE,
        format="torch",
        device=device if on_gpu else None,
    )
    source = (batch for _ in range(pairs) for batch in stream)
    times: tuple[list[float], list[float]] = ([], [])
    for pair in range(pairs):
        for profiled in (pair % 2, 1 - pair % 2):
            with ExitStack() as stack:
                if profiled:
                    stack.enter_context(headrace.profile(trace))
                for batch in islice(source, 2):  # Warm the caches, which the other model last used.
                    learners[profiled].step(batch)
                drain()
                started = time.perf_counter()
                for batch in islice(source, _STEPS_PER_TURN):
                    learners[profiled].step(batch)
                drain()
                times[profiled].append(time.perf_counter() - started)
    ratio = statistics.median(on / off for off, on in zip(*times, strict=True))
    return Overhead(*setup, 1000 * statistics.median(times[False]) / _STEPS_PER_TURN, ratio - 1)
