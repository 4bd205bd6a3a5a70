"""Each cause is planted, and must be the one that is named."""

import threading
import time

import msgpack
import numpy as np
import pytest

import headrace
from headrace_bench.loader.proxy import delaying_proxy
from tests.support.profiles import report
from tests.support.slow_disk import slow_disk
from tests.support.tables import numbered, publish

ROWS = 1_000_000


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(address, topic, *, step_s=0.001, **options):
        stream = headrace.Stream(address, topic, **{"batch_size": 50_000} | options)
        with stream, headrace.profile(tmp_path / "trace.json"):
            for _ in stream:
                time.sleep(step_s)
        return report(tmp_path / "trace.json")["diagnosis"]

    return diagnose


@pytest.mark.parametrize("transport", ["local", "network"])
def test_a_slow_model_is_compute_bound(broker, topic, diagnose, transport):
    publish(broker, topic, numbered(ROWS // 10))
    found = diagnose(broker.address, topic, batch_size=5000, step_s=0.15, transport=transport)
    assert found["cause"] == "compute"


def test_a_producer_that_stops_is_named(broker, topic, diagnose):
    publish(broker, topic, numbered(1000))
    found = diagnose(broker.address, topic, batch_size=100, follow=True, idle_timeout=1)
    assert found["cause"] == "producer"


def test_a_slow_producer_is_named(broker, topic, diagnose):
    def trickle():
        with headrace.Producer(broker.address) as producer:
            for number in range(1, 10):
                time.sleep(0.1)
                producer.send_table(topic, numbered(100, 100 * number))
                producer.flush()

    publish(broker, topic, numbered(100))
    (thread := threading.Thread(target=trickle)).start()
    found = diagnose(broker.address, topic, batch_size=100, follow=True, idle_timeout=1)
    thread.join()
    assert found["cause"] == "producer"


@pytest.mark.parametrize(("transport", "shuffle"), [("local", False), ("network", True)])
def test_a_slow_tier_is_named(start, tmp_path, diagnose, transport, shuffle):
    broker = start()
    publish(broker, "t", numbered(ROWS))
    broker.stop()
    with slow_disk(tmp_path, 0.1):
        broker = start()
    assert diagnose(broker.address, "t", transport=transport, shuffle=shuffle)["cause"] == "tier"


@pytest.mark.parametrize("from_disk", [False, True])
def test_a_narrow_link_is_named_whatever_the_tier(start, diagnose, from_disk):
    broker = start(hot_size="8MiB" if from_disk else "64MiB")
    publish(broker, "t", numbered(ROWS))
    with delaying_proxy([broker.port, broker.http_port], 0, 10e6) as address:
        found = diagnose(address, "t", transport="network", transform=lambda batch: batch)
    assert found["cause"] == "bandwidth"
    assert "network" in found["summary"]


@pytest.mark.parametrize("transport", ["local", "network"])
def test_a_slow_transform_is_named(broker, topic, diagnose, transport):
    def decode(batch):
        time.sleep(0.05)
        return batch

    publish(broker, topic, numbered(ROWS))
    options = {"transform": decode, "transform_threads": 1, "transport": transport}
    found = diagnose(broker.address, topic, **options)
    assert found["cause"] == "decoding"
    assert "transform" in found["summary"]


def test_a_loaders_own_work_is_put_down_to_the_loader(torch, broker, topic, tmp_path):
    publish(broker, topic, numbered(1000))
    stream = headrace.Stream(broker.address, topic, batch_size=100)
    loader = torch.utils.data.DataLoader(stream, None, collate_fn=lambda _: time.sleep(0.1))
    with headrace.profile(tmp_path / "trace.json"):
        list(loader)
    assert report(tmp_path / "trace.json")["diagnosis"]["cause"] == "loader"


def test_decoding_rows_is_named(broker, topic, diagnose):
    """The broker decodes the formats ahead of the loop, so only a function can be slow in it."""
    row = {f"field-{n}": float(x) for n, x in enumerate(np.arange(20))}
    with headrace.Producer(broker.address) as producer:
        for _ in range(30_000):
            producer.send(topic, row)
    found = diagnose(broker.address, topic, batch_size=5000, decode=msgpack.unpackb)
    assert found["cause"] == "decoding"
    assert "send_table" in found["advice"]
