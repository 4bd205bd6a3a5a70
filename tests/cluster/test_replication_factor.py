"""Topics gain replicas as brokers join, unless their factor was chosen, and it can be changed."""

import asyncio
import json
from uuid import uuid4

import pytest

import headrace
from headrace_bench.harness.headrace import Headrace
from headrace_broker.controller.default_factor import classify
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import BrokerRecord, TopicSpec
from headrace_broker.metadata.stores.embedded import SharedEmbeddedStore
from headrace_broker.metadata.stores.etcd import EtcdStore
from headrace_broker.metadata.stores.store import Put
from tests.cluster.test_operations import reassign
from tests.support.clusters import create_on, metadata, read, wait_until_whole, write
from tests.support.commands import eventually, fails, succeeds

VALUES = [b"%d" % n for n in range(20)]


def factors(broker):
    """Return, by topic, the counts of replicas and of in-sync replicas that its partitions have."""
    return {
        topic.name: {len(ids) for each in topic.partitions for ids in (each.replicas, each.in_sync)}
        for topic in headrace.Admin(broker.address).list_topics()
        if not topic.name.startswith("__")
    }


async def forget_who_chose(etcd):
    """Rewrite the topics' records as the first release wrote them."""
    store = EtcdStore([etcd.url], prefix="/headrace")
    try:
        for entry in (await store.list("state/topics/")).entries:
            spec = json.loads(entry.value)
            spec.pop("has_default_factor", None)
            await store.commit({}, [Put(entry.key, json.dumps(spec).encode())])
    finally:
        await store.close()


def test_topics_gain_replicas_as_brokers_join_unless_theirs_were_chosen(
    start_cluster, tmp_path, hot_dir
):
    cluster = start_cluster(0)
    with Headrace(tmp_path / "cluster" / "0", hot_dir=hot_dir, hot_size="8MiB") as single:
        write(single.address, "brought", VALUES)
    admin = headrace.Admin((first := cluster.start(0)).address)
    admin.create_topic("old-default")
    cluster.start(1)
    admin.create_topic("old-default-of-two")
    admin.create_topic("old-chosen", replication_factor=1)
    admin.alter_topic("old-default", config={"retention.ms": 987654321})
    asyncio.run(forget_who_chose(cluster.etcd))
    admin.create_topic("default", partitions=3)
    admin.create_topic("chosen", replication_factor=2)
    create_on(first, "assigned", (0,))
    write(first.address, "first-use", VALUES)
    cluster.start(2)
    widened = ("brought", "old-default", "old-default-of-two", "default", "first-use")
    expected = {name: {3} for name in widened} | {"old-chosen": {1}, "chosen": {2}, "assigned": {1}}
    eventually(lambda: factors(first) == expected)
    wait_until_whole(cluster)
    assert factors(first) == expected
    first.kill()
    assert read(cluster.address, "brought") == read(cluster.address, "first-use") == VALUES


def test_the_replication_factor_is_raised_and_lowered(cluster, topic):
    broker = cluster.brokers[0]
    admin, at = headrace.Admin(broker.address), ("--broker", broker.address)
    admin.create_topic(topic, partitions=3)
    write(cluster.address, topic, VALUES)
    for factor in (1, 3, 2):
        succeeds("topic", "alter", topic, "--replication-factor", factor, *at)
        assert factors(broker)[topic] == {factor}
        assert read(cluster.address, topic) == VALUES
    partitions = admin.alter_topic(topic, partitions=4, replication_factor=1).partitions
    assert len(partitions) == 4
    eventually(lambda: factors(broker)[topic] == {1})
    assert {each.leader_id for each in metadata(broker, topic).topics[0].partitions} == {0, 1, 2}
    assert "3 broker(s) cannot hold 4" in fails(
        "topic", "alter", topic, "--replication-factor", 4, *at
    )
    with pytest.raises(headrace.InvalidArgument, match="keeps 3 replicas"):
        admin.alter_topic("__consumer_offsets", replication_factor=1)


def test_a_reassignment_to_fewer_replicas_is_not_undone(cluster, topic):
    admin = headrace.Admin((broker := cluster.brokers[0]).address)
    admin.create_topic(topic)
    assert not reassign(broker, topic, (1,))
    eventually(lambda: factors(broker)[topic] == {1})
    admin.alter_topic(topic, config={"retention.ms": 987654321})  # The controller looks again.
    wait_until_whole(cluster)
    assert factors(broker)[topic] == {1}


def test_a_single_broker_takes_only_a_factor_of_one(broker, topic):
    headrace.Admin(broker.address).create_topic(topic)
    change = ("topic", "alter", topic, "--broker", broker.address, "--replication-factor")
    succeeds(*change, 1)
    assert "cannot hold 2 replicas" in fails(*change, 2)


async def test_classifying_older_topics_is_linear_and_gives_way_to_an_election(tmp_path):
    cache, asked = MetadataCache(SharedEmbeddedStore(tmp_path / "cluster.db")), []
    names, first_revision = [f"t{number}" for number in range(10)], cache.store.first_revision
    cache.store.first_revision = lambda key: asked.append(key) or first_revision(key)

    async def unclassified_after(is_interrupted):
        classifying = asyncio.create_task(classify(cache, names, is_interrupted=is_interrupted))
        following = asyncio.create_task(cache.run())
        await classifying
        following.cancel()
        return sum(cache.topics[name].has_default_factor is None for name in names)

    try:
        members = [cache.members.change(node_id, BrokerRecord("")) for node_id in range(5)]
        topics = [cache.topics.change(name, TopicSpec(uuid4(), {}, ((0,),))) for name in names]
        await cache.store.commit({}, [*members, *topics])
        await cache.load()
        assert await unclassified_after(lambda: len(asked) >= 5 + 3) == 7
        asked.clear()
        assert (await unclassified_after(lambda: False), len(asked)) == (0, 5 + 7)
    finally:
        await cache.store.close()
