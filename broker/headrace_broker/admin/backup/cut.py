"""Taking a backup: one consistent cut through every partition, read from the partitions' leaders.

The broker that is asked opens a stream to each leader, itself included, and leads them through
these steps. No step begins until every leader has finished the one before.

1. *Lock* the segments against retention and compaction, in order of node id, so that two backups
   cannot deadlock.
2. *Pause* the commit decisions of transactions. The metadata is read next, so that no snapshot in
   it reaches past the cut.
3. *Cut* `__consumer_offsets`: note where each partition ends. Cut the other partitions only then,
   so that no group's offset lies beyond its partition's end.
4. *Resume* commits, spill, and hold the files by hard links until the stream closes.

Producers and consumers go on throughout. A transaction that was committed before the pause has all
its records and its decision in the cut, so a restore can write any marker that is missing. Any
other has no commit marker in the cut, and a restore aborts it.

If a partition has changed its leader meanwhile, the cut is taken again.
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

_PATIENCE_S = 10.0
_RETRY_S = 0.2


@asynccontextmanager
async def cut(node: Node) -> AsyncIterator[AsyncIterator[bytearray]]:
    """Yield the chunks of an archive. Both this and they may raise `ApiError`."""
    deadline = monotonic() + _PATIENCE_S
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
    links = await portable.read_unwatched(cache.store)
    shares: dict[int, BackupClient] = {}
    for leader in sorted(set(map(cluster.leader_of, cache.parts()))):
        shares[leader] = await streams.enter_async_context(BackupClient.locked(cluster, leader))
    await all_of(share.pause() for share in shares.values())

    await cache.catch_up()
    metadata, created_ms = portable.export(cache, links), now_ms()
    leaders, offsets = _leaders(cluster), set(cache.parts([OFFSETS_TOPIC]))
    await _cut(shares, {part: led for part, led in leaders.items() if part in offsets})
    await _cut(shares, {part: led for part, led in leaders.items() if part not in offsets})
    held = await all_of(share.resume() for share in shares.values())

    await cache.catch_up()  # A leader that has been replaced does not know that it lacks records.
    if not leaders.items() <= _leaders(cluster).items():
        raise _changing()
    image = await work(partial(_image_of, metadata))
    all_replicas = {
        name: share for share, sizes in zip(shares.values(), held, strict=True) for name in sizes
    }
    files = {name: size_bytes for sizes in held for name, size_bytes in sizes.items()}

    async def read(name: str, position: int, size_bytes: int) -> bytes | memoryview:
        if name == archive.METADATA:
            return image[position : position + size_bytes]
        return await all_replicas[name].read(name, position, size_bytes)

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
    shares: Mapping[int, BackupClient], leaders: Mapping[TopicIdPartition, tuple[int, int]]
) -> None:
    epochs: dict[int, dict[TopicIdPartition, int]] = defaultdict(dict)
    for part, (leader, leader_epoch) in leaders.items():
        epochs[leader][part] = leader_epoch
    if epochs.keys() - shares.keys():
        raise _changing()
    await all_of(share.cut(epochs[leader]) for leader, share in shares.items())


def _image_of(metadata: portable.PortableMetadata) -> bytes:
    with closing(FolderMetadata(None)) as store:
        metadata.write_to(store)
        return store.image()


def _changing() -> ApiError:
    return ApiError(Code.LEADER_NOT_AVAILABLE, "partitions keep changing their leaders; try again")
