"""The same requests to Headrace and to Apache Kafka, which decides what is right."""

from uuid import UUID

import pytest

from headrace_bench.harness import wire as api
from headrace_bench.harness.kafka import Kafka
from headrace_bench.harness.wire import WireConnection
from tests.support.bad_batches import BAD_BATCHES
from tests.support.records import batch_of, compressed, fetch, list_offset, produce, values_in

# Kafka lets the decoder's exception escape, and so answers with a code that names no cause.
UNKNOWN_SERVER_ERRORS = {"not really gzip", "unknown codec"}
TIME_MS = 1_700_000_000_000


@pytest.fixture(scope="module")
def reference(kafka_jars, tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka"), {"log.retention.ms": -1}) as kafka:
        yield kafka


@pytest.fixture
def agree(broker, reference, topic):
    """Run a script against a fresh topic on both, and return the answers that they share."""

    def agree(script):
        answers = []
        for each in (broker, reference):
            with WireConnection(each.address) as wire:
                wire.create_topic(topic, 1)
                each.wait_for(lambda: wire.is_led(topic, 0), "make a topic")
                answers.append(script(wire))
        assert answers[0] == answers[1]
        return answers[0]

    return agree


@pytest.mark.parametrize("name", sorted(BAD_BATCHES.keys() - UNKNOWN_SERVER_ERRORS))
def test_bad_batches(agree, topic, name):
    batch, code = BAD_BATCHES[name]
    assert agree(lambda wire: produce(wire, topic, batch).error_code) == code


def test_bad_produce_requests(agree, topic):
    def script(wire):
        answers = [
            produce(wire, topic, batch_of(b"a"), acks=2),
            produce(wire, topic, batch_of(b"a"), partition=1),
            produce(wire, "absent", batch_of(b"a")),
            produce(wire, topic, compressed(batch_of(b"a"), 4), version=6),
        ]
        return [answer.error_code for answer in answers]

    assert agree(script) == [21, 3, 3, 76]


def test_sequences_and_epochs(agree, topic):
    steps = [(1, 0), (1, 1), (1, 0), (1, 3), (0, 2), (2, 1), (2, 0), (1, 2)]

    def script(wire):
        batches = [
            batch_of(b"a", producer_id=9, producer_epoch=e, base_sequence=s) for e, s in steps
        ]
        return [(a.error_code, a.base_offset) for a in (produce(wire, topic, b) for b in batches)]

    assert [code for code, _ in agree(script)] == [0, 0, 0, 45, 47, 45, 0, 47]


def test_fetches(agree, topic):
    def script(wire):
        for values in ([b"a", b"b"], [b"c"]):
            produce(wire, topic, batch_of(*values))
        answers = [fetch(wire, topic, offset) for offset in (-1, 0, 1, 2, 3, 4)]
        answers.append(fetch(wire, "absent", 0))
        answers.append(fetch(wire, topic, 0, version=13, topic_id=UUID(int=12345)))
        return [(a.error_code, a.high_watermark, values_in(a.records or b"")) for a in answers]

    assert [code for code, _, _ in agree(script)] == [1, 0, 0, 0, 0, 1, 3, 100]


def test_offsets_by_time(agree, topic):
    def script(wire):
        answers = [list_offset(wire, topic, time) for time in (-1, -2, -3, 0)]
        for delay in (10, 30, 20):
            produce(wire, topic, batch_of(b"a", b"b", timestamp=TIME_MS + delay))
        times = (-1, -2, -3, 0, TIME_MS + 11, TIME_MS + 30, TIME_MS + 31)
        answers += [list_offset(wire, topic, time) for time in times]
        answers.append(list_offset(wire, topic, -1, current_leader_epoch=5))
        return [(a.error_code, a.offset, a.timestamp) for a in answers]

    assert agree(script)[-4] == (0, 2, TIME_MS + 30)


def test_bad_topics(agree, topic):
    usual = {"num_partitions": 1, "replication_factor": 1, "assignments": [], "configs": []}
    changes = [
        {"name": topic},
        {"name": "no/slashes"},
        {"name": ".."},
        {"name": "a", "num_partitions": 0},
        {"name": "b", "replication_factor": 3},
        {"name": "c", "configs": [{"name": "retention.sm", "value": "1"}]},
        {"name": "d", "configs": [{"name": "retention.ms", "value": "soon"}]},
    ]

    def script(wire):
        answers = [wire.call(api.CREATE_TOPICS, 5, topics=[usual | change]) for change in changes]
        return [answer.topics[0].error_code for answer in answers]

    assert agree(script) == [36, 17, 17, 37, 38, 40, 40]
