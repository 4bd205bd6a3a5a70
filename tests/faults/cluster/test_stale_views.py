"""Broker 0 keeps its lease and hears nothing from etcd, so it takes itself for what it once was."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.internal_topics import index_for
from headrace_broker.metadata.partition_state import IsrPolicy, led_by, with_isr
from headrace_broker.metadata.stores.etcd import EtcdStore
from headrace_broker.metadata.topics import TRANSACTIONS_TOPIC
from tests.faults.cluster.networks import loopback
from tests.faults.cluster.site import NODES, Site
from tests.support.apis import Transactor
from tests.support.clusters import coordinator_of, create_on, placement, read, wait_until_whole
from tests.support.commands import eventually
from tests.support.records import batch_of, produce

_DEAFNESS = """
import asyncio, pathlib
from headrace_broker.errors import Code
from headrace_broker.metadata.stores.etcd import EtcdStore
async def watch(*arguments, watch=EtcdStore.watch, **options):
    async for changes in watch(*arguments, **options):
        while pathlib.Path(__file__).with_name("deaf").exists():
            await asyncio.sleep(0.01)
        yield changes
EtcdStore.watch = watch
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, hot_root):
    folder = tmp_path_factory.mktemp("stale")
    settings = {"lease_time": "30s", "replica_lag_time": "30s", "leader_balance_interval": "off"}
    with (
        loopback(len(NODES)) as places,
        Site(folder, places, planted=_DEAFNESS, hot_dir=hot_root / folder.name, **settings) as site,
    ):
        yield site
    assert site.logged("Traceback") == []
    shutil.rmtree(folder)
    shutil.rmtree(hot_root / folder.name)


@pytest.fixture
def wires(site):
    wait_until_whole(site)
    with (
        WireConnection(site.brokers[0].address) as stale,
        WireConnection(site.brokers[1].address) as fresh,
    ):
        yield stale, fresh


@pytest.fixture
def producer(site, wires, topic):
    """One whose coordinator is broker 0."""
    coordinator_of(site.brokers[0], topic, is_transaction=True)
    asyncio.run(_elect(site, TRANSACTIONS_TOPIC, index_for(topic), 0))
    producer = Transactor(wires[0], topic)
    eventually(lambda: not producer.init())
    return producer


async def _elect(site, topic, index, leader, isr=NODES):
    """Do as a controller would."""
    cache = MetadataCache(EtcdStore([site.etcd.url], prefix="/headrace"))
    await cache.load()
    old = cache.partition_state(part := (cache.topics[topic].id, index))
    new = led_by(with_isr(old, isr, IsrPolicy(2)), leader)
    change = cache.partition_states.change(part, new)
    assert await cache.store.commit(cache.partition_states.if_unchanged(part), [change])
    await cache.store.close()


@contextmanager
def moved_unbeknown(site, topic, index):
    """Give a partition to broker 1. Yield a way to ask broker 0, which hears of that soon after."""
    (deaf := site.stall_file(0).with_name("deaf")).touch()

    def ask(request):
        with ThreadPoolExecutor(1) as thread:
            wait([answer := thread.submit(request)], timeout=0.5)
            deaf.unlink()
            return answer.result()

    try:
        asyncio.run(_elect(site, topic, index, 1, (1, 2)))
        yield ask
    finally:
        deaf.unlink(missing_ok=True)


def through(wire, producer, request):
    """Repeat a request to one broker until it succeeds."""
    usual, producer.wire = producer.wire, wire
    eventually(lambda: not request())
    producer.wire = usual


@pytest.mark.parametrize("commit", [True, False])
def test_an_old_leader_cannot_end_what_only_the_new_one_has(site, wires, producer, topic, commit):
    create_on(site.brokers[0], topic, (0, 1, 2))
    with moved_unbeknown(site, topic, 0) as ask:
        assert not producer.add(topic)
        through(wires[1], producer, lambda: producer.send(topic, b"first"))
        ask(lambda: producer.end(commit))
    eventually(lambda: not producer.end(commit))
    assert not producer.add(topic)
    through(wires[1], producer, lambda: producer.send(topic, b"second"))
    assert not producer.end(not commit)
    assert read(site.address, topic) == [b"first" if commit else b"second"]


def test_an_old_coordinator_does_not_take_a_commit_for_a_retry(site, wires, producer, topic):
    create_on(site.brokers[0], topic, (1, 2, 0))
    assert not producer.add(topic)
    assert not producer.end(True)
    with moved_unbeknown(site, TRANSACTIONS_TOPIC, index_for(topic)) as ask:
        through(wires[1], producer, lambda: producer.add(topic))
        assert ask(lambda: producer.end(True))


def test_an_old_coordinator_does_not_add_to_what_has_ended(site, wires, producer, topic):
    create_on(site.brokers[0], topic, (1, 2, 0))
    assert not producer.add(topic)
    with moved_unbeknown(site, TRANSACTIONS_TOPIC, index_for(topic)) as ask:
        through(wires[1], producer, lambda: producer.end(True))
        assert ask(lambda: producer.add(topic))


def test_no_batch_overtakes_a_producers_first_that_was_cut(site, wires, topic):
    create_on(site.brokers[0], topic, (0, 1, 2))
    identity = wires[0].new_producer()
    first, second = (batch_of(b"%d" % n, base_sequence=n, **identity) for n in range(2))
    with moved_unbeknown(site, topic, 0):
        eventually(lambda: produce(wires[1], topic, batch_of(b"new")).base_offset >= 0)
        assert produce(wires[0], topic, first, acks=1).base_offset == 0
    eventually(lambda: 0 in placement(site.brokers[1], topic).isr_nodes)
    asyncio.run(_elect(site, topic, 0, 0))
    eventually(lambda: wires[0].is_led(topic, 0))
    assert produce(wires[0], topic, second).error_code == Code.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert [produce(wires[0], topic, each).base_offset for each in (first, second)] == [1, 2]
