"""One moment of a running broker, held still for as long as it takes to copy.

The ends of all partitions are read in one step of the event loop, so the cut is what `kill -9`
would leave, and a start finishes its transactions in the same way. Segment files only grow or are
replaced, so hard links keep their bytes from retention and compaction, which go on meanwhile.
Evicted segments are read from their objects, which are kept likewise. So a restore needs no bucket.
"""

import shutil
from collections.abc import AsyncIterator, Container, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

from headrace_broker.backup import archive
from headrace_broker.backup.objects import PartReader
from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node
from headrace_broker.tiers.bucket import Upload
from headrace_broker.tiers.threads import Offload


@asynccontextmanager
async def cut(node: Node) -> AsyncIterator[AsyncIterator[bytearray]]:
    """Yield the chunks of an archive, which may raise `OSError`. Raises `Refused`."""
    storage, work = node.storage, node.storage.threads.work
    links = storage.layout.backup / uuid4().hex
    stack = ExitStack()
    parts = PartReader(storage.objects.bucket) if storage.objects else None
    try:
        async with node.topics.unchanging, node.logs.reshaping:
            try:
                # First, so that no snapshot or deletion in it reaches past the ends.
                image = await work(node.metadata.image)
                sizes = {
                    segment.channel.path: segment.summary.size_bytes
                    for partition in node.logs.partitions
                    for segment in partition.segments
                    if segment.summary.end_offset
                }
                if uploads := _evicted(node):
                    if (tier := storage.objects) is None:
                        cause = "some segments are in object storage, and object_store is not set"
                        raise Refused(Code.KAFKA_STORAGE_ERROR, cause)
                    stack.enter_context(tier.keeping(each.key for each in uploads.values()))
                created_ms, topics = now_ms(), len(node.topics.by_name)
                await storage.spill_all()
                files = await work(partial(_link, storage.layout.root, sizes, uploads, links))
            except OSError as error:
                cause = (
                    f"cannot hold files for a backup: {error}; that takes hard links and some room"
                )
                raise Refused(Code.KAFKA_STORAGE_ERROR, cause) from error

        def read(name: str, position: int, size_bytes: int) -> bytes | memoryview | None:
            if name == archive.METADATA:
                return image[position : position + size_bytes]
            if parts and name in uploads:
                return parts.read(uploads[name], position, size_bytes)
            return storage.disk.read(_link_path(links, name), position, size_bytes)

        files = {archive.METADATA: len(image)} | files
        manifest = archive.Manifest(
            cluster_id=node.cluster_id, created_ms=created_ms, topics=topics, files=files
        )
        yield _in_turns(archive.pack(manifest, read), work, parts)
    finally:
        stack.close()
        await work(partial(shutil.rmtree, links, ignore_errors=True))


async def _in_turns(
    chunks: Iterator[bytearray], work: Offload, parts: PartReader | None
) -> AsyncIterator[bytearray]:
    while (chunk := await work(partial(next, chunks, None))) is not None:
        yield chunk
        if parts:
            await parts.fetch()


def _evicted(node: Node) -> dict[str, Upload]:
    channels = (segment.channel for each in node.logs.partitions for segment in each.segments)
    return {
        str(channel.path.relative_to(node.storage.layout.root)): channel.remote.upload
        for channel in channels
        if channel.remote and channel.is_evicted
    }


def _link(
    root: Path, sizes: Mapping[Path, int], evicted: Container[str], links: Path
) -> dict[str, int]:
    """Return the sizes by name. An empty segment has no file yet, but says where its log ends."""
    for folder in (links.parent, links):
        folder.mkdir(mode=0o700, exist_ok=True)
    files = {}
    for path, size_bytes in sizes.items():
        files[name := str(path.relative_to(root))] = size_bytes
        if size_bytes and name not in evicted:
            _link_path(links, name).hardlink_to(path)
    return files


def _link_path(links: Path, name: str) -> Path:
    return links / name.replace("/", ".")
