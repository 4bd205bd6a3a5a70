"""Putting a broker's parts together, on whatever devices it is given."""

from functools import partial
from pathlib import Path

from headrace_broker.access.service import Access
from headrace_broker.app.opening import describe_promise
from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.cluster.producer_ids import ProducerIds
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.shared_topics import SharedTopics
from headrace_broker.cluster.topics import Topics
from headrace_broker.errors import Refused, StartupError
from headrace_broker.groups.service import Groups
from headrace_broker.log.logs import Logs
from headrace_broker.log.recovery import Recovered
from headrace_broker.meters import Meters
from headrace_broker.net.gate import Gate
from headrace_broker.node import Node
from headrace_broker.settings import Settings
from headrace_broker.tiers.device import Disk, Memory
from headrace_broker.tiers.layout import Layout
from headrace_broker.tiers.objects import open_objects
from headrace_broker.tiers.storage import Storage
from headrace_broker.tiers.threads import Threads
from headrace_broker.transactions.service import Transactions


async def assemble(
    settings: Settings,
    *,
    disk: Disk,
    memory: Memory,
    threads: Threads,
    metadata: MetadataStore,
    recovered: Recovered,
    gate: Gate,
    hot_kind: str,
    feed_socket: Path,
    cluster: Cluster | None = None,
) -> Node:
    """Return a node with its topics. Its storage must be run before `load_coordinators`."""
    assert settings.hot_size is not None
    limit_ms = None if memory.persistent else settings.max_unsynced
    storage = Storage(
        disk,
        memory,
        Layout(settings.data_dir),
        recovered.spill,
        threads,
        pool_bytes=settings.hot_size,
        max_unsynced_s=limit_ms and limit_ms / 1000,
        min_free_bytes=settings.min_free_disk,
        objects=open_objects(settings, disk, threads),
    )
    logs = Logs(storage, recovered.partitions)
    topics = (
        SharedTopics(metadata, logs, settings, cluster)
        if cluster
        else Topics(metadata, logs, settings)
    )
    await topics.load()
    await storage.migrator.measure()
    access = await threads.work(partial(Access, settings, metadata, logs, cluster))

    async def reserve(count: int) -> range:
        return await storage.record(partial(metadata.reserve_producer_ids, count))

    producer_ids = ProducerIds(cluster.reserve_producer_ids if cluster else reserve)
    groups = Groups(topics, storage, settings, access.lets_see)
    return Node(
        id=settings.node_id,
        cluster_id=cluster.id if cluster else metadata.cluster_id,
        cluster=cluster,
        settings=settings,
        metadata=metadata,
        storage=storage,
        logs=logs,
        topics=topics,
        producer_ids=producer_ids,
        groups=groups,
        transactions=Transactions(topics, storage, producer_ids, groups, settings, cluster),
        access=access,
        gate=gate,
        meters=Meters(),
        hot_kind=hot_kind,
        promise=describe_promise(settings, persistent=memory.persistent),
        feed_socket=feed_socket,
    )


async def load_coordinators(node: Node) -> None:
    try:
        await node.groups.load()
        await node.transactions.load()
        await node.groups.rewind_lost()
    except Refused as refusal:
        raise StartupError(f"cannot recover groups and transactions: {refusal}") from None
