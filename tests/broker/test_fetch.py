import random
import socket

import psutil
import pytest

from headrace_bench.harness.wire import (
    FETCH,
    METADATA,
    WireConnection,
    decode_response,
    encode_request,
)
from tests.support.apis import Api, create_topic
from tests.support.commands import eventually
from tests.support.records import (
    YESTERDAY_MS,
    batch_of,
    fetch,
    fetch_fields,
    list_offset,
    produce,
    values_in,
)


@pytest.fixture(autouse=True)
def _create(wire, topic):
    wire.create_topic(topic, 2)


@pytest.mark.parametrize("version", range(4, 17))
def test_every_version_returns_the_batch_that_holds_the_offset(wire, topic, version):
    for values in ([b"a"], [b"b", b"c"], [b"d"]):
        produce(wire, topic, batch_of(*values))
    wanted = [{"name": topic, "topic_id": None}]
    metadata = wire.call(METADATA, 12, topics=wanted, include_topic_authorized_operations=False)
    fields = fetch_fields(topic, {0: 2, 1: 0, 7: 0}, topic_id=metadata.topics[0].topic_id)
    answers = wire.call(FETCH, version, **fields).responses[0].partitions
    assert [(a.error_code, a.high_watermark, values_in(a.records)) for a in answers] == [
        (0, 4, [b"b", b"c", b"d"]),
        (0, 0, []),
        (3, -1, []),
    ]


def test_only_the_first_batch_may_exceed_the_limits(wire, topic):
    for partition in (0, 0, 1):
        produce(wire, topic, batch_of(bytes(1000)), partition=partition)
    answers = wire.call(FETCH, 12, **fetch_fields(topic, {0: 0, 1: 0}, limit=10)).responses[0]
    assert [len(values_in(answer.records)) for answer in answers.partitions] == [1, 0]


@pytest.mark.parametrize("event", ["append", "delete"])
def test_a_long_poll_wakes_and_keeps_its_place_in_line(broker, wire, topic, event):
    with WireConnection(broker.address) as reader:
        poll = encode_request(FETCH, 12, 1, **fetch_fields(topic, {0: 0}, wait_s=120))
        reader.socket.sendall(poll + encode_request(METADATA, 4, 2, topics=[]))
        fetch(wire, topic, 0, wait_s=0.1)
        if event == "append":
            produce(wire, topic, batch_of(b"news"))
        else:
            wire.delete_topic(topic)
        [answer] = decode_response(FETCH, 12, reader.read_frame()).responses[0].partitions
        expected = (0, [b"news"]) if event == "append" else (3, [])
        assert (answer.error_code, values_in(answer.records)) == expected
        assert int.from_bytes(reader.read_frame()[:4]) == 2


def test_a_reader_that_stalls_gets_the_bytes_that_it_asked_for(start):
    broker, rng = start(), random.Random(0)
    values = [rng.randbytes(900_000) for _ in range(30)]
    with WireConnection(broker.address) as wire, WireConnection(broker.address) as reader:
        wire.create_topic("t", 4)
        for partition in range(4):
            produce(wire, "t", batch_of(values[partition]), partition=partition)
        reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        request = encode_request(FETCH, 12, **fetch_fields("t", dict.fromkeys(range(4), 0)))
        reader.socket.sendall(request * 3)
        reader.socket.recv(1, socket.MSG_PEEK)
        for value in values[4:]:  # Recycles every block.
            produce(wire, "t", batch_of(value))
        for _ in range(3):
            answers = decode_response(FETCH, 12, reader.read_frame()).responses[0].partitions
            assert [values_in(answer.records)[0] for answer in answers] == values[:4]


def test_every_offset_and_time_is_found_in_either_tier(start):
    rng = random.Random(1)
    times = [YESTERDAY_MS + 10 * number + rng.randrange(-50, 50) for number in range(300)]
    broker = start(segment_size="200KiB")
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        for number, time in enumerate(times):
            value = b"%d" % number + b" " * rng.choice([0, 3000, 40_000])
            produce(wire, "t", batch_of(value, timestamp=time))
    for _ in ("hot", "disk"):
        with WireConnection(broker.address) as wire:
            for offset in range(len(times)):
                assert list(map(int, values_in(fetch(wire, "t", offset, limit=1).records))) == [
                    offset
                ]
            for time in range(YESTERDAY_MS - 100, YESTERDAY_MS + 3100, 37):
                expected = next(((n, t) for n, t in enumerate(times) if t >= time), (-1, -1))
                answer = list_offset(wire, "t", time)
                assert (answer.offset, answer.timestamp) == expected
            assert list_offset(wire, "t", -3).offset == times.index(max(times))
        broker.stop()
        broker = start()


def test_no_partition_starves_whatever_order_a_client_asks_in(wire, topic):
    create_topic(wire, topic := f"{topic}-wide", 5)
    for partition in [*range(5)] * 5:
        produce(wire, topic, batch_of(b"x" * 1000), partition=partition)
    offsets = dict.fromkeys(range(5), 0)
    for _ in range(10):
        answer = wire.call(Api.Fetch, 12, **fetch_fields(topic, offsets, max_bytes=1500))
        for each in answer.responses[0].partitions:
            offsets[each.partition_index] += len(values_in(each.records))
    assert offsets == dict.fromkeys(range(5), 2)


def test_a_parked_fetch_does_not_wake_the_broker(start):
    broker = start(retention_check_interval="1h")
    process = psutil.Process(broker.process.pid)
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", 500)
        eventually(lambda: broker.report()["hot_tier"]["allocated_bytes"] > 7 << 20)
        wakes = process.num_ctx_switches().voluntary
        wire.call(Api.Fetch, 12, **fetch_fields("t", dict.fromkeys(range(500), 0), wait_s=2))
        assert process.num_ctx_switches().voluntary - wakes < 20
