"""That the benchmark measures what it says. How fast anything is, is not for a test to judge."""

import json
import re
import signal
import sys
import threading
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest

import headrace
from headrace.units import KIB, MIB
from headrace_bench.machine import describe_machine
from headrace_bench.speed import load_generator, real_clients
from headrace_bench.speed.contenders import Contender
from headrace_bench.speed.contest import PARTS, SpeedPlan, compare
from headrace_bench.speed.html_report import render
from headrace_bench.speed.plots import plot_leads
from headrace_bench.speed.real_clients import ClientWorkload
from headrace_bench.speed.report import print_results
from headrace_bench.speed.results import Entry, Scenario, SpeedResults, Target
from headrace_bench.speed.topics import BenchTopic, scratch_topic
from headrace_bench.speed.trials import Turns, is_level
from headrace_bench.speed.workload import ProduceWorkload
from tests.support import records
from tests.support.commands import fails

LOAD = ProduceWorkload(total_bytes=2 * MIB)
TINY = SpeedPlan(
    16 * MIB,
    warm_ups=0,
    repeats=2,
    many_partitions=20,
    has_control=False,
    warming_bytes=MIB // 4,
    most_warming_runs=2,
    clients_s=0.2,
)


@pytest.mark.parametrize(
    "load",
    [
        LOAD,
        replace(
            LOAD, partitions=130, connections=2, idempotent=True, codec="lz4", total_bytes=9 * MIB
        ),
        replace(LOAD, partitions=3, connections=6, batch_bytes=0, total_bytes=100 * KIB),
    ],
    ids=str,
)
def test_reading_back_notices_one_batch_too_many(broker, wire, load):
    with scratch_topic(broker.address, load.partitions) as topic:
        written = load_generator.write(topic, load)
        assert 0.8 * load.total_bytes < written.size_bytes <= load.total_bytes
        topic.read_back(load)
        records.produce(wire, topic.name, load.batches[load.rounds % 7], partition=2)
        with pytest.raises(headrace.Error, match="partition 2"):
            topic.read_back(load)


def test_a_refused_batch_is_not_counted(broker):
    with pytest.raises(headrace.Error, match="error code 3"):
        load_generator.write(BenchTopic("absent", {broker.address: [0]}), LOAD)


def test_a_cluster_is_written_at_its_leaders():
    lanes = BenchTopic("t", {"a": [0, 2, 4, 6], "b": [1, 3]}).lanes(3)
    assert lanes == [("a", [0, 4]), ("a", [2, 6]), ("b", [1, 3])]


def test_a_stall_counts_against_every_batch_that_it_delays(start):
    """A closed loop would send nothing meanwhile, and would see one slow request a connection."""
    broker = start()
    with scratch_topic(broker.address, LOAD.partitions) as topic:
        waking = threading.Timer(1, broker.process.send_signal, [signal.SIGCONT])

        def stall():
            if not waking.ident:
                broker.process.send_signal(signal.SIGSTOP)
                waking.start()
            return False

        figures = load_generator.offer(
            topic, LOAD, 4 * LOAD.total_bytes, consumed=True, until=stall
        )
    assert figures["p50_ms"] > 750


@pytest.mark.parametrize(
    ("ours", "theirs", "target", "holds"),
    [
        ([30], [10], Target("mb_per_s", 3), True),
        ([84], [10], Target("mb_per_s", 3, "loopback"), False),
        ([85], [70], Target("mb_per_s", 3, "loopback"), False),
        ([85], [10], Target("mb_per_s", 3, "loopback"), True),
        ([8, 9, 10], [10, 11, 12], Target("mb_per_s", 1, within_spread=True), True),
        ([7, 8, 9], [10, 11, 12], Target("mb_per_s", 1, within_spread=True), False),
        ([1], [4], Target("p99_ms", 1 / 3), True),
        ([2], [4], Target("p99_ms", 1 / 3), False),
        ([3], [9], Target("slowdown", 2), False),
    ],
)
def test_a_target_holds_only_as_stated(ours, theirs, target, holds):
    results = SpeedResults(describe_machine(), {}, "", 0, {"loopback": 100})
    entries = {"a": Entry(runs={target.figure: ours}), "b": Entry(runs={target.figure: theirs})}
    results.add(Scenario("", "", "", entries), target)
    assert results.verdicts[0].holds == holds


def test_the_plot_shows_losses_as_well_as_leads_and_only_those_to_kafka():
    results = SpeedResults(describe_machine(), {}, "", 0, {})
    for peer, figure, ours, theirs in [
        ("Kafka", "mb_per_s", 5, 10),
        ("Kafka", "p99_ms", 1, 4),
        ("Kafka", "slowdown", 1, 4),
        ("another", "ready_s", 1, 4),
    ]:
        entries = {"Headrace": Entry(runs={figure: [ours]}), peer: Entry(runs={figure: [theirs]})}
        results.add(Scenario("a", "<b>", "", entries), Target(figure, 1))
    words = words_of(plot_leads(results))
    assert words[5:-1] == ["8x", "a: <b> (MB/s)", "a: <b> (p99 ms)", "0.50", "4.00"]


def words_of(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def made_up_results():
    results = SpeedResults(describe_machine(), {}, "", 10**8, {})
    entries = {
        "Headrace": Entry(runs={"mb_per_s": [590, 600, 640]}, timeline=[900, 600, 300]),
        "Kafka": Entry(runs={"mb_per_s": [200]}, timeline=[200, 200]),
    }
    results.add(Scenario("Sustained", "$1 to $2", "", entries), Target("mb_per_s", 1))
    return results


def test_the_page_holds_its_plots_and_needs_nothing_else():
    page = render(made_up_results())
    leads, medians, timeline = map(words_of, re.findall("<svg.*?</svg>", page, re.DOTALL))
    assert "3.00" in leads
    assert {"$1 to $2", "600 MB/s", "200 MB/s"} <= set(medians)
    assert {"Headrace", "Kafka", "seconds"} <= set(timeline)
    assert not re.search(r'<script|src=|href="[^#]|url\([^#]', page)


def test_without_matplotlib_the_page_has_its_tables_and_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, plot_leads.__module__)
    page = render(made_up_results())
    assert "600 (590-640)" in page
    assert "`demo` extra" in page


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("kafka_jars")
@pytest.mark.contest
def test_every_part_runs_on_both_brokers_in_turns(tmp_path, capsys):
    said = []
    results = compare(TINY._replace(repeats=1), tmp_path, said.append)
    assert [line.lower() for line in said if line.lower() in PARTS] == list(PARTS)
    turns = [line.split()[1] for line in said if "warm-up" in line]
    assert turns[4:8] == ["Kafka,", "Headrace,", "Headrace,", "Kafka,"]
    first = results.scenarios[0].entries
    assert results.verdicts[0].ratio == first["Headrace"].median("mb_per_s") / first[
        "Kafka"
    ].median("mb_per_s")
    print_results(results)
    text, page = capsys.readouterr().out, render(results)
    for words in ("hot, emulated", "max_unsynced", "disk, synced", "with TLS", "4.4.0"):
        assert words in text
        assert words in page
    assert json.loads(json.dumps(asdict(results)))["limits"]["disk write"] > 0


def test_any_running_broker_can_be_measured_and_is_left_as_it_was(start, tmp_path):
    broker = start()
    results = compare(TINY.only(["burst", "read", "start"]), tmp_path, print, broker.address)
    assert [group for group, _ in results.groups()] == ["Burst", "Read"]
    assert not results.verdicts
    assert headrace.Admin(broker.address).list_topics() == []


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([5, 5, 5], False),
        ([5, 5, 4, 5.2], True),
        ([1, 2, 3, 4, 5, 5, 5], False),
        ([9, 1, 2, 3], True),
    ],
)
def test_a_warm_up_ends_only_after_three_runs_that_gain_nothing(rates, expected):
    assert is_level(rates) == expected


def test_real_clients_deliver_the_offered_rate_to_every_group(start):
    broker, load = start(), ClientWorkload(records_per_s=500, duration_s=0.5, groups=2)
    contender = Contender("ours", broker.address, process=broker)
    [entry] = real_clients.measure(Turns([contender], 0, 1, print), load).values()
    assert 0 < entry.median("mb_per_s") <= 1.1 * 500 * KIB / 1e6
    assert 0 < entry.median("p50_ms") <= entry.median("p99_ms")
    assert headrace.Admin(broker.address).list_topics() == []


def test_a_mistake_is_named_before_anything_runs(tmp_path):
    assert "did you mean 'burst'" in fails("bench", "broker", "--only", "bust")
    assert "cannot write" in fails("bench", "broker", "--report", tmp_path / "no" / "r.html")
