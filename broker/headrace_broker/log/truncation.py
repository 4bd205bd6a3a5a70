"""Shortening a follower's files, to where its log and its leader's agree.

No intent is recorded. Each step leaves a prefix of the old log, and a follower that finds itself
too long after a crash is told so again by its leader.
"""

import os
import shutil
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from headrace_broker.errors import ApiError, Code, SyncFailed
from headrace_broker.log import index_file, remote_metadata
from headrace_broker.log.partition import Partition
from headrace_broker.log.recovery import FoundPartition, reread
from headrace_broker.log.scan import file_source, read_batches
from headrace_broker.log.segment import Segment
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.storage import Storage


async def truncate_files(
    storage: Storage, partition: Partition, offset: int, *, restart: bool
) -> FoundPartition:
    """Return the partition as it then is. All of it must have been spilled."""
    disk, segments = storage.disk, list(partition.segments)
    floor = segments[0].channel.id
    written = [each for each in segments if each.channel.disk_bytes]
    kept = None if restart else partition.segment_at(offset - 1)
    stays_sealed = bool(kept and kept.channel.remote and kept.summary.end_offset <= offset)
    size_bytes = await _size_below(storage, kept, offset) if kept and not stays_sealed else 0

    def begin() -> None:
        if written:
            disk.sync(written[-1].channel.path)  # Until now, the journal may have stood in for it.
            for folder in (written[-1].channel.path.parent, storage.layout.partitions):
                disk.sync(folder)
        elif floor.base_offset:  # What retention has deleted must not come back above a new floor.
            with suppress(FileNotFoundError):
                disk.sync(segments[0].channel.path.parent)
        storage.space.spend(partial(storage.spill.cut, floor))

    def finish() -> None:
        if kept is None:
            storage.space.spend(partial(storage.spill.cut, partition.channel_id(offset)))
        elif not stays_sealed:
            _shorten(disk, kept.channel.path, size_bytes, kept.saved_bytes)

    # The blocks go first, or a recovery would lay them over the shorter file.
    for segment in segments:
        segment.channel.drop()
    try:
        await storage.threads.write(begin)
        for segment in takewhile(lambda each: each is not kept, reversed(segments)):
            # Not in the thread that spills, which all writers would then wait for.
            await storage.threads.work(partial(_remove, disk, segment.channel.path))
        await storage.threads.write(finish)
        start = partition.channel_id(offset) if restart else floor
        return await storage.threads.work(partial(reread, disk, storage.layout, start))
    except OSError as error:
        raise SyncFailed(
            f"cannot shorten {segments[0].channel.path.parent}: {error.strerror}; check the disk, "
            "then start the broker again"
        ) from error


async def link_into_removed(storage: Storage, partition: Partition) -> Path:
    """Keep a partition's files under `removed/`, before it is emptied. Raises `ApiError`."""
    disk, layout = storage.disk, storage.layout
    source = layout.partition(partition.topic_id, partition.index)
    target = layout.new_removed() / source.name

    def link() -> None:
        shutil.copytree(source, target, copy_function=os.link)
        for folder in (target, target.parent, layout.removed, layout.root):
            disk.sync(folder)

    await storage.spill_all()
    try:
        await storage.threads.write(link)
    except OSError as error:
        raise ApiError(Code.KAFKA_STORAGE_ERROR, f"cannot keep it in {target}: {error}") from error
    return target


async def _size_below(storage: Storage, segment: Segment, offset: int) -> int:
    """Return the size of the batches that end at or before an offset, and before any damage."""
    mark = (await segment.index()).by_offset(offset - 1)

    def measure() -> int:
        file = file_source(storage.disk, segment.channel.path)
        found = read_batches(
            file._replace(end_position=mark.end_position), mark.position, mark.offset
        )
        return mark.position + sum(len(b) for header, b in found if header.end_offset <= offset)

    return await storage.threads.work(measure)


def _remove(disk: Disk, path: Path) -> None:
    # The receipt goes last, since a sidecar with neither it nor its file would mean a loss.
    for each in (
        path.with_suffix(index_file.SUFFIX),
        path,
        path.with_suffix(remote_metadata.SUFFIX),
    ):
        if each.name in disk.names(path.parent):
            disk.remove(each)
            disk.sync(path.parent)


def _shorten(disk: Disk, path: Path, size_bytes: int, indexed_bytes: int) -> None:
    remote_metadata.remove(disk, path)
    if not 0 < indexed_bytes <= size_bytes:
        disk.remove(path.with_suffix(index_file.SUFFIX))
        disk.sync(path.parent)
    disk.truncate(path, size_bytes)
    disk.sync(path)
