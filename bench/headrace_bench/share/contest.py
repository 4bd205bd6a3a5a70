"""The cases of `headrace bench share`: each model, device and feed, with 1, 2 and 4 trainers.

A *feed* is how a trainer gets its batches: from a `Stream`, or from a plain Kafka consumer.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

import headrace
from headrace.units import GIB, MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.loader.case import DatasetLocation
from headrace_bench.loader.kafka_consumer import KafkaConsumer
from headrace_bench.machine import Machine, describe_machine
from headrace_bench.processes import CONTEXT, in_processes
from headrace_bench.share.devices import CPU, GPU, SIMULATED, Choice
from headrace_bench.share.memory import data_memory_bytes
from headrace_bench.share.overhead import ON_CPU, ON_GPU, Overhead, measure_overhead
from headrace_bench.share.trainer import CONSUMER, STREAM, TrainerOutcome, train
from headrace_bench.share.workloads import WORKLOADS

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])  # An optimizer imports the latter.

TRAINERS = (1, 2, 4)
LONE_UTILISATION = 0.35
"""The utilisation that the simulated device is calibrated to, under one Kafka-fed trainer."""


class SharePlan(NamedTuple):
    seconds: float
    repeats: int
    overhead_pairs: int
    shared_bytes: int


FULL = SharePlan(seconds=2.0, repeats=3, overhead_pairs=200, shared_bytes=256 * MIB)
QUICK = SharePlan(seconds=0.5, repeats=1, overhead_pairs=10, shared_bytes=64 * MIB)


@dataclass(frozen=True)
class ShareRow:
    """The measurements of one case."""

    model: str
    device: str
    feed: str
    trainers: int
    samples_per_s: float
    gain: float
    """The total throughput, as a multiple of that of one trainer with a Kafka consumer."""
    slowdowns: list[float]
    """For each trainer, how many times slower it was than a lone trainer with the same feed."""
    utilisation: float | None
    host_memory_mb: float
    device_memory_mb: float | None
    stall_share: float
    cost_per_million: float
    loss: float | None


@dataclass(frozen=True)
class ShareResults:
    machine: Machine
    gpu: str | None
    hot_tier: str
    price_per_hour: float
    rows: list[ShareRow]
    profiler_overhead: list[Overhead]
    data_memory_mb: dict[int, float]
    """The memory that one topic's data takes, by the number of trainers that read it."""


class _Trial(NamedTuple):
    outcomes: list[TrainerOutcome]
    host_memory_mb: float

    @property
    def samples_per_s(self) -> float:
        return sum(outcome.samples_per_s for outcome in self.outcomes)


def compare(
    plan: SharePlan, folder: Path, price: float, say: Callable[[str], None]
) -> ShareResults:
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
    rows: list[ShareRow] = []
    with Headrace(folder / "broker", hot_size=GIB) as broker:
        places = {model: _store(model, broker, folder) for model in WORKLOADS}
        for model in WORKLOADS:
            for device in [GPU] if gpu else [CPU, SIMULATED]:
                say(f"Training {model} on the {device} device")
                rows += _rows(model, device, _trials(model, device, places[model], plan), price)
        say("Measuring the profiler, and shared memory")
        place = places["clicks"][STREAM]
        setups = ON_GPU if gpu else ON_CPU
        overhead = [measure_overhead(place, setup, plan.overhead_pairs) for setup in setups]
        memory = _shared_memory(broker, plan.shared_bytes) if psutil.LINUX else {}
        hot_tier = broker.report()["hot_tier"]["kind"]
    return ShareResults(describe_machine(), gpu, hot_tier, price, rows, overhead, memory)


def _store(model: str, broker: Headrace, folder: Path) -> dict[str, DatasetLocation]:
    columns = WORKLOADS[model].data()
    (folder := folder / model).mkdir()
    tables, records = (
        DatasetLocation(folder, broker.address, f"{model}-{n}") for n in ("tables", "records")
    )
    with headrace.Producer(broker.address) as producer:
        producer.send_table(tables.topic, columns)
    KafkaConsumer.store(columns, records, None)
    broker.wait_until_spilled()
    return {CONSUMER: records, STREAM: tables}


def _trials(
    model: str, device: str, places: dict[str, DatasetLocation], plan: SharePlan
) -> dict[tuple[str, int], _Trial]:
    """Return the trial with the median throughput for each feed and number of trainers."""

    def run(feed: str, trainers: int, step_s: float) -> _Trial:
        place, start = places[feed], CONTEXT.Barrier(trainers)
        choice = Choice(device, trainers, place.folder / "device", step_s)
        traces = [place.folder / f"trace-{number}.json" for number in range(trainers)]
        jobs = [(model, feed, place, choice, start, plan.seconds, trace) for trace in traces]
        return _Trial(*in_processes(train, jobs))

    step_s = 0.0
    if device == SIMULATED:
        host_times = []
        # Calibrate the step time iteratively: a consumer prefetches during a step, so the host's
        # time per batch depends on the step time.
        for _ in range(plan.repeats + 2):
            [alone] = run(CONSUMER, 1, step_s).outcomes
            period_s = WORKLOADS[model].batch_size / alone.samples_per_s
            host_times.append(period_s * (1 - (alone.use.utilisation or 0)))
            step_s = statistics.median(host_times) * LONE_UTILISATION / (1 - LONE_UTILISATION)
    cases = [(feed, trainers) for feed in places for trainers in TRAINERS]
    rounds = [{case: run(*case, step_s) for case in cases} for _ in range(plan.repeats)]
    return {
        case: sorted((r[case] for r in rounds), key=lambda t: t.samples_per_s)[plan.repeats // 2]
        for case in cases
    }


def _rows(
    model: str, device: str, trials: dict[tuple[str, int], _Trial], price: float
) -> Iterator[ShareRow]:
    for (feed, trainers), trial in trials.items():
        rate, uses = trial.samples_per_s, [outcome.use for outcome in trial.outcomes]
        device_bytes = _total([use.memory_bytes for use in uses])
        losses = _total([use.loss for use in uses])
        yield ShareRow(
            model,
            device,
            feed,
            trainers,
            rate,
            rate / trials[CONSUMER, 1].samples_per_s,
            [trials[feed, 1].samples_per_s / each.samples_per_s for each in trial.outcomes],
            _total([use.utilisation for use in uses]),
            trial.host_memory_mb,
            device_bytes and device_bytes / 1e6,
            statistics.fmean(outcome.stall_share for outcome in trial.outcomes),
            price / 3600 / rate * 1e6,
            losses and losses / trainers,
        )


def _total(values: list[float | None]) -> float | None:
    return None if None in values else sum(value or 0 for value in values)


def _shared_memory(broker: Headrace, size_bytes: int) -> dict[int, float]:
    column = np.arange(size_bytes // 8 // 8)
    with headrace.Producer(broker.address) as producer:
        producer.send_table("shared", {f"c{number}": column for number in range(8)})
    return {trainers: data_memory_bytes(broker, "shared", trainers) / 1e6 for trainers in (1, 4)}
