"""What the profiler costs a trainer. Short turns with it and without alternate, to cancel noise."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

import headrace
from headrace_bench.loader.case import Place
from headrace_bench.processes import in_processes
from headrace_bench.share.workloads import WORKLOADS, Learner

_BATCH_SIZE = 256
"""Small, since the shorter a step, the more the profiler weighs."""
_STEPS_PER_TURN = 8


@dataclass(frozen=True)
class Overhead:
    ranks: int
    step_ms: float
    share: float


def measure_overhead(place: Place, ranks: int, pairs: int) -> Overhead:
    meeting = place.folder / f"meeting-{ranks}"
    results, _ = in_processes(_turns, [(place, n, ranks, pairs, meeting) for n in range(ranks)])
    return results[0]


def _turns(place: Place, rank: int, ranks: int, pairs: int, meeting: Path) -> Overhead:
    models = [WORKLOADS["clicks"].model() for _ in range(2)]
    trace = place.folder / f"overhead-{rank}.json"
    if ranks > 1:
        torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=ranks)
        models = list(map(torch.nn.parallel.DistributedDataParallel, models))
        headrace.profile(trace).attach(models[True])
    learners = list(map(Learner, models))
    stream = headrace.Stream(place.address, place.topic, batch_size=_BATCH_SIZE, format="torch")
    source = (batch for _ in range(pairs) for batch in stream)
    times: tuple[list[float], list[float]] = ([], [])
    for pair in range(pairs):
        for profiled in (pair % 2, 1 - pair % 2):
            with ExitStack() as stack:
                if profiled:
                    stack.enter_context(headrace.profile(trace))
                for batch in islice(source, 2):  # The other model has had the caches.
                    learners[profiled].step(batch)
                started = time.perf_counter()
                for batch in islice(source, _STEPS_PER_TURN):
                    learners[profiled].step(batch)
                times[profiled].append(time.perf_counter() - started)
    ratio = statistics.median(on / off for off, on in zip(*times, strict=True))
    return Overhead(ranks, 1000 * statistics.median(times[False]) / _STEPS_PER_TURN, ratio - 1)
