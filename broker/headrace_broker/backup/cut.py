"""One moment of a running broker, held still for as long as it takes to copy.

The ends of all partitions are read in one step of the event loop, so the cut is what `kill -9`
would leave, and a start finishes its transactions in the same way. Segment files only grow or are
replaced, so hard links keep their bytes from retention and compaction, which go on meanwhile.
"""

import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

from headrace_broker.backup import archive
from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node


@asynccontextmanager
async def cut(node: Node) -> AsyncIterator[Iterator[bytearray]]:
    """Yield the chunks of an archive, each of which blocks. Raises `Refused`."""
    storage, work = node.storage, node.storage.threads.work
    links = storage.layout.backup / uuid4().hex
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
                created_ms, topics = now_ms(), len(node.topics.by_name)
                await storage.spill_all()
                files = await work(partial(_link, storage.layout.root, sizes, links))
            except OSError as error:
                cause = (
                    f"cannot hold files for a backup: {error}; that takes hard links and some room"
                )
                raise Refused(Code.KAFKA_STORAGE_ERROR, cause) from error

        def read(name: str, position: int, size_bytes: int) -> bytes | memoryview:
            if name == archive.METADATA:
                return image[position : position + size_bytes]
            return storage.disk.read(_link_path(links, name), position, size_bytes)

        files = {archive.METADATA: len(image)} | files
        manifest = archive.Manifest(
            cluster_id=node.cluster_id, created_ms=created_ms, topics=topics, files=files
        )
        yield archive.pack(manifest, read)
    finally:
        await work(partial(shutil.rmtree, links, ignore_errors=True))


def _link(root: Path, sizes: Mapping[Path, int], links: Path) -> dict[str, int]:
    """Return the sizes by name. An empty segment has no file yet, but says where its log ends."""
    for folder in (links.parent, links):
        folder.mkdir(mode=0o700, exist_ok=True)
    files = {}
    for path, size_bytes in sizes.items():
        files[name := str(path.relative_to(root))] = size_bytes
        if size_bytes:
            _link_path(links, name).hardlink_to(path)
    return files


def _link_path(links: Path, name: str) -> Path:
    return links / name.replace("/", ".")
