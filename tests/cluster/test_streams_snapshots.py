"""What a cluster's snapshots hold, and when they refuse to be read."""

import asyncio
import json
from itertools import islice

import pytest

import headrace
from headrace.tables.blocks import encode_block
from headrace_bench.harness.wire import WireConnection
from headrace_broker.metadata.stores.etcd import EtcdStore
from headrace_broker.settings import Settings
from tests.support.clusters import create_on, elect_uncleanly, wait_until_whole
from tests.support.commands import eventually
from tests.support.records import batch_of, produce
from tests.support.tables import ids_of, numbered, publish, read_table

HASTY = {"retention_check_interval": "50ms"}


def links_in(cluster):
    async def keys():
        store = EtcdStore([cluster.etcd.url], prefix=Settings().etcd_prefix, tls=None)
        try:
            return [entry.key for entry in (await store.list("")).entries]
        finally:
            await store.close()

    return [key for key in asyncio.run(keys()) if "link" in key]


def test_holds_bind_the_next_leader_and_run_out_there(start_cluster):
    cluster = start_cluster(2, **HASTY, stream_hold_time="3s", snapshot_expiry="2s")
    first, second = cluster.brokers.values()
    names = ("pinned", "open", "abandoned", "brief", "canary")
    for name in names:
        create_on(first, name, (0, 1))
        publish(cluster, name, numbered(10))
    admin = headrace.Admin(cluster.address)
    admin.create_snapshot("pinned", "s", pinned=True)
    admin.create_snapshot("brief", "s")
    stream, abandoned = (headrace.Stream(first.address, n, batch_size=10) for n in names[1:3])
    abandoned._snapshots.holds[0].thread_group.stop()  # As when its trainer is killed.
    with headrace.Stream(first.address, "open", batch_size=9, follow=True, idle_timeout=0) as last:
        assert len(list(last)) == 2
        assert links_in(cluster)
    for name in names:
        admin.alter_topic(name, config={"retention.ms": 1})
    assert first.stop() == 0

    def kept():
        return [each.name for each in admin.list_topics() if each.records]

    eventually(lambda: kept() == ["open", "pinned"])
    assert ids_of(stream) == ids_of([read_table(second, "pinned", snapshot="s")])
    with pytest.raises(headrace.SnapshotUnavailable, match="has expired"):
        read_table(second, "brief", snapshot="s")
    with pytest.raises(headrace.SnapshotUnavailable, match="no longer"):
        list(abandoned)
    stream.close()
    admin.drop_snapshot("pinned", "s")
    eventually(lambda: not kept() and not links_in(cluster))


def test_a_snapshot_whose_records_were_lost_never_gives_their_successors(start_cluster):
    cluster = start_cluster(2)
    create_on(cluster.brokers[0], "t", (0, 1))
    publish(cluster, "t", numbered(4))
    admin = headrace.Admin(cluster.address)
    admin.create_snapshot("t", "early")
    assert cluster.brokers[1].stop() == 0
    publish(cluster, "t", numbered(4, 4))
    stream = headrace.Stream(cluster.address, "t", batch_size=8, snapshot="late")
    following = headrace.Stream(cluster.address, "t", batch_size=8, follow=True)
    assert ids_of(islice(following, 1)) == [list(range(8))]
    assert cluster.brokers[0].stop() == 0
    elect_uncleanly(cluster.start(1), "t")
    publish(cluster, "t", numbered(4, 100), numbered(4, 104))
    fresh = headrace.Stream(cluster.address, "t", batch_size=8)
    for attempt in (
        lambda: list(stream),
        lambda: next(iter(following)),
        lambda: read_table(cluster, "t", snapshot="late"),
        lambda: fresh.load_state_dict(stream.state_dict()),
    ):
        with pytest.raises(headrace.SnapshotUnavailable, match="has lost records"):
            attempt()
    assert read_table(cluster, "t", snapshot="early") == numbered(4)
    assert ids_of(fresh) == [[0, 1, 2, 3, *range(100, 104)], [*range(104, 108)]]


def value(decode, id):
    if decode:
        return json.dumps({"id": id}).encode()
    return encode_block(numbered(1, id).to_batches()[0]).to_pybytes()


def test_a_leader_that_has_compacted_otherwise_gives_the_same_rows_or_none(start_cluster):
    cluster = start_cluster(2, **HASTY)
    cluster.start(2, retention_check_interval="1h")
    first, admin = cluster.brokers[0], headrace.Admin(cluster.address)
    kinds = {"tables": None, "rows": "json", "held": "json"}
    with WireConnection(first.address) as wire:
        for name, decode in kinds.items():
            create_on(first, name, (0, 1) if name == "held" else (0, 2), segment_ms=50)
            values = [value(decode, id) for id in range(3)]
            produce(wire, name, batch_of(*values, keys=[b"a", b"a", b"b"]))
    wait_until_whole(cluster)

    def ids(name, **options):
        return read_table(cluster, name, decode=kinds[name], **options)["id"].to_pylist()

    admin.alter_topic("held", config={"cleanup.policy": "compact", "min.compaction.lag.ms": 10**9})
    assert ids("held", snapshot="s") == [0, 1, 2]
    for name in reversed(kinds):
        admin.alter_topic(name, config={"cleanup.policy": "compact", "min.compaction.lag.ms": 0})
    eventually(lambda: ids("tables") == ids("rows") == [1, 2])
    tables, rows = (
        headrace.Stream(cluster.address, name, batch_size=9, decode=kinds[name], snapshot="s")
        for name in ("tables", "rows")
    )
    assert first.stop() == 0
    assert ids("held", snapshot="s") == ids("rows") == [0, 1, 2]
    assert ids_of(tables) == [[1, 2]]
    for attempt in (lambda: list(rows), lambda: ids("tables", snapshot="s")):
        with pytest.raises(headrace.SnapshotUnavailable, match="compaction has left"):
            attempt()
