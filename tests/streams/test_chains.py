"""What following leaves in the metadata store, and what happens when the store loses it."""

import asyncio
import sqlite3
import uuid
from contextlib import closing
from itertools import chain

import msgspec
import pytest

import headrace
from headrace.connection import feed
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_broker.app.metadata_store import leave_cluster, stopped_cache
from headrace_broker.controller.admission import read_node_identity
from headrace_broker.feed import increments
from headrace_broker.metadata.folder_metadata import FolderMetadata, KeyedRecord
from headrace_broker.metadata.stores import embedded_tables
from headrace_broker.metadata.stores.embedded import EmbeddedStore, open_database
from headrace_broker.metadata.stores.etcd import EtcdStore
from headrace_broker.metadata.stores.store import Delete, Put
from headrace_broker.settings import Settings
from headrace_broker.tiers.layout import FolderLayout
from tests.support.commands import eventually
from tests.support.tables import ids_of, numbered, publish


def follow(broker, topic, **options):
    usual = {"batch_size": 4, "follow": True, "snapshot": "job", "idle_timeout": 0}
    return headrace.Stream(broker.address, topic, **usual | options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, hot_root):
    folder = tmp_path_factory.mktemp("chains")
    with HeadraceCluster(folder, 1, hot_dir=hot_root, hot_size="16MiB") as cluster:
        yield cluster


def on_store(cluster, use):
    async def run():
        store = EtcdStore([cluster.etcd.url], prefix=Settings().etcd_prefix, tls=None)
        try:
            return await use(store)
        finally:
            await store.close()

    return asyncio.run(run())


def stored_links(service):
    if isinstance(service, HeadraceCluster):
        return [e.value for e in on_store(service, lambda store: store.list("unwatched/")).entries]
    with closing(sqlite3.connect(service.data_dir / "cluster.db")) as db:
        return [entry.value for entry in embedded_tables.listing(db, "unwatched/").entries]


@pytest.mark.parametrize("kind", ["single", "cluster"])
def test_idle_partitions_add_next_to_nothing_to_a_link(request, start, topic, kind, tally):
    service = start() if kind == "single" else request.getfixturevalue("cluster")
    headrace.Admin(service.address).create_topic(topic, partitions=1000)
    with follow(service, topic) as first, follow(service, topic) as second:
        delivered = []
        for number in range(3):
            publish(service, topic, numbered(4, 4 * number))
            delivered += ids_of(first)
        assert sorted(chain(*delivered)) == list(range(12))
        assert [*chain(*(ids_of(second) for _ in range(3)))] == delivered
    sizes = list(map(len, stored_links(service)))
    tally(links=len(sizes), bytes=sum(sizes))
    assert 0 < max(sizes) < 150


def test_ranks_get_an_error_when_the_store_has_lost_their_links_and_can_resume(cluster, topic):
    def ranks():
        return [follow(cluster, topic, rank=rank, world_size=2) for rank in range(2)]

    publish(cluster, topic, numbered(8))
    ahead, behind = ranks()
    done = [*ids_of(ahead), *ids_of(behind)]
    state = behind.state_dict()
    publish(cluster, topic, numbered(8, 8))
    assert len(ids_of(ahead)) == 1
    on_store(cluster, lambda store: store.commit({}, [Delete("unwatched/", is_prefix=True)]))
    publish(cluster, topic, numbered(8, 16))
    for stream in (ahead, behind):
        with stream, pytest.raises(headrace.SnapshotUnavailable, match="resume them all"):
            list(stream)
    for stream in ranks():
        with stream:
            stream.load_state_dict(state)
            done += ids_of(stream)
    assert sorted(chain(*done)) == list(range(24))


async def as_the_first_release(layout, metadata):
    async with stopped_cache(layout, metadata, badge := read_node_identity(metadata)) as view:
        await leave_cluster(view, metadata, badge)


def test_a_state_and_unpaged_links_from_an_older_release_resume_with_the_same_batches(start):
    broker = start()
    publish(broker, "t", numbered(2))
    with follow(broker, "t", batch_size=2) as stream:
        state = stream.state_dict() | {"version": 1}
    del state["position"]["carried"], state["position"]["full_batches"]
    state["position"]["steps"] = 1  # That release stayed on a snapshot after its last batch.
    publish(broker, "t", numbered(2, 2), numbered(2, 4))
    topic_id = uuid.UUID(headrace.Admin(broker.address).describe_topic("t").id)
    assert broker.stop() == 0
    with closing(FolderMetadata(broker.data_dir / "metadata.db")) as metadata:
        asyncio.run(as_the_first_release(FolderLayout(broker.data_dir), metadata))
        link = msgspec.json.encode(feed.Increment((2,), 2**50))
        metadata.add_topic_records("link", [KeyedRecord(topic_id, "1:1:job", link)])
    with follow(start(), "t", batch_size=2) as resumed:
        resumed.load_state_dict(state)
        steps = [(b["id"].tolist(), resumed.state_dict()["position"]["link"]) for b in resumed]
        assert steps == [([2, 3], 1), ([4, 5], 2)]


def test_a_single_broker_drops_its_oldest_links_at_the_limit(start):
    broker = start()
    headrace.Admin(broker.address).create_topic("t")
    topic_id = uuid.UUID(headrace.Admin(broker.address).describe_topic("t").id)
    assert broker.stop() == 0
    # Each page passes for two fifths of the limit. The oldest is the only one of an idle chain.
    pages = [increments.place(*each, 0)[0] for each in [("idle", 0), ("busy", 0), ("busy", 1000)]]
    puts = []
    for number, page in enumerate(f"unwatched/{topic_id.hex}/{each}" for each in pages):
        entry = msgspec.json.encode(
            increments.IncrementPage(2**50 + number, increments.MAX_BYTES * 2 // 5)
        )
        puts += Put(f"link-pages/{page}", entry), Put(f"{page}0:0", b"link %d" % number)
    with closing(database := open_database(broker.data_dir / "cluster.db")):
        asyncio.run(EmbeddedStore(database).commit({}, puts))
    broker = start(retention_check_interval="20ms")
    eventually(lambda: sorted(stored_links(broker)) == [b"link 0", b"link 2"])
