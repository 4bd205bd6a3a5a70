"""Reads a block from its partition: the batches that hold it, and a table's bytes within them."""

import asyncio
from collections.abc import Hashable
from typing import cast

from headrace.connection.feed import BlockRange, ManifestRequest
from headrace.connection.times import ALWAYS, TimeWindow
from headrace.records.batch import CODEC_BITS, read_records, split_batches
from headrace.units import MIB
from headrace_broker.errors import ApiError, Code, SnapshotGone
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Batches
from headrace_broker.metadata.topics import Topic

_MAX_BLOCK_BYTES = 512 * MIB


async def read_block(topic: Topic, block: BlockRange, *, promote: bool = False) -> Batches:
    """Return the batches that hold a block's committed records. Raises `ApiError`.

    The result may be a view of a hot block, valid only until the next await; see `owned`. With
    `promote`, data that is read from disk is copied into the hot tier, from where it can be leased.
    """
    partition, offset, end_offset = (
        _partition_with(topic, block),
        block.start_offset,
        block.end_offset,
    )
    max_bytes = 0 if end_offset - offset == 1 else MIB
    irregular = any(each.irregular for each in partition.summaries(offset, end_offset))
    aborts = Aborts(partition.aborted(offset, end_offset)) if irregular else None
    data, disk_s = bytearray(), 0.0
    while offset < end_offset:
        batches = await partition.read(
            offset, max_bytes=max_bytes, end_offset=end_offset, promote=promote
        )
        found = split_batches(batches.data) if aborts else ()
        shown = [
            batch for header, batch in found if aborts and aborts.has_committed_records(header)
        ]
        whole = not aborts or sum(map(len, shown)) == len(batches.data)
        if whole and not data and batches.end_offset >= end_offset:
            return batches
        data += batches.data if whole else b"".join(shown)
        offset, disk_s = batches.end_offset, disk_s + batches.disk_s
        await asyncio.sleep(0)  # Hot reads never wait, and a block may have hundreds of them.
        if len(data) > _MAX_BLOCK_BYTES:
            raise ApiError(
                Code.MESSAGE_TOO_LARGE, f"the records before offset {offset} are too large"
            )
    return Batches(memoryview(data), offset, disk_s=disk_s)


def _partition_with(topic: Topic, block: BlockRange) -> Partition:
    partition, offset = topic.replica(block.partition), block.start_offset
    has_it = partition.log_start_offset <= offset < block.end_offset <= partition.last_stable_offset
    # Replicas compact independently, so only the leader has the records that it listed.
    if not partition.is_leader and (
        not has_it or partition.config.compact or partition.clean_offset
    ):
        raise partition.not_leader_error()
    if not has_it:
        raise SnapshotGone(
            f"offset {offset} of partition {block.partition} is no longer in {topic.name!r}"
        )
    return partition


def is_run(block: BlockRange) -> bool:
    """Say whether a block of tables has several of them (`table_runs.py`)."""
    return block.end_offset - block.start_offset > 1


def content_key(topic: Topic, block: BlockRange) -> Hashable:
    """Return a key for caching what is derived from a block. Raises `ApiError` if that is gone.

    The key changes if an election or compaction puts other records at the block's offsets.
    """
    partition = _partition_with(topic, block)
    compactions = partition.rewrites, min(partition.clean_offset, block.end_offset)
    return topic.id, block, partition.epoch_at(block.end_offset - 1), compactions


def range_to_list(
    topic: Topic, index: int, request: ManifestRequest
) -> tuple[BlockRange, TimeWindow]:
    """Return the offsets and the timestamps of one partition that a manifest covers."""
    snapshot = request.snapshot
    start, end = snapshot.starts[index], snapshot.ends[index]
    if request.latest_offsets:
        start = max(end - request.latest_offsets, topic.partition(index).log_start_offset)
        return BlockRange(index, min(start, end), end), ALWAYS
    return BlockRange(index, start, end), snapshot.times.window(index) if snapshot.times else ALWAYS


async def read_copy(topic: Topic, block: BlockRange) -> bytes | bytearray:
    """As `read_block`, but return bytes that stay valid and can be sent to a child process."""
    return sendable(await read_block(topic, block))


def sendable(batches: Batches) -> bytes | bytearray:
    """As `owned`, in a form that can be pickled."""
    data = owned(batches)
    is_whole = isinstance(data.obj, bytes | bytearray) and len(data.obj) == len(data)
    return cast("bytes | bytearray", data.obj) if is_whole else bytes(data)


def owned(batches: Batches) -> memoryview:
    """Return the batches' bytes, copied if need be so that they stay valid across an await."""
    return memoryview(bytes(batches.data)) if batches.source else batches.data


def value_at(data: memoryview, offset: int) -> memoryview:
    """Return the value of the record at `offset` in some batches, or raise `SnapshotGone`."""
    for header, batch in split_batches(data):
        for record in read_records(header, batch):
            if record.offset == offset:
                value = record.value or memoryview(b"")
                # Copy, since a view would keep the whole decompressed batch in memory.
                return memoryview(bytes(value)) if header.attributes & CODEC_BITS else value
    raise compacted_away(offset)


def compacted_away(offset: int) -> SnapshotGone:
    return SnapshotGone(f"the record at offset {offset} was compacted away while nothing held it")
