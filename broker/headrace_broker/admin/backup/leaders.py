"""One leader's part in a backup, and both ends of the peer stream that drives it.

`cut.py` describes the steps. If the stream closes or times out, the leader undoes them all.
"""

import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from headrace_broker.clock import new_id
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.net.peer_connection import PeerConnection, PeerUnavailable
from headrace_broker.node import Node
from headrace_broker.tiers.bucket import Upload

BACKUP_STREAM = "backup"
_PAUSED_S = 3.0
"""How long a leader whose commits are paused waits for the next step."""
_LOCKED_S = 30.0
_SPILL_S = 600.0
_HELD_S = 7 * 24 * 3600.0
"""How long a leader keeps its files while waiting for a read. This is long because leaders are read
one after another."""

_STEP = msgspec.msgpack.Decoder(None)
_EPOCHS = msgspec.msgpack.Decoder(dict[TopicIdPartition, int])
_READ = msgspec.msgpack.Decoder(tuple[str, int, int])
_REPLY = msgspec.msgpack.Decoder(tuple[int, str, dict[str, int]])
"""An error code, its message and, after the last step, each file's size by name."""


class BackupClient:
    """The coordinating broker's end of the stream to one leader. Methods raise `ApiError`."""

    def __init__(self, connection: PeerConnection) -> None:
        self._connection = connection

    @classmethod
    @asynccontextmanager
    async def locked(cls, cluster: Cluster, leader: int) -> AsyncIterator[Self]:
        """Open the stream, and have the leader lock its segments."""
        async with cluster.peers.stream(leader, BACKUP_STREAM) as connection:
            await (client := cls(connection))._ask(None, _LOCKED_S)
            yield client

    async def pause(self) -> None:
        await self._ask(None, _PAUSED_S)

    async def cut(self, leader_epochs: Mapping[TopicIdPartition, int]) -> None:
        """Have the leader record where these partitions end, if it leads them in these epochs."""
        await self._ask(leader_epochs, _PAUSED_S)

    async def resume(self) -> dict[str, int]:
        """Resume commits, and return the size of each file, by its name in the archive."""
        return (await self._ask(None, _SPILL_S))[0]

    async def read(self, name: str, position: int, size_bytes: int) -> memoryview:
        """Read part of a file. The bytes are valid until the next call."""
        return (await self._ask((name, position, size_bytes), _SPILL_S))[1]

    async def _ask(self, request: object, timeout_s: float) -> tuple[dict[str, int], memoryview]:
        self._connection.send(request)
        (code, cause, sizes), body = await self._connection.receive(_REPLY, timeout_s)
        if code:
            raise ApiError(Code(code), cause)
        return sizes, body


def register_handlers(node: Node) -> None:
    async def serve(connection: PeerConnection) -> None:
        try:
            async with AsyncExitStack() as stack:
                await _BackupServer(node, connection, stack).serve()
        except PeerUnavailable:
            return
        except ApiError as refusal:
            connection.send((refusal.code, str(refusal), {}))
        except OSError as error:
            cause = f"broker {node.id} cannot hold or read its files: {error}"
            connection.send((Code.KAFKA_STORAGE_ERROR, cause, {}))

    node.cluster.peers.register_stream(BACKUP_STREAM, serve)


class _HeldSegment(NamedTuple):
    """A segment in the backup, with the size that it had when the partition's end was recorded."""

    path: Path
    link: Path
    """Where a hard link to the file is made, on the same disk."""
    size_bytes: int
    upload: Upload | None
    """The segment's objects, if only object storage has it."""
    partition: Partition
    truncations: int
    """The partition's count of truncations then. A hard link is no defence against a later one."""


class _BackupServer:
    """A leader's end of the stream, for one backup."""

    def __init__(self, node: Node, connection: PeerConnection, stack: AsyncExitStack) -> None:
        self._node = node
        self._storage = node.storage
        self._connection = connection
        self._stack = stack
        self._files: dict[str, _HeldSegment] = {}
        self._id = new_id().hex
        self._part: tuple[Upload, int, memoryview] | None = None
        """The upload that was read last, with the number and the bytes of that part."""

    async def serve(self) -> None:
        node, connection, work = self._node, self._connection, self._storage.threads.work
        self._stack.push_async_callback(self._unlink)
        node.cluster.cache.live.observers.append(self._close_if_caller_left)
        self._stack.callback(node.cluster.cache.live.observers.remove, self._close_if_caller_left)
        await connection.receive(_STEP, _LOCKED_S)
        async with node.logs.segments_lock:
            await self._next_step(_STEP, _LOCKED_S)
            with node.transactions.commits_paused():
                self._cut(await self._next_step(_EPOCHS, _PAUSED_S))
                self._cut(await self._next_step(_EPOCHS, _PAUSED_S))
                await self._next_step(_STEP, _PAUSED_S)
            self._keep_objects()
            await self._storage.spill_all()
            await work(self._link)
        connection.send(
            (Code.NONE, "", {name: file.size_bytes for name, file in self._files.items()})
        )
        while True:
            request, _ = await connection.receive(_READ, _HELD_S)
            connection.send((Code.NONE, "", {}), [await self._read(*request)])

    async def _next_step(self, decoder: "msgspec.msgpack.Decoder[Any]", timeout_s: float) -> Any:
        """Acknowledge the current step, and return the request for the next."""
        self._connection.send((Code.NONE, "", {}))
        return (await self._connection.receive(decoder, timeout_s))[0]

    def _close_if_caller_left(self, _: object) -> None:
        if self._connection.node_id not in self._node.cluster.cache.live:
            self._connection.close("it has left the cluster")

    def _cut(self, leader_epochs: Mapping[TopicIdPartition, int]) -> None:
        for part, leader_epoch in leader_epochs.items():
            if (partition := self._node.topics.find(part)) is None:
                raise ApiError(Code.LEADER_NOT_AVAILABLE, "a topic is being made or deleted")
            partition.is_committed(0, epoch=leader_epoch)
            folder = self._storage.layout.folder_of(partition.topic_id, partition.index)
            # An empty segment has no file yet, but its name says where its log ends.
            for segment in (each for each in partition.segments if each.summary.end_offset):
                channel, size_bytes = segment.channel, segment.summary.size_bytes
                upload = channel.remote.upload if channel.remote and channel.is_evicted else None
                name = str(channel.path.relative_to(folder.root))
                link = folder.backup / self._id / name.replace("/", ".")
                self._files[name] = _HeldSegment(
                    channel.path, link, size_bytes, upload, partition, partition.truncations
                )

    def _keep_objects(self) -> None:
        if keys := [file.upload.key for file in self._files.values() if file.upload]:
            if (tier := self._storage.objects) is None:
                cause = "some segments are in object storage, and object_store is not set"
                raise ApiError(Code.KAFKA_STORAGE_ERROR, cause)
            self._stack.enter_context(tier.keeping(keys))

    def _link(self) -> None:
        """Hard-link the segments, to keep them from retention and compaction, which only unlink."""
        for folder in self._storage.layout.folders:
            for each in (folder.backup, folder.backup / self._id):
                each.mkdir(mode=0o700, exist_ok=True)
        for file in self._files.values():
            if file.partition.deleted:
                raise ApiError(Code.LEADER_NOT_AVAILABLE, "a topic is being deleted")
            if file.size_bytes and not file.upload:
                file.link.hardlink_to(file.path)

    async def _unlink(self) -> None:
        for folder in self._storage.layout.folders:
            remove = partial(shutil.rmtree, folder.backup / self._id, ignore_errors=True)
            await self._storage.threads.work(remove)

    async def _read(self, name: str, position: int, size_bytes: int) -> bytes:
        file, storage = self._files[name], self._storage
        if file.upload and storage.objects:
            number, start = divmod(position, file.upload.part_bytes)
            if not self._part or self._part[:2] != (file.upload, number):
                part = await file.upload.read_part(storage.objects.bucket, number)
                self._part = file.upload, number, part
            return bytes(self._part[2][start : start + size_bytes])
        read = partial(storage.disk.read, file.link, position, size_bytes)
        data = bytes(await storage.threads.work(read))
        if file.partition.truncations != file.truncations:
            cause = f"broker {self._node.id} has truncated {name} after a failover; try again"
            raise ApiError(Code.LEADER_NOT_AVAILABLE, cause)
        return data
