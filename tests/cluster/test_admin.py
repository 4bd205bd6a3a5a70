"""The Python client and the commands, at any broker of a cluster that asks who you are."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pyarrow.parquet as pq
import pytest

import headrace
from headrace_broker.access.acls import Op, Resource
from headrace_broker.metadata.internal_topics import index_for
from tests.support.access import GUARDED, ROOT, acl, add_root, grant, logged_in, new_user
from tests.support.commands import headrace_command, succeeds
from tests.support.tables import numbered, publish, read_table

GROUPS = ["a", "b", "c", "d"]


@pytest.fixture
def guarded(start_cluster, tmp_path, monkeypatch):
    add_root(tmp_path / "cluster" / "0")
    cluster = start_cluster(0, **GUARDED)
    for node_id in range(2):
        cluster.start(node_id)
    monkeypatch.setenv("HEADRACE_USER", ROOT.user)
    monkeypatch.setenv("HEADRACE_PASSWORD", ROOT.password)
    return cluster


def test_every_broker_answers_for_all_and_guards_alike(guarded, tmp_path):
    first, second = guarded.brokers.values()
    admins = [headrace.Admin(each.address) for each in (first, second)]
    at = ("--broker", second.address)
    succeeds("topic", "create", "t", "--partitions", 2, "--replication-factor", 2, *at)
    with pytest.raises(headrace.InvalidArgument, match="cannot hold 3 replicas"):
        admins[0].create_topic("wide", replication_factor=3)
    for index in range(2):
        publish(first, "t", *[numbered(5)] * (index + 1), partition=index)
    for admin in admins:
        [topic] = admin.list_topics()
        assert [(p.end_offset, sorted(p.in_sync)) for p in topic.partitions] == [
            (1, [0, 1]),
            (2, [0, 1]),
        ]
        assert {p.leader for p in topic.partitions} == {0, 1}
        assert admin.list_groups() == []
        with pytest.raises(headrace.GroupNotFound):
            admin.delete_group("a")
    with pytest.raises(headrace.DataError, match="id"):
        publish(second, "t", {"id": ["text"]})
    succeeds("export", "t", tmp_path / "t.parquet", *at)
    assert pq.read_table(tmp_path / "t.parquet").num_rows == 15

    assert {index_for(name) % 2 for name in GROUPS} == {0, 1}  # Each broker coordinates some.
    for name, to in zip(GROUPS, ("earliest", 1, "latest", datetime(2001, 1, 1)), strict=True):
        admins[0].reset_group(name, to, topic="t")
    for admin in admins:
        assert [(g.name, g.lag) for g in admin.list_groups()] == [
            *zip(GROUPS, (3, 1, 0, 3), strict=True)
        ]
    with headrace.Consumer(second.address, "t", group="b") as consumer:
        assert consumer.poll(60).offset == 1
        for admin in admins:
            assert {each.member_id for each in admin.describe_group("b").offsets} != {None}
            with pytest.raises(headrace.GroupNotEmpty):
                admin.reset_group("b", 0)
    for name in GROUPS[:2]:
        admins[1].delete_group(name)
    assert [each.name for each in admins[0].list_groups()] == GROUPS[2:]

    with logged_in(first.address, ROOT) as root:
        user = new_user(root)
        for broker in (first, second):
            admin = headrace.Admin(broker.address, credentials=user)
            assert admin.list_topics() == admin.list_groups() == []
            with pytest.raises(headrace.AccessDenied):
                admin.delete_group("c")
            with pytest.raises(headrace.AccessDenied):
                read_table(broker, "t", credentials=user)
        grant(root, acl(user.user, Op.READ, Resource.TOPIC, "t"))
    for transport in ("local", "network"):
        assert read_table(second, "t", credentials=user, transport=transport).num_rows == 15


def test_a_partition_without_a_leader_is_named(start_cluster, monkeypatch):
    cluster = start_cluster(2)
    admin = headrace.Admin(cluster.address)
    kept = admin.create_topic("kept", replication_factor=2).name
    topic = admin.create_topic("t", partitions=2, replication_factor=1)
    [lost] = [each.index for each in topic.partitions if each.leader == 0]
    admin.reset_group("g", 0, topic="t")
    with headrace.Producer(cluster.brokers[0].address) as producer:
        producer.send_table(kept, numbered(2))
        producer.flush()
        cluster.brokers[0].kill()
        producer.send_table(kept, numbered(2).append_column("new", [[1, 2]]))  # It asks again.
    assert admin.describe_topic(kept).records == 2

    at, cause = ("--broker", cluster.address), f"partition {lost} of 't' has no leader"
    described = headrace_command("topic", "describe", "t", "--json", *at)
    assert cause in described.stderr
    partition = json.loads(described.stdout)["partitions"][lost]
    assert (partition["leader"], partition["end_offset"]) == (None, None)
    assert admin.describe_group("g").offsets[lost].lag is None
    for module in ("connection.bootstrap", "consumer"):
        monkeypatch.setattr(f"headrace.{module}.FAILOVER_S", 0.3)
    for attempt in (
        lambda: admin.create_snapshot("t", "s"),
        lambda: admin.reset_group("g", 0),
        lambda: publish(cluster, "t", numbered(1)),
        lambda: read_table(cluster, "t", reconnect_timeout=0.3),
        lambda: list(headrace.Consumer(cluster.brokers[1].address, "t", follow=False)),
    ):
        with pytest.raises(headrace.BrokerUnavailable, match=cause):
            attempt()
    producer = headrace.Producer(cluster.brokers[1].address, timeout=0.3)
    producer.send("t", b"", partition=lost)
    with pytest.raises(headrace.DeliveryFailed, match=cause):
        producer.close()


def test_producers_that_race_on_every_broker_make_one_table_topic_that_keeps_its_data(
    cluster, topic
):
    with ThreadPoolExecutor() as threads:
        brokers = cluster.brokers.values()
        list(threads.map(lambda broker: publish(broker, topic, numbered(5)), brokers))
    described = headrace.Admin(cluster.brokers[0].address).describe_topic(topic)
    assert (described.config["retention.ms"], described.records) == ("-1", 3)
