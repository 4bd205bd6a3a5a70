"""That `bench cluster` measures what it says. Kafka's three nodes are too slow to start here."""

import json
from dataclasses import asdict

import pytest

from headrace.units import KIB, MIB
from headrace_bench.cluster import produce
from headrace_bench.cluster.contest import WORKLOADS, ClusterPlan, compare
from headrace_bench.cluster.simulated_brokers import Scale
from headrace_bench.machine import describe_machine
from headrace_bench.speed.report import print_results
from headrace_bench.speed.results import Entry, Scenario, SpeedResults, Target
from tests.support.commands import fails

TINY = ClusterPlan(
    16 * MIB, 8 * KIB, 1, 1, 6, Scale(6, 150), has_peer=False, lease_s=2, heartbeat_s=0.1
)


@pytest.mark.timeout(300)
def test_every_part_runs_and_says_what_is_simulated(tmp_path, capsys):
    results = compare(TINY.only(["sustained", "failover", "controller"]), tmp_path, print)
    found = [(each.name, next(iter(each.entries["Headrace"].runs))) for each in results.scenarios]
    assert found == [
        ("sustained", "mb_per_s"),
        ("a broker", "resumed_s"),
        ("the controller", "resumed_s"),
        ("a broker", "moved_s"),
        ("the controller", "moved_s"),
    ]
    print_results(results)
    assert "6 brokers and 150 partitions (simulated brokers" in capsys.readouterr().out
    assert len(json.loads(json.dumps(asdict(results)))["verdicts"]) == 4
    logs = [path.read_text() for path in tmp_path.glob("ours/*/headrace.log")]
    assert len(logs) == 3
    assert not any("Traceback" in log for log in logs)


def test_every_workload_is_idempotent_and_shared_evenly_by_three_brokers():
    for load in produce.workloads(512 * MIB, 600).values():
        assert load.idempotent
        assert load.partitions % 3 == load.connections % 3 == 0


def test_a_failover_is_judged_in_seconds_and_not_beside_kafka():
    results = SpeedResults(describe_machine(), {}, "", 0, {})
    entries = {"a": Entry(runs={"resumed_s": [6]}), "b": Entry(runs={"resumed_s": [10]})}
    results.add(Scenario("", "", "", entries), Target("resumed_s", 5))
    assert (results.verdicts[0].ratio, results.verdicts[0].holds) == (6, False)


def test_a_part_is_a_workload_or_all_of_them():
    assert TINY.only(["lz4"]).parts == ("lz4",)
    assert set(WORKLOADS) < set(TINY.only(["produce"]).parts)
    assert "did you mean 'small'" in fails("bench", "cluster", "--only", "smal")
