"""Takes a backup: a consistent point in time across all partitions, read from their leaders.

That point is a *consistent cut*, in the distributed systems sense: an end position in each log,
chosen so that nothing inside the cut depends on anything outside it. The broker that receives the
request opens a stream to each leader, itself included, and takes them through these steps. No step
begins until every leader has finished the one before.

1. *Lock* the segments against retention and compaction. Leaders are locked in order of node id, so
   that two backups cannot deadlock.
2. *Pause* transactions' commit decisions. The metadata is read next, so that no named snapshot in
   it reaches past the cut.
3. *Cut*: record where each partition ends. `__consumer_offsets` goes first, so that no group's
   committed offset lies beyond the end of its partition.
4. *Resume* commits, spill the hot tier to the segment files, and keep those files by hard links
   until the stream closes.

Producers and consumers continue throughout. A transaction that was committed before the pause has
all its records and its decision in the backup, so a restore can write any marker that is missing.
Any other transaction has no commit marker in the backup, and a restore aborts it.

If a partition changes its leader during these steps, they are retried for up to `_TIMEOUT_S`.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

from headrace_broker.admin.backup import archive
from headrace_broker.admin.backup.leaders import BackupClient
from headrace_broker.clock import monotonic, now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata import portable
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.metadata.topics import OFFSETS_TOPIC
from headrace_broker.node import Node
from headrace_broker.tasks import all_of

_TIMEOUT_S = 10.0
_RETRY_S = 0.2


@asynccontextmanager
async def cut(node: Node) -> AsyncIterator[AsyncIterator[bytearray]]:
    """Take a backup, and yield an iterator over the archive's chunks.

    The leaders keep the files until the context exits. Both entering the context and iterating may
    raise `ApiError`.
    """
    deadline = monotonic() + _TIMEOUT_S
    while True:
        async with AsyncExitStack() as streams:
            try:
                chunks = await _take(node, streams)
            except ApiError as refusal:
                if refusal.code == Code.KAFKA_STORAGE_ERROR or monotonic() > deadline:
                    raise ApiError(refusal.code, f"cannot take a backup: {refusal}") from None
            else:
                yield chunks
                return
        await asyncio.sleep(_RETRY_S)


async def _take(node: Node, streams: AsyncExitStack) -> AsyncIterator[bytearray]:
    cluster, cache, work = node.cluster, node.cluster.cache, node.storage.threads.work
    await cluster.catch_up()
    increments = await portable.read_unwatched(cache.store)
    clients: dict[int, BackupClient] = {}
    for leader in sorted(set(map(cluster.leader_of, cache.parts()))):
        clients[leader] = await streams.enter_async_context(BackupClient.locked(cluster, leader))
    await all_of(client.pause() for client in clients.values())

    await cache.catch_up()
    metadata, created_ms = portable.export(cache, increments), now_ms()
    leaders, offsets = _leaders(cluster), set(cache.parts([OFFSETS_TOPIC]))
    await _cut(clients, {part: led for part, led in leaders.items() if part in offsets})
    await _cut(clients, {part: led for part, led in leaders.items() if part not in offsets})
    held = await all_of(client.resume() for client in clients.values())

    # Check for a change of leader: a replaced leader does not know that it lacks records.
    await cache.catch_up()
    if not leaders.items() <= _leaders(cluster).items():
        raise _changing()
    image = await work(partial(_image_of, metadata))
    client_by_file = {
        name: client for client, sizes in zip(clients.values(), held, strict=True) for name in sizes
    }
    files = {name: size_bytes for sizes in held for name, size_bytes in sizes.items()}

    async def read(name: str, position: int, size_bytes: int) -> bytes | memoryview:
        if name == archive.METADATA:
            return image[position : position + size_bytes]
        return await client_by_file[name].read(name, position, size_bytes)

    manifest = archive.BackupManifest(
        cluster_id=cluster.id,
        created_ms=created_ms,
        topics=len(metadata.topics),
        files={archive.METADATA: len(image)} | files,
    )
    return archive.pack(manifest, read, work)


def _leaders(cluster: Cluster) -> dict[TopicIdPartition, tuple[int, int]]:
    """Return each partition's leader and leader epoch."""
    partition_states = cluster.cache.all_partition_states()
    return {part: (each.leader, each.leader_epoch) for part, each in partition_states.items()}


async def _cut(
    clients: Mapping[int, BackupClient], leaders: Mapping[TopicIdPartition, tuple[int, int]]
) -> None:
    epochs: dict[int, dict[TopicIdPartition, int]] = defaultdict(dict)
    for part, (leader, leader_epoch) in leaders.items():
        epochs[leader][part] = leader_epoch
    if epochs.keys() - clients.keys():
        raise _changing()
    await all_of(client.cut(epochs[leader]) for leader, client in clients.items())


def _image_of(metadata: portable.PortableMetadata) -> bytes:
    with closing(FolderMetadata(None)) as store:
        metadata.write_to(store)
        return store.image()


def _changing() -> ApiError:
    return ApiError(Code.LEADER_NOT_AVAILABLE, "partitions keep changing their leaders; try again")
