"""Produce throughput with three replicas.

Every run is read back and verified, and fails unless all three replicas are in the ISR at its end.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import perf_counter

from headrace.errors import Error
from headrace.units import KIB, MIB
from headrace_bench.cluster.three_nodes import SIZE, ThreeNodeCluster
from headrace_bench.speed import load_generator, trials
from headrace_bench.speed.contenders import Contender
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.topics import BenchTopic
from headrace_bench.speed.trials import Entries, Turns
from headrace_bench.speed.workload import ProduceWorkload

SUSTAINED = "sustained"


def workloads(hot_bytes: int, many_partitions: int) -> dict[str, ProduceWorkload]:
    """Return the workloads by name.

    They follow those of `headrace bench broker`, but are idempotent, and their partitions and
    connections divide evenly among three brokers.
    """
    small = ProduceWorkload(
        total_bytes=hot_bytes // 4, partitions=6, connections=6, idempotent=True
    )
    large = replace(small, total_bytes=hot_bytes // 2, batch_bytes=MIB)
    short = replace(small, total_bytes=hot_bytes // 8)
    return {
        "small": small,
        "large": large,
        "single": replace(small, total_bytes=hot_bytes // 256, record_bytes=100, batch_bytes=0),
        "big-records": replace(large, record_bytes=100 * KIB, partitions=3, connections=3),
        "tiny-records": replace(short, record_bytes=100, partitions=99),
        "partitions": replace(short, partitions=many_partitions),
        "connections": replace(short, partitions=99, connections=198),
        "lz4": replace(short, codec="lz4"),
        "zstd": replace(small, codec="zstd", batch_bytes=MIB),
        SUSTAINED: replace(large, total_bytes=2 * hot_bytes),
    }


def bursts(turns: Turns, three_nodes: Sequence[ThreeNodeCluster], load: ProduceWorkload) -> Entries:
    """Measure the rate of acknowledgements, with one topic per cluster for all the runs."""
    with _topics(three_nodes, load) as topics:
        return turns.take(lambda each: _run(each, topics[each.name], load), _needed_bytes(load))


def warm(
    turns: Turns, three_nodes: Sequence[ThreeNodeCluster], load: ProduceWorkload, most_runs: int
) -> None:
    with _topics(three_nodes, load) as topics:
        turns.warm_until_level(
            lambda each: load_generator.write(topics[each.name], load).figures(), most_runs
        )


@contextmanager
def _topics(
    three_nodes: Sequence[ThreeNodeCluster], load: ProduceWorkload
) -> Iterator[dict[str, BenchTopic]]:
    with ExitStack() as stack:
        yield {each.name: stack.enter_context(each.topic(load.partitions)) for each in three_nodes}


def sustained(turns: Turns, load: ProduceWorkload) -> Entries:
    """Measure the rate until the data is on disk, with a new topic for each run."""

    def trial(nodes: Contender) -> Figures:
        assert isinstance(nodes, ThreeNodeCluster)
        with nodes.topic(load.partitions) as topic:
            return _run(nodes, topic, load, until_on_disk=True)

    return turns.take(trial, _needed_bytes(load))


def _needed_bytes(load: ProduceWorkload) -> int:
    """Return a run's memory: Kafka's three replicas in the page cache, and prebuilt requests."""
    return (SIZE + 2) * load.total_bytes


def _run(
    nodes: Contender, topic: BenchTopic, load: ProduceWorkload, *, until_on_disk: bool = False
) -> Figures:
    assert isinstance(nodes, ThreeNodeCluster)
    starts = topic.end_offsets()
    written, figures = trials.write(nodes, topic, load)
    if until_on_disk:
        os.sync()
        figures["mb_per_s"] = written.size_bytes / (perf_counter() - written.started) / 1e6
        del figures["requests_per_s"]
    if not nodes.has_full_isr(topic):
        raise Error(f"a replica of {nodes.name}'s fell out of sync during the run")
    topic.read_back(load, starts)
    return figures
