"""One trainer, in a process of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NamedTuple

import headrace
from headrace.profiling import trace_file
from headrace.profiling.records import FETCH
from headrace_bench.loader.case import DatasetLocation, LoaderCase
from headrace_bench.loader.data import Columns
from headrace_bench.loader.kafka_consumer import KafkaConsumer
from headrace_bench.share.devices import GPU, Choice, Use
from headrace_bench.share.workloads import WORKLOADS

STREAM, CONSUMER = "Stream", "Kafka consumer"
_WARM_UP_STEPS = 5
_GPU_WARM_UP_STEPS = 200
"""Enough to pass an epoch's short last batch: CUDA loads kernels for each shape on first use."""


class TrainerOutcome(NamedTuple):
    samples_per_s: float
    stall_share: float
    use: Use


def batches(
    feed: str, place: DatasetLocation, batch_size: int, *, on_gpu: bool = False
) -> Iterator[Columns]:
    """Yield shuffled epochs, without end."""
    if feed == CONSUMER:
        consumer = KafkaConsumer(place, LoaderCase(batch_size=batch_size))
        for epoch in count():
            yield from consumer.epoch(epoch)
    stream = headrace.Stream(
        place.address,
        place.topic,
        batch_size=batch_size,
        shuffle=True,
        format="torch",
        device="cuda" if on_gpu else None,
    )
    for epoch in count():
        stream.set_epoch(epoch)
        yield from stream


def train(
    model: str,
    feed: str,
    place: DatasetLocation,
    choice: Choice,
    start: Barrier,
    seconds: float,
    trace: Path,
) -> TrainerOutcome:
    """Warm up, wait for the other trainers at `start`, and then train under the profiler."""
    workload = WORKLOADS[model]
    device = choice.open(workload)
    on_gpu = choice.kind == GPU
    source = batches(feed, place, workload.batch_size, on_gpu=on_gpu)
    for batch in islice(source, _GPU_WARM_UP_STEPS if on_gpu else _WARM_UP_STEPS):
        device.step(batch)
    start.wait()
    samples = 0
    with headrace.profile(trace) as profile:
        started = time.perf_counter()
        with contextmanager(device.measure)() as use:
            for batch in profile.watch(source):
                device.step(batch)
                samples += len(batch["label"])
                if time.perf_counter() - started >= seconds:
                    break
        elapsed_s = time.perf_counter() - started
    [rank] = trace_file.load([trace])
    return TrainerOutcome(samples / elapsed_s, rank.totals[FETCH].stall_ns / 1e9 / elapsed_s, use)
