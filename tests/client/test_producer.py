import asyncio

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import headrace
from headrace.records.batch import HEADER_BYTES
from headrace.records.kernel import list_records
from headrace_bench.harness.process import free_ports
from tests.support.records import stored_values
from tests.support.tables import numbered, publish, read_table


def test_bytes_text_and_dicts_arrive_in_order(broker, topic):
    with headrace.Producer(broker.address, compression="zstd") as producer:
        producer.send(topic, b"bytes", key=b"k", headers={"h": "v"})
        producer.send(topic, "tëxt")
        producer.send(topic, {"n": np.int64(1), "xs": np.arange(2)})
    first, second, third = stored_values(broker, topic)
    assert (first, second.decode()) == (b"bytes", "tëxt")
    assert msgpack.unpackb(third) == {"n": 1, "xs": [0, 1]}


def test_pyarrow_pandas_and_dicts_make_the_same_table(broker, topic):
    data = {"id": np.arange(3), "name": ["a", None, "c"]}
    publish(broker, topic, pa.table(data), pd.DataFrame(data, index=[7, 8, 9]), data)
    assert read_table(broker, topic) == pa.concat_tables([pa.table(data)] * 3)


def test_every_table_lands_aligned(broker, wire, topic):
    publish(broker, topic, *[numbered(rows) for rows in (0, 1, 2, 480, 490, 500, 1000, 200_000)])
    position = 0
    for _, batch in wire.read_partition(topic, 0):
        [(_, _, at, size)] = list_records(batch[HEADER_BYTES:])
        assert (position + HEADER_BYTES + at) % 8 == 0
        assert size <= 900 * 1024
        position += len(batch)


async def test_it_works_from_asyncio(broker, topic):
    async with headrace.Producer(broker.address) as producer:
        tables = asyncio.create_task(producer.asend_table(topic + "-t", numbered(100_000)))
        for number in range(100):
            await producer.asend(topic, b"%d" % number)
        await producer.aflush()
        assert len(stored_values(broker, topic)) == 100
        await tables
    assert read_table(broker, topic + "-t") == numbered(100_000)


def test_leaving_the_block_raises_on_a_refused_record(broker, topic):
    refused = pytest.raises(headrace.DeliveryFailed, match=r"1 record.*max\.message\.bytes")
    with refused, headrace.Producer(broker.address) as producer:
        producer.send(topic, bytes(2_000_000))


def test_a_broker_that_dies_fails_the_flush(start):
    broker = start()
    producer = headrace.Producer(broker.address, timeout=3)
    producer.send("t", b"first")
    producer.flush()
    broker.kill()
    producer.send("t", b"second")
    with pytest.raises(headrace.DeliveryFailed, match="check that the broker is running"):
        producer.close()
    with pytest.raises(headrace.Error, match="closed"):
        producer.send("t", b"third")


def test_a_missing_topic_is_named_where_creation_is_off(start):
    with pytest.raises(headrace.TopicNotFound, match="no topic 't'"):
        headrace.Producer(start(auto_create_topics=False).address).send("t", b"")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p, t: p.send(t, 5), "cannot send a int"),
        (lambda p, t: p.send(t, {"x": object()}), "no form for object"),
        (lambda p, t: p.send(t, b"", key=5), "cannot send this record"),
        (lambda p, t: p.send(t, b"", partition=9), "no partition 9"),
        (lambda p, t: p.send("no spaces", b""), "not a legal topic name"),
        (lambda p, t: p.send_table(t, {"a": [1], "b": [1, 2]}), "equally long arrays"),
        (lambda p, t: p.send_table(t, 5), "cannot make a table of this int"),
        (lambda p, t: p.send_table(t, {}), "needs columns"),
    ],
)
def test_misuse_is_an_invalid_argument(broker, topic, misuse, message):
    with (
        headrace.Producer(broker.address) as producer,
        pytest.raises(headrace.InvalidArgument, match=message),
    ):
        misuse(producer, topic)


@pytest.mark.parametrize(
    "use",
    [
        lambda address: headrace.Producer(address).send("t", b""),
        lambda address: headrace.Admin(address).create_topic("t"),
        lambda address: headrace.Stream(address, "t", batch_size=1),
    ],
)
def test_an_unreachable_broker_is_named(use):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(headrace.BrokerUnavailable, match=f"{address}.*headrace serve"):
        use(address)
