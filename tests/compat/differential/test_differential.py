"""The same seeded requests go to Headrace and to Apache Kafka, and the answers must agree.

All scripts run up to their first `yield`, both brokers restart, and so on. `--seeds` runs more.
"""

import pytest

from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.kafka import Kafka
from tests.compat.differential import (
    group_scripts,
    tenant_scripts,
    topic_scripts,
    transaction_scripts,
)
from tests.compat.differential.side import Side

pytestmark = pytest.mark.timeout(3600)

SEEDED = [
    topic_scripts.topics,
    transaction_scripts.transactions,
    group_scripts.classic,
    group_scripts.modern,
]
FIXED = [topic_scripts.tools, transaction_scripts.bad_transactions, transaction_scripts.expiry]
FIXED += [tenant_scripts.quotas, tenant_scripts.broker_configs]
KAFKA = {
    "log.retention.ms": -1,
    "log.roll.ms": 2**62,  # It goes by the records' times, and a fetch stops at a segment's end.
    "log.cleaner.enable": "false",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.assignor.offload.enable": "false",
    "group.consumer.session.timeout.ms": 600_000,
    "group.consumer.max.session.timeout.ms": 600_000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
}
PHASES = [
    ({}, {}),
    ({}, {}),
    ({"offset_retention": "2s"}, {"offsets.retention.check.interval.ms": 500}),
]


def transcripts_of(start, seeds):
    runs = [(script, seed) for script in SEEDED for seed in range(seeds)] + [(s, 0) for s in FIXED]
    sides = {(script, seed): Side(script.__name__, seed) for script, seed in runs}
    running = {side: script(side) for (script, _), side in sides.items()}
    for phase in PHASES:
        with start(*phase) as broker:
            for side, steps in running.items():
                with side.connected(broker.address):
                    next(steps, None)
            broker.stop()
    return {key: side.transcript for key, side in sides.items()}


@pytest.fixture(scope="module")
def transcripts(kafka_jars, tmp_path_factory, hot_root, pytestconfig):
    folder, ports = tmp_path_factory.mktemp("differential"), []

    def ours(settings, _):
        usual = {"hot_dir": hot_root, "hot_size": "24MiB", "retention_time": "off"}
        return Headrace(folder / "headrace", group_session_timeout="10m", **usual, **settings)

    def theirs(_, settings):
        kafka = Kafka(folder / "kafka", KAFKA | settings, tuple(ports))
        ports[:] = kafka.ports
        return kafka

    return [transcripts_of(start, pytestconfig.getoption("--seeds")) for start in (ours, theirs)]


@pytest.mark.parametrize("script", SEEDED + FIXED, ids=lambda script: script.__name__)
def test_the_answers_agree(transcripts, script):
    ours, kafkas = transcripts
    for key in (key for key in ours if key[0] is script):
        assert len(ours[key]) > 5
        for step, (our, their) in enumerate(zip(ours[key], kafkas[key], strict=True)):
            before = "\n".join(map(str, kafkas[key][max(step - 5, 0) : step]))
            assert our == their, f"seed {key[1]}, step {step}, after\n{before}\n{our}\n{their}"
