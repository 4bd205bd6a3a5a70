"""That the benchmark measures what it says. How fast anything is, is not for a test to judge."""

import pytest

from headrace import Error
from headrace.units import KIB, MIB
from headrace_bench.produce.contest import Plan, compare
from headrace_bench.produce.generator import Workload, produce, read_back
from headrace_bench.produce.report import print_results
from tests.support import records

LOAD = Workload(batch_bytes=16 * KIB, total_bytes=2 * MIB)


def test_reading_back_notices_one_batch_too_many(broker, wire, topic):
    wire.create_topic(topic, LOAD.connections)
    run = produce(broker.address, topic, LOAD)
    assert len(run.latencies_s) == 128
    read_back(broker.address, topic, LOAD)
    records.produce(wire, topic, LOAD.batches[32 % len(LOAD.batches)], partition=2)
    with pytest.raises(Error, match="partition 2"):
        read_back(broker.address, topic, LOAD)


def test_a_refused_batch_is_not_counted(broker):
    with pytest.raises(Error, match="error code 3"):
        produce(broker.address, "absent", LOAD)


@pytest.mark.usefixtures("kafka_jars")
def test_both_brokers_are_measured_in_turns(tmp_path, capsys):
    said = []
    results = compare(Plan(8 * MIB, 16 * MIB, warm_ups=0, repeats=2), tmp_path, said.append)
    assert [line.split()[-3] for line in said[:4]] == ["Kafka", "Headrace", "Headrace", "Kafka"]
    for scenario in results.scenarios:
        assert scenario.ratio == scenario.headrace.mb_per_s / scenario.kafka.mb_per_s > 0
    print_results(results)
    assert "hot tier emulated" in capsys.readouterr().out
