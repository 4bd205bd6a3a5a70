"""The scenarios of `headrace bench cluster`, and Headrace's target in each."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from headrace.units import MIB, format_size
from headrace_bench.cluster import produce, simulated_brokers
from headrace_bench.cluster.failover import kill_a_leader
from headrace_bench.cluster.three_nodes import ThreeNodeCluster, headrace_cluster, kafka_cluster
from headrace_bench.harness import kafka
from headrace_bench.machine import describe_machine
from headrace_bench.speed.contenders import settle
from headrace_bench.speed.contest import check_parts
from headrace_bench.speed.limits import measure_limits
from headrace_bench.speed.results import OURS, PEER, Entry, Scenario, SpeedResults, Target
from headrace_bench.speed.trials import Turns
from headrace_broker.settings import Settings

Say = Callable[[str], None]

WORKLOADS = tuple(produce.workloads(0, 0))
PARTS = ("produce", "failover", "controller", *WORKLOADS)
_MAIN_WORKLOADS = ("small", "large", "single")
_TIMES_KAFKA = 1.5
_MOST_S = 5
_VICTIMS = {False: "a broker", True: "the controller"}


class ClusterPlan(NamedTuple):
    """The sizes, repeats and parts of one run of the benchmark."""

    hot_bytes: int
    """The size of each broker's hot tier."""
    warming_bytes: int
    """A warm-up run's bytes in single-record batches. One of 16 KiB batches has 16 times this."""
    most_warming_runs: int
    repeats: int
    """The runs of each main workload. Every other scenario has at most three."""
    many_partitions: int
    scale: simulated_brokers.Scale
    parts: Sequence[str] = PARTS
    has_peer: bool = True
    """Whether Apache Kafka is measured too."""
    lease_s: int = Settings().lease_time // 1000
    heartbeat_s: float = 2
    """The interval between Kafka's broker heartbeats. A kill comes at a random time within it."""

    def only(self, parts: Sequence[str]) -> "ClusterPlan":
        check_parts(parts, PARTS)
        every = WORKLOADS if "produce" in parts else ()
        return self._replace(parts=(*parts, *every) or self.parts)


_SCALE = simulated_brokers.Scale(brokers=200, partitions=20_000)
FULL = ClusterPlan(512 * MIB, 4 * MIB, 20, repeats=5, many_partitions=600, scale=_SCALE)
QUICK = ClusterPlan(
    128 * MIB, 2 * MIB, 2, 1, 60, _SCALE, (*_MAIN_WORKLOADS, "failover", "controller")
)


def compare(plan: ClusterPlan, folder: Path, say: Say) -> SpeedResults:
    """Start the clusters, and run the plan's parts. `say` receives progress messages."""
    names = [name for name in WORKLOADS if name in plan.parts]
    has_brokers = bool(names) or "failover" in plan.parts
    if has_brokers and plan.has_peer:
        kafka.libraries()
    say("The machine's own limits")
    limits = measure_limits(folder, plan.hot_bytes)
    results = SpeedResults(describe_machine(), {}, "", plan.hot_bytes, limits)
    if has_brokers:
        with ExitStack() as stack:
            ours = headrace_cluster(folder / "ours", hot_bytes=plan.hot_bytes, lease_s=plan.lease_s)
            three_nodes = [stack.enter_context(ours)]
            results.versions[OURS] = version("headrace")
            if plan.has_peer:
                three_nodes.append(stack.enter_context(kafka_cluster(folder / "kafka")))
                results.versions[PEER] = kafka.VERSION
            kind = three_nodes[0].durability.removeprefix("hot, ")
            results = replace(results, hot_tier=f"{kind}, in each of three brokers")
            pids = sorted(each.process.pid for each in three_nodes[0].cluster.brokers.values())
            say(f"Headrace's brokers are processes {', '.join(map(str, pids))}")
            if names:
                _produce(plan, three_nodes, names, results, say)
            if "failover" in plan.parts:
                if plan.has_peer:
                    hasty = kafka_cluster(folder / "hasty", session_s=plan.lease_s)
                    three_nodes.append(stack.enter_context(hasty))
                _failover(plan, three_nodes, results, say)
    if "controller" in plan.parts:
        _controller(plan, folder / "crowd", results, say)
    return results


def _produce(
    plan: ClusterPlan,
    three_nodes: Sequence[ThreeNodeCluster],
    names: Sequence[str],
    results: SpeedResults,
    say: Say,
) -> None:
    loads = produce.workloads(plan.hot_bytes, plan.many_partitions)
    say("Warming up")
    for name, share in {"single": 1, "small": 16}.items():
        load = replace(loads[name], total_bytes=share * plan.warming_bytes)
        produce.warm(Turns(three_nodes, 0, 0, say), three_nodes, load, plan.most_warming_runs)
    for name in names:
        say(f"Produce: {name}")
        load, is_main = loads[name], name in _MAIN_WORKLOADS
        warm_ups = int(name != produce.SUSTAINED)
        turns = Turns(three_nodes, warm_ups, plan.repeats if is_main else _few(plan), say)
        how = f"{format_size(load.total_bytes)} of {load}"
        if name == produce.SUSTAINED:
            entries = produce.sustained(turns, load)
            how += ", until it is on disk"
        else:
            entries = produce.bursts(turns, three_nodes, load)
        targets = [Target("mb_per_s", _TIMES_KAFKA)] * plan.has_peer
        results.add(Scenario("Produce to 3 replicas", name, how, entries), *targets)


def _failover(
    plan: ClusterPlan, three_nodes: Sequence[ThreeNodeCluster], results: SpeedResults, say: Say
) -> None:
    for is_controller, victim in _VICTIMS.items():
        say(f"Failover: {victim}")
        entries = {each.name: each.entry() for each in three_nodes}
        # Kafka is measured only once, since each of its runs takes twenty seconds.
        for nodes in [*three_nodes, *[three_nodes[0]] * (_few(plan) - 1)]:
            settle(three_nodes)
            after_s = random.uniform(0, plan.heartbeat_s)
            figures = kill_a_leader(nodes, is_controller=is_controller, after_s=after_s)
            say(f"  {nodes.name}, {figures['resumed_s']:.3g} s")
            entries[nodes.name].note(figures)
        how = "from kill -9 of it until librdkafka's next write to a partition that it led"
        results.add(Scenario("Failover", victim, how, entries), Target("resumed_s", _MOST_S))


def _controller(plan: ClusterPlan, folder: Path, results: SpeedResults, say: Say) -> None:
    brokers, partitions = plan.scale
    group = f"Controller of {brokers:,} brokers and {partitions:,} partitions"
    say(group)
    found = simulated_brokers.measure(
        folder, plan.scale, lease_s=plan.lease_s, repeats=_few(plan), say=say
    )
    how = f"from its last renewal of a {plan.lease_s} s lease until it is in no in-sync set"
    for is_controller, victim in _VICTIMS.items():
        entries: dict[str, Entry] = {OURS: found[is_controller]}
        scenario = Scenario(group, victim, how, entries, "simulated brokers, on a real etcd")
        results.add(scenario, Target("moved_s", _MOST_S))


def _few(plan: ClusterPlan) -> int:
    return min(plan.repeats, 3)
