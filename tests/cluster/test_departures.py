"""librdkafka goes on when a broker dies, because that broker stays in its metadata for a while."""

import subprocess
import sys
from contextlib import AsyncExitStack
from uuid import uuid4

from confluent_kafka.admin import AdminClient

from headrace_broker.controller.departures import LISTED_S, Departures, departed
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import BrokerRegistration, Listener
from headrace_broker.metadata.stores.embedded import SharedEmbeddedStore
from tests.support.clusters import client_settings, coordinator_of, create_on, metadata, placement
from tests.support.commands import eventually

# In a process of its own, since a producer that hangs there cannot be interrupted.
_TWO_COMMITS = """
import sys
from confluent_kafka import Consumer, Producer, TopicPartition
address, name, topic = sys.argv[1:]
producer = Producer({"bootstrap.servers": address, "transactional.id": name, "log_level": 0})
consumer = Consumer({"bootstrap.servers": address, "group.id": "readers"})
group = consumer.consumer_group_metadata()
consumer.close()
producer.init_transactions(30)
for offset in (1, 2):
    producer.list_topics(timeout=30)
    producer.begin_transaction()
    producer.send_offsets_to_transaction([TopicPartition(topic, 0, offset)], group, 30)
    producer.commit_transaction(30)
    print(offset, flush=True)
    sys.stdin.readline()
"""


def test_a_transaction_finds_the_next_coordinator_of_its_group(cluster, topic):
    dead = coordinator_of(cluster.brokers[0], "readers")
    alive = cluster.brokers[survivor := (dead + 1) % 3]
    names = (f"writer-{n}" for n in range(100))
    name = next(n for n in names if coordinator_of(alive, n, is_transaction=True) == survivor)
    create_on(alive, topic, (survivor,))
    command = [sys.executable, "-c", _TWO_COMMITS, alive.address, name, topic]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        try:
            assert client.stdout.readline() == b"1\n"
            cluster.brokers[dead].kill()
            eventually(lambda: coordinator_of(alive, "readers") != dead)
            assert client.communicate(timeout=40)[0] == b"2\n"
        finally:
            client.kill()


def test_only_librdkafka_is_told_of_a_dead_broker_and_never_as_a_leader(cluster, topic):
    create_on(cluster.brokers[0], topic, (2,))
    cluster.brokers[2].kill()
    eventually(lambda: placement(cluster.brokers[0], topic).leader_id == -1)
    assert cluster.brokers[1].stop() == 0
    newcomer = cluster.start(1)  # It has never seen broker 2 running.
    assert [each.node_id for each in metadata(newcomer).brokers] == [0, 1]
    found = AdminClient(client_settings(newcomer.address)).list_topics(topic, timeout=30)
    assert sorted(found.brokers) == [0, 1, 2]
    assert found.controller_id != 2
    assert found.topics[topic].partitions[0].leader == -1


async def test_a_departed_broker_is_listed_for_a_limited_time_after_each_departure(tmp_path):
    cache, listeners = (
        MetadataCache(SharedEmbeddedStore(tmp_path / "cluster.db")),
        (Listener("host", 9092),),
    )
    ports = {"http_port": 1, "feed_socket": "", "peer_host": "host", "peer_port": 2}
    running = BrokerRegistration(folder_id=uuid4(), run_id=uuid4(), listeners=listeners, **ports)
    departures = Departures(cache)

    async def listed_at(now, registration):
        await cache.store.commit({}, [cache.live.change(7, registration)])
        await cache.load()
        await cache.store.commit({}, departures.changes(now=now))
        await cache.load()
        return departed(cache)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(cache.store.close)
        assert await listed_at(0, running) == {}
        assert await listed_at(10, None) == {7: listeners}
        assert await listed_at(20, running) == {}
        assert await listed_at(30, None) == {7: listeners}
        assert await listed_at(29 + LISTED_S, None) == {7: listeners}
        assert await listed_at(30 + LISTED_S, None) == {}
