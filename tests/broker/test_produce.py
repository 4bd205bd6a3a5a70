import random
import socket
import ssl
from contextlib import nullcontext, suppress

import pytest

from headrace import Admin, Credentials
from headrace.records.batch import read_header
from headrace_bench.harness.certificate import self_signed
from headrace_bench.harness.wire import (
    API_VERSIONS,
    INIT_PRODUCER_ID,
    METADATA,
    PRODUCE,
    TIMEOUT,
    WireConnection,
    decode_response,
    encode_request,
    produce_fields,
)
from tests.support.bad_batches import BAD_BATCHES
from tests.support.commands import eventually
from tests.support.records import (
    COMPRESSORS,
    YESTERDAY_MS,
    altered,
    batch_of,
    compressed,
    fetch,
    produce,
    stored_values,
)
from tests.support.slow_disk import slow_writes


@pytest.fixture(autouse=True)
def _create(wire, topic):
    wire.create_topic(topic, 2)


@pytest.mark.parametrize("version", range(3, 12))
def test_every_version_appends_and_reports(broker, wire, topic, version):
    for number in range(3):
        answer = produce(wire, topic, batch_of(b"a", b"b"), version=version)
        assert (answer.error_code, answer.base_offset) == (0, 2 * number)
    assert produce(wire, topic, batch_of(b"c"), partition=9, version=version).error_code == 3
    assert stored_values(broker, topic) == [b"a", b"b"] * 3


@pytest.mark.parametrize("version", [3, 8, 11])
def test_each_partition_of_a_request_has_its_own_outcome(wire, topic, version):
    large = compressed(batch_of(bytes(500_000)), 1)  # Checked in a thread, in mid-request.
    batches = [(0, batch_of(b"a")), (1, large), (0, b"junk"), (0, batch_of(b"b"))]
    data = [{"index": index, "records": bytes(batch)} for index, batch in batches]
    topics = [{"name": name, "partition_data": d} for name, d in [("none", []), (topic, data)]]
    topics.append({"name": "missing", "partition_data": data[:1]})
    response = wire.call(PRODUCE, version, acks=1, topic_data=topics)
    assert [
        (t.name, [(p.index, p.error_code, p.base_offset) for p in t.partition_responses])
        for t in response.responses
    ] == [
        ("none", []),
        (topic, [(0, 0, 0), (1, 0, 0), (0, 87, -1), (0, 0, 1)]),
        ("missing", [(0, 3, -1)]),
    ]


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("size", [10, 3_000_000])
def test_compressed_batches_are_checked_and_stored_as_they_came(wire, topic, codec, size):
    batch = compressed(batch_of(bytes(size), b"end"), codec)
    assert (
        produce(wire, topic, altered(batch, record_count=3, last_offset_delta=2)).error_code == 87
    )
    assert produce(wire, topic, batch).error_code == 0
    assert fetch(wire, topic, 0).records[16:] == batch[16:]


def test_a_decompression_bomb_is_refused(wire, topic):
    answer = produce(wire, topic, compressed(batch_of(bytes(260 << 20)), 4))
    assert answer.error_code == 87
    assert "decompress to more than 256 MiB" in answer.error_message


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_a_bad_batch_gets_its_code_and_stores_nothing(broker, wire, topic, name):
    batch, code = BAD_BATCHES[name]
    answer = produce(wire, topic, batch)
    assert (answer.error_code, bool(answer.error_message)) == (code, True)
    assert produce(wire, topic, batch_of(b"next")).base_offset == 0
    assert stored_values(broker, topic) == [b"next"]


def test_the_greatest_timestamp_is_corrected(wire, topic):
    produce(
        wire, topic, altered(batch_of(b"a", timestamp=YESTERDAY_MS), max_timestamp=5, attributes=8)
    )
    header = read_header(memoryview(fetch(wire, topic, 0).records))
    assert (header.max_timestamp, header.attributes) == (YESTERDAY_MS, 0)


def test_acks_0_is_silent_unless_it_fails(broker, wire, topic):
    quiet = {"acks": 0}
    wire.socket.sendall(
        encode_request(PRODUCE, 9, **produce_fields(topic, 0, batch_of(b"a")) | quiet)
    )
    assert produce(wire, topic, batch_of(b"b")).base_offset == 1
    wire.socket.sendall(encode_request(PRODUCE, 9, **produce_fields(topic, 0, b"junk") | quiet))
    with pytest.raises(ConnectionError):
        wire.read_frame()


def test_acks_0_over_tls_keeps_all_that_came_before_a_close_on_a_slow_disk(start, tmp_path):
    pem = self_signed(tmp_path / "loopback.pem")
    with slow_writes(tmp_path, bytes_per_s=2e6):
        broker = start(tls_cert=pem, hot_size="64MiB", max_unsynced="off")
    request = encode_request(
        PRODUCE, 9, **produce_fields("t", 0, batch_of(bytes(20_000))) | {"acks": 0}
    )
    with Admin(broker.address, credentials=Credentials(ca_file=pem)) as admin:
        admin.create_topic("t", partitions=1)
        host, port = broker.address.split(":")
        plain = socket.create_connection((host, int(port)))
        context = ssl.create_default_context(cafile=pem)
        with context.wrap_socket(plain, server_hostname=host) as client:
            for _ in range(2700):
                client.sendall(request)
            socket.socket.shutdown(client, socket.SHUT_WR)
            while socket.socket.recv(client, 65536):
                pass
        eventually(lambda: admin.describe_topic("t").records == 2700)
    broker.kill()


def test_acks_0_stores_the_good_batches_beside_a_bad_one(broker, wire, topic):
    data = [{"index": index, "records": bytes(batch_of(b"a"))} for index in (9, 0)]
    with pytest.raises(ConnectionError):
        wire.call(PRODUCE, 9, acks=0, topic_data=[{"name": topic, "partition_data": data}])
    assert stored_values(broker, topic) == [b"a"]


@pytest.mark.parametrize("durability", ["hot", "disk"])
@pytest.mark.parametrize("part", ["journal", "partitions"])
def test_a_disk_that_refuses_writes_gives_a_retriable_error_until_it_works(start, durability, part):
    broker = start(durability=durability)
    with WireConnection(broker.address) as first, WireConnection(broker.address) as second:
        first.create_topic("t", 1)
        away = (broker.data_dir / part).rename(broker.data_dir / "away")
        first.socket.sendall(encode_request(PRODUCE, 9, **produce_fields("t", 0, batch_of(b"a"))))
        eventually(lambda: "cannot spill" in broker.log)
        assert produce(second, "t", batch_of(b"b")).error_code == 56
        is_waiting = (durability, part) == ("disk", "journal")
        with pytest.raises(ConnectionError) if is_waiting else nullcontext():
            first.read_frame()  # Whoever waits for a sync is cut off, to ask again and be told.
        away.rename(broker.data_dir / part)
        eventually(lambda: produce(second, "t", batch_of(b"c")).error_code == 0)
    assert stored_values(broker, "t") == [b"a", b"c"]


def test_writes_sent_just_before_a_close_are_kept(broker, topic):
    batch = compressed(batch_of(bytes(400_000)), 3)
    request = encode_request(PRODUCE, 9, **produce_fields(topic, 0, batch) | {"acks": 0})
    with WireConnection(broker.address) as wire:
        wire.socket.sendall(request * 20)
        wire.socket.shutdown(1)
        with suppress(ConnectionError):
            wire.read_frame()
    assert len(stored_values(broker, topic)) == 20


def test_producer_ids_are_never_repeated(start):
    ids = []
    for _ in range(2):
        broker = start()
        with WireConnection(broker.address) as wire:
            fields = {"transactional_id": None, "transaction_timeout": TIMEOUT}
            ids += [wire.call(INIT_PRODUCER_ID, v, **fields).producer_id for v in range(5)]
        broker.kill()
    assert len(set(ids)) == 10


@pytest.mark.parametrize("durability", ["hot", "disk"])
def test_pipelined_requests_keep_their_order_however_they_are_cut(start, durability):
    """The sizes straddle the receive buffer's, and together overflow the pool many times."""
    broker = start(durability=durability, max_message_size="3MiB")
    rng = random.Random(0)
    sizes = [10] * 20 + [20_000] * 8 + [262_000, 1_000_000, 2_500_000]
    values = [rng.randbytes(rng.choice(sizes)) for _ in range(300)]
    requests = []
    for value in values:
        requests.append((PRODUCE, rng.choice([7, 7, 9]), produce_fields("t", 0, batch_of(value))))
        if rng.random() < 0.1:
            requests.append(
                (METADATA, 4, {"topics": []}) if rng.random() < 0.5 else (API_VERSIONS, 0, {})
            )
    stream = b"".join(encode_request(k, v, n, **f) for n, (k, v, f) in enumerate(requests))
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        position = 0
        while position < len(stream):
            size = rng.choice([1, 3, 100, 5000, 700_000])
            wire.socket.sendall(stream[position : position + size])
            position += size
        offsets = []
        for number, (key, version, _) in enumerate(requests):
            frame = wire.read_frame()
            assert int.from_bytes(frame[:4]) == number
            if key == PRODUCE:
                [answer] = decode_response(key, version, frame).responses[0].partition_responses
                offsets.append(answer.base_offset)
    assert offsets == list(range(len(values)))
    assert stored_values(broker, "t") == values
