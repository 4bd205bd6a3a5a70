"""The method: both brokers run throughout, and take turns under the same conditions."""

import mmap
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from headrace.units import GIB, KIB, MIB
from headrace_bench.brokers import kafka
from headrace_bench.brokers.headrace import Headrace
from headrace_bench.brokers.process import BrokerProcess
from headrace_bench.machine import Machine, describe_machine
from headrace_bench.produce.generator import Run, Workload, produce, read_back
from headrace_bench.wire import Connection

BATCH_SIZES = (16 * KIB, MIB)
KAFKA_PROMISE = "an acknowledged write is in the page cache, with no bound on when it is synced"
_KAFKA_SETTINGS: dict[str, object] = {
    # Its default of 100 KiB would hold large batches back; Headrace leaves these to the kernel too.
    "socket.receive.buffer.bytes": -1,
    "socket.send.buffer.bytes": -1,
    "log.segment.delete.delay.ms": 0,
}
_QUIET_S = 0.15
_MAX_SETTLE_S = 10


class Plan(NamedTuple):
    burst_bytes: int
    hot_bytes: int
    warm_ups: int
    repeats: int


FULL = Plan(burst_bytes=512 * MIB, hot_bytes=GIB, warm_ups=5, repeats=9)
QUICK = Plan(burst_bytes=256 * MIB, hot_bytes=512 * MIB, warm_ups=6, repeats=3)


@dataclass(frozen=True)
class Figures:
    """Rates are medians over the repeats. The rest is over all of their requests."""

    mb_per_s: float
    mb_per_s_runs: list[float]
    requests_per_s: float
    p50_ms: float
    p99_ms: float
    cpu_s_per_gb: float
    generator_cpu_share: float


@dataclass(frozen=True)
class Scenario:
    batch_bytes: int
    burst_bytes: int
    connections: int
    in_flight: int
    headrace: Figures
    kafka: Figures
    ratio: float


@dataclass(frozen=True)
class Results:
    machine: Machine
    headrace: dict[str, object]
    kafka: dict[str, object]
    scenarios: list[Scenario]


def compare(plan: Plan, folder: Path, say: Callable[[str], None]) -> Results:
    with (
        kafka.Kafka(folder / "kafka", _KAFKA_SETTINGS) as peer,
        Headrace(folder / "headrace", hot_size=plan.hot_bytes) as ours,
    ):
        contest = _Contest([ours, peer], say)
        scenarios = [contest.run(Workload(size, plan.burst_bytes), plan) for size in BATCH_SIZES]
        report = ours.report()
    about = {key: report[key] for key in ("version", "durability", "promise")}
    about |= {"hot_tier": report["hot_tier"]["kind"], "hot_bytes": plan.hot_bytes}
    about_kafka: dict[str, object] = {"version": kafka.VERSION, "promise": KAFKA_PROMISE}
    return Results(describe_machine(), about, about_kafka, scenarios)


class _Contest:
    def __init__(self, brokers: Sequence[BrokerProcess], say: Callable[[str], None]) -> None:
        self._brokers = brokers
        self._say = say
        self._topics = (f"burst-{number}" for number in count())

    def run(self, load: Workload, plan: Plan) -> Scenario:
        kept: dict[BrokerProcess, list[tuple[Run, float]]] = {b: [] for b in self._brokers}
        for turn in range(-plan.warm_ups, plan.repeats):
            for broker in self._brokers[:: 1 if turn % 2 else -1]:
                run, cpu_s = self._burst(broker, load)
                label = "warm-up" if turn < 0 else f"run {turn + 1} of {plan.repeats}"
                rate = f"{run.sent_bytes / run.elapsed_s / 1e6:,.0f} MB/s"
                self._say(f"{load.batch_bytes // KIB} KiB, {label}: {broker.name} {rate}")
                if turn >= 0:
                    kept[broker].append((run, cpu_s))
        ours, peer = map(_summarise, kept.values())
        shape = (load.batch_bytes, load.total_bytes, load.connections, load.in_flight)
        return Scenario(*shape, ours, peer, ours.mb_per_s / peer.mb_per_s)

    def _burst(self, broker: BrokerProcess, load: Workload) -> tuple[Run, float]:
        """Return a run and the broker's CPU time, including what it went on to do about it."""
        topic = next(self._topics)
        with Connection(broker.address) as admin:
            admin.create_topic(topic, load.connections)
            partitions = range(load.connections)
            broker.wait_for(lambda: all(admin.is_led(topic, p) for p in partitions), "make a topic")
            self._settle()
            _warm_free_memory(2 * load.total_bytes)
            cpu_before_s = broker.cpu_s()
            run = produce(broker.address, topic, load)
            if isinstance(broker, Headrace):
                broker.wait_until_spilled()
            cpu_s = broker.cpu_s() - cpu_before_s
            read_back(broker.address, topic, load)
            admin.delete_topic(topic)
        return run, cpu_s

    def _settle(self) -> None:
        """Wait until nothing is left of the last run, on the disk or in either broker."""
        os.sync()
        deadline = time.monotonic() + _MAX_SETTLE_S
        while time.monotonic() < deadline:
            before_s = sum(broker.cpu_s() for broker in self._brokers)
            time.sleep(_QUIET_S)
            if sum(broker.cpu_s() for broker in self._brokers) - before_s < _QUIET_S / 10:
                return


def _warm_free_memory(size_bytes: int) -> None:
    """Touch and free memory. A virtual machine is slow to hand back pages that have lain idle,
    which would handicap Kafka's page cache and not Headrace's preallocated pool."""
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = b"\1" * (size_bytes // mmap.PAGESIZE)


def _summarise(kept: Sequence[tuple[Run, float]]) -> Figures:
    runs = [run for run, _ in kept]
    rates = [run.sent_bytes / run.elapsed_s / 1e6 for run in runs]
    percentiles = statistics.quantiles([s for run in runs for s in run.latencies_s], n=100)
    return Figures(
        mb_per_s=statistics.median(rates),
        mb_per_s_runs=rates,
        requests_per_s=statistics.median(len(run.latencies_s) / run.elapsed_s for run in runs),
        p50_ms=percentiles[49] * 1000,
        p99_ms=percentiles[98] * 1000,
        cpu_s_per_gb=sum(cpu_s for _, cpu_s in kept) / sum(run.sent_bytes for run in runs) * 1e9,
        generator_cpu_share=sum(r.generator_cpu_s for r in runs) / sum(r.elapsed_s for r in runs),
    )
