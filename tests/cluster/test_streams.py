"""Trainers on a cluster: the same batches from whichever brokers lead, or an error."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

import headrace
from headrace.connection import feed
from headrace.stream.transports import LocalTransport
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import Api
from tests.support.clusters import create_on, paused, placement, status, write
from tests.support.commands import eventually
from tests.support.tables import ids_of, numbered, publish, read_table

AROUND = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
ROWS = 6000
MIXED = {"batch_size": 100, "shuffle": True, "shuffle_memory": "4KiB"}


def fill(cluster, topic, start=0, rows=ROWS):
    for index in range(3):
        table = numbered(rows // 3, start + index * rows // 3)
        publish(cluster, topic, table, partition=index, block_size="2KiB")


@pytest.fixture
def table(cluster, topic):
    create_on(cluster.brokers[0], topic, *AROUND)
    fill(cluster, topic)
    return topic


def read_ids(where, topic, **options):
    with headrace.Stream(where.address, topic, **MIXED | options) as stream:
        return ids_of(stream)


def flat(batches):
    return sorted(id for batch in batches for id in batch)


@contextmanager
def killed(cluster, topic):
    cluster.brokers[0].kill()
    yield


@contextmanager
def stopped(cluster, topic):
    assert cluster.brokers[0].stop() == 0
    yield


def frozen(cluster, topic):
    return paused(cluster.brokers[0])


@contextmanager
def moved(cluster, topic):
    with WireConnection(cluster.brokers[1].address) as wire:
        wanted = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": (2, 1)}]}]
        assert not wire.call(Api.AlterPartitionReassignments, 0, topics=wanted).error_code
    eventually(lambda: placement(cluster.brokers[0], topic).replica_nodes == (2, 1))
    yield


@pytest.mark.parametrize("fault", [moved, stopped, killed, frozen])
def test_streams_go_on_with_the_same_batches_when_their_first_broker_does_not(
    cluster, table, fault
):
    first, some = cluster.brokers[0], {"filters": [("id", ">", 900)], "snapshot": "s"}
    kinds = [{"transport": "local"}, {"transport": "network"}, some | {"rank": 1, "world_size": 2}]
    expected = [read_ids(first, table, **each) for each in kinds]
    assert flat(expected[0]) == flat(expected[1]) == list(range(ROWS))
    streams = [headrace.Stream(first.address, table, **MIXED, **each) for each in kinds]
    assert [each.transport for each in streams] == ["local", "network", "local"]
    loops = list(map(iter, streams))
    begun = [ids_of(islice(each, 2)) for each in loops]
    state = streams[0].state_dict()
    fill(cluster, table, ROWS, 30)
    with fault(cluster, table), ThreadPoolExecutor() as threads:
        late = threads.submit(read_ids, cluster.brokers[2], table, **kinds[2])
        rest = list(threads.map(ids_of, loops))
        assert [a + b for a, b in zip(begun, rest, strict=True)] == expected
        assert late.result() == expected[2]
        with headrace.Stream(cluster.brokers[1].address, table, **MIXED) as resumed:
            resumed.load_state_dict(json.loads(json.dumps(state)))
            assert ids_of(resumed) == rest[0]
        for stream in streams:
            stream.close()


def test_followers_decoders_and_workers_go_on_too(cluster, table, torch):
    first, rows = cluster.brokers[1], f"{table}-rows"
    create_on(first, rows, *AROUND)
    for index in range(3):
        write(cluster.address, rows, [b'{"id": %d}' % n for n in range(index, 90, 3)], index)
    decoded = headrace.Stream(first.address, rows, **MIXED, decode="json")
    loaded = headrace.Stream(first.address, table, **MIXED)
    for stream in (decoded, loaded):
        stream.set_epoch(0)
    expected = ids_of(decoded), ids_of(loaded)
    following = MIXED | {"follow": True, "snapshot": "run", "world_size": 2}
    ranks = [
        headrace.Stream(cluster.brokers[n].address, table, **following, rank=n) for n in (0, 1)
    ]
    loops = list(map(iter, ranks))
    for loop in loops:
        assert len(list(islice(loop, ROWS // 200))) == ROWS // 200
    state = ranks[1].state_dict()
    fill(cluster, table, ROWS, 6)
    seen = [[], []]

    def follow_until(count):
        while len(flat(seen[0] + seen[1])) < count:
            for batches, loop in zip(seen, loops, strict=True):
                batches += ids_of([next(loop)])

    follow_until(6)
    first.kill()
    loader = torch.utils.data.DataLoader(loaded, batch_size=None, num_workers=2)
    assert (ids_of(decoded), ids_of(loader)) == expected
    fill(cluster, table, ROWS + 6, 6)
    follow_until(12)
    assert flat(seen[0] + seen[1]) == list(range(ROWS, ROWS + 12))
    with headrace.Stream(cluster.address, table, **following, rank=1) as resumed:
        resumed.load_state_dict(state)
        assert ids_of(islice(resumed, len(seen[1]))) == seen[1]
    for stream in (decoded, loaded, *ranks):
        stream.close()


def test_a_name_is_made_once_whichever_brokers_are_asked(cluster, table):
    admins = [headrace.Admin(each.address) for each in cluster.brokers.values()]
    with ThreadPoolExecutor() as threads, headrace.Producer(cluster.address) as producer:
        for name in "abcde":
            asking = [threads.submit(each.create_snapshot, table, name) for each in admins]
            while not all(each.done() for each in asking):
                producer.send_table(table, numbered(1))
                producer.flush()
            assert len({(*each.result().end_offsets,) for each in asking}) == 1
    admins[0].drop_snapshot(table, "a")
    admins[1].pin_snapshot(table, "b")
    assert [each.pinned for each in admins[2].list_snapshots(table)] == [True, False, False, False]


def test_a_sole_replica_whose_socket_is_out_of_reach_is_read_over_the_network(cluster, table):
    expected = read_ids(cluster, table)
    with headrace.Stream(cluster.address, table, **MIXED) as stream:
        endpoints = stream._cursor.topics[0].remote.endpoints.by_id
    with pytest.raises(headrace.BrokerUnavailable, match="another broker has that path"):
        LocalTransport(feed.LocalSocket(endpoints[0].local.socket, b"", endpoints[1].local.run_id))
    socket = Path(endpoints[2].local.socket)
    hidden = socket.rename(socket.with_suffix(".hidden"))
    try:
        with headrace.Stream(cluster.address, table, **MIXED) as stream:
            assert (stream.transport, ids_of(stream)) == ("local", expected)
        create_on(cluster.brokers[0], far := f"{table}-far", (2,))
        publish(cluster, far, numbered(3))
        with headrace.Stream(cluster.address, far, batch_size=3) as stream:
            assert (stream.transport, ids_of(stream)) == ("network", [[0, 1, 2]])
        create_on(cluster.brokers[0], large := f"{table}-large", AROUND[0])
        publish(cluster, large, numbered(20_000))
        with headrace.Stream(cluster.address, large, batch_size=1) as stream:
            assert is_mapped(next(iter(stream))["id"])
        with pytest.raises(headrace.BrokerUnavailable, match="same host"):
            read_ids(cluster, far, transport="local")
    finally:
        hidden.rename(socket)


def is_mapped(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return ".slab" in line
    return False


def test_streams_read_on_while_etcd_is_down(cluster, table):
    expected = read_ids(cluster, table, snapshot="s")
    with headrace.Stream(cluster.address, table, **MIXED) as stream:
        cluster.etcd.kill()
        try:
            eventually(lambda: not any(status(b)["is_current"] for b in cluster.brokers.values()))
            assert ids_of(stream) == read_ids(cluster, table, snapshot="s") == expected
        finally:
            cluster.etcd.restart()


def test_shards_are_read_as_one_broker(tmp_path, hot_dir):
    with Headrace(
        tmp_path, shards=2, hot_dir=hot_dir, hot_size="16MiB", host="localhost"
    ) as shards:
        topic = headrace.Admin(shards.address).create_topic("t", partitions=3)
        assert {each.leader for each in topic.partitions} == {0, 1}
        fill(shards, "t")
        for transport in ("local", "network"):
            assert read_table(shards, "t", transport=transport, snapshot="s") == numbered(ROWS)
