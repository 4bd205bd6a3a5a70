"""Kafka's rules for replicas, on real brokers and a real etcd."""

import time

import pytest

from headrace_bench.harness.wire import WireConnection, produce_fields
from headrace_broker.errors import Code
from tests.support.apis import Api, create_topic, delete_records
from tests.support.clusters import (
    create_on,
    elect_uncleanly,
    metadata,
    paused,
    placement,
    read,
    status,
    stored_bytes,
    wait_until_whole,
    wipe_hot_tier,
    write,
)
from tests.support.commands import eventually
from tests.support.records import batch_of, fetch, list_offset, produce, values_in

VALUES = [b"%d" % n for n in range(100)]


def are_identical(cluster, topic_id, node_ids=(0, 1, 2)):
    copies = {stored_bytes(cluster.brokers[id], topic_id) for id in node_ids}
    return len(copies) == 1 and all(copies)


def led_by(broker, topic, *node_ids):
    eventually(lambda: placement(broker, topic).leader_id in node_ids)
    return placement(broker, topic).leader_id


def test_a_topic_is_spread_and_every_broker_tells_the_same(cluster, topic):
    with WireConnection(cluster.brokers[1].address) as wire:
        assert create_topic(wire, topic, 6, factor=-1).replication_factor == 3
        assert create_topic(wire, "wide", factor=4).error_code == Code.INVALID_REPLICATION_FACTOR
    [told] = {metadata(broker, topic) for broker in cluster.brokers.values()}
    assert [each.port for each in told.brokers] == [cluster.brokers[n].port for n in range(3)]
    assert sorted(each.leader_id for each in told.topics[0].partitions) == [0, 0, 1, 1, 2, 2]
    assert {frozenset(each.isr_nodes) for each in told.topics[0].partitions} == {
        frozenset(range(3))
    }


def test_only_the_leader_serves_and_its_followers_get_the_same_bytes(cluster, topic):
    topic_id = create_on(cluster.brokers[0], topic, (1, 2, 0))
    write(cluster.address, topic, VALUES)
    with WireConnection(cluster.brokers[2].address) as wire:
        assert produce(wire, topic, batch_of(b"stray")).error_code == Code.NOT_LEADER_OR_FOLLOWER
        assert fetch(wire, topic, 0).error_code == Code.NOT_LEADER_OR_FOLLOWER
    assert read(cluster.address, topic) == VALUES
    eventually(lambda: are_identical(cluster, topic_id))


def test_a_write_is_neither_acknowledged_nor_read_until_those_in_sync_have_it(cluster, topic):
    create_on(leader := cluster.brokers[0], topic, (0, 1, 2))
    with WireConnection(leader.address) as first, WireConnection(leader.address) as second:
        with paused(cluster.brokers[2]):
            answer = first.send(Api.Produce, 9, **produce_fields(topic, 0, batch_of(b"all")))
            later = first.send(Api.Metadata, 1, topics=[{"name": topic}])
            assert not produce(second, topic, batch_of(b"one"), acks=1).error_code
            seen = fetch(second, topic, 0)
            assert not seen.records or 2 not in placement(leader, topic).isr_nodes
            assert not answer().responses[0].partition_responses[0].error_code
            assert later().topics[0].partitions[0].isr_nodes == (0, 1)
        eventually(lambda: placement(leader, topic).isr_nodes == (0, 1, 2))
        assert sorted(values_in(fetch(second, topic, 0).records)) == [b"all", b"one"]


@pytest.mark.parametrize(
    ("software", "gap_code"),
    [("other", Code.OUT_OF_ORDER_SEQUENCE_NUMBER), ("librdkafka", Code.NOT_ENOUGH_REPLICAS)],
)
def test_too_few_in_sync_refuse_writes_and_keep_their_order(cluster, topic, software, gap_code):
    """Told of the gap, librdkafka would take a new epoch, and repeat other partitions' batches."""
    create_on(leader := cluster.brokers[0], topic, (0, 1), min_insync_replicas=2)
    with WireConnection(leader.address) as wire:
        wire.call(Api.ApiVersions, 3, client_software_name=software, client_software_version="1")
        producer = wire.new_producer()
        first, second = (batch_of(b"%d" % n, base_sequence=n, **producer) for n in range(2))
        with paused(cluster.brokers[1]):
            late = produce(wire, topic, batch_of(b"late"))
            assert late.error_code == Code.NOT_ENOUGH_REPLICAS_AFTER_APPEND
            assert produce(wire, topic, first).error_code == Code.NOT_ENOUGH_REPLICAS
            assert list_offset(wire, topic, -1).offset == 0
        eventually(lambda: placement(leader, topic).isr_nodes == (0, 1))
        eventually(lambda: list_offset(wire, topic, -1).offset == 1)  # The leader acts on it.
        assert produce(wire, topic, second).error_code == gap_code
        assert [produce(wire, topic, each).base_offset for each in (first, second)] == [1, 2]


def test_an_old_leader_drops_what_only_it_had(cluster, topic):
    topic_id = create_on(old := cluster.brokers[0], topic, (0, 1, 2))
    write(cluster.address, topic, VALUES)
    with WireConnection(old.address) as wire, paused(cluster.brokers[1], cluster.brokers[2]):
        for value in (b"perhaps copied", b"never copied"):  # Each follower is owed one answer.
            assert not produce(wire, topic, batch_of(value), acks=1).error_code
            time.sleep(0.02)
        old.kill()
    led_by(cluster.brokers[1], topic, 1, 2)
    write(cluster.address, topic, [b"after"])
    assert "shortened this copy" in eventually_logged(cluster.start(0), f"copy of {topic}")
    wait_until_whole(cluster)
    assert [v for v in read(cluster.address, topic) if v != b"perhaps copied"] == [
        *VALUES,
        b"after",
    ]
    eventually(lambda: are_identical(cluster, topic_id))


def eventually_logged(broker, words):
    return eventually(lambda: next((x for x in broker.log.splitlines() if words in x), None))


def test_a_retry_after_a_failover_is_not_stored_twice(cluster, topic):
    create_on(old := cluster.brokers[1], topic, (1, 2, 0))
    with WireConnection(old.address) as wire:
        batch = batch_of(b"once", base_sequence=0, **wire.new_producer())
        assert produce(wire, topic, batch).base_offset == 0
        assert not delete_records(wire, topic, 0).error_code
    assert old.stop() == 0
    assert placement(cluster.brokers[2], topic).leader_id == 2  # At once, since the stop was clean.
    with WireConnection(cluster.brokers[2].address) as wire:
        again = produce(wire, topic, batch)
        assert (again.error_code, again.base_offset) == (0, 0)
    assert read(cluster.address, topic) == [b"once"]


def test_deleted_records_stay_deleted_under_the_next_leader(cluster, topic):
    create_on(old := cluster.brokers[2], topic, (2, 0, 1))
    write(cluster.address, topic, VALUES)
    with WireConnection(old.address) as wire:
        assert delete_records(wire, topic, 90).low_watermark == 90
    assert old.stop() == 0
    assert read(cluster.address, topic) == VALUES[90:]


def test_a_broker_that_lost_its_hot_tier_does_not_lead_before_it_has_caught_up(cluster, topic):
    topic_id = create_on(cluster.brokers[0], topic, (0, 1), min_insync_replicas=2)
    write(cluster.address, topic, VALUES)
    for node_id in (1, 0):
        cluster.brokers[node_id].kill()
    wipe_hot_tier(cluster.brokers[0])
    cluster.start(0)

    def waits_for():
        [found] = [p for p in status(cluster.brokers[0])["partitions"] if p["topic"] == topic]
        return found["leader"] is None and found["waiting_for"]

    assert eventually(waits_for) == [1]
    cluster.start(1)
    wait_until_whole(cluster)
    assert placement(cluster.brokers[0], topic).leader_id == 1
    assert read(cluster.address, topic) == VALUES
    assert topic not in [each["topic"] for each in status(cluster.brokers[0])["partitions"]]
    eventually(lambda: are_identical(cluster, topic_id, (0, 1)))


def test_a_replica_that_fell_behind_leads_only_if_the_operator_says_so(cluster, topic):
    create_on(cluster.brokers[0], topic, (0, 1))
    write(cluster.address, topic, VALUES[:10])
    assert cluster.brokers[1].stop() == 0
    write(cluster.address, topic, VALUES[10:])
    assert cluster.brokers[0].stop() == 0
    behind = cluster.start(1)
    elect_uncleanly(behind, topic)
    assert [each["topic"] for each in status(behind)["partitions"] if each["loss"]] == [topic]
    cluster.start(0)
    wait_until_whole(cluster)
    assert read(cluster.address, topic) == VALUES[:10]
