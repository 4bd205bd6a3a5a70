"""Making a data folder from a backup.

The metadata database is unpacked into `partitions/`, and moved to its place only once everything
else is synced. So a broker refuses a folder whose restore was killed, rather than start on part of
the data.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import UUID

from headrace.errors import DataError, InvalidArgument
from headrace_broker.admin.backup import archive
from headrace_broker.clock import now_ms
from headrace_broker.errors import StartupError
from headrace_broker.log.recovery import PartitionId, recover
from headrace_broker.log.scan import DamagedTransaction
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.portable import skip_schema_ids
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.journal import LOG_START, Journal, JournalEntry
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.other_folders import tag_others
from headrace_broker.tools.folder_lock import hold

_SKIPPED_PRODUCER_IDS = 2**32
"""How many producer ids a restore skips: more than the broker can have handed out since the backup,
so that none is used twice."""


def restore_folder(
    stream: IO[bytes], layout: FolderLayout, *, of: object
) -> archive.BackupManifest:
    """Unpack a backup into new or empty data folders. `of` names the backup in error messages.

    Raises `headrace.Error` or `OSError`, and then leaves nothing behind.
    """
    with ExitStack() as stack:
        for folder in layout.folders:
            stack.enter_context(_filling(folder))
        tag_others(layout)
        return _fill(LocalDisk(), layout, stream, of)


@contextmanager
def _filling(folder: FolderLayout) -> Iterator[None]:
    """Create and lock one data folder. Sync it after the `with` block, or undo all on a failure."""
    disk, root = LocalDisk(), folder.root
    _require_empty(folder)
    made = [each for each in (root, *root.parents) if not each.exists()]
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with hold(folder, to_change=True):
        _require_empty(folder)
        try:
            disk.make_folder(folder.partitions)
            yield
            for each in (folder.partitions, root, *(each.parent for each in made)):
                disk.sync(each)
        except BaseException:
            with suppress(OSError):
                for path in (folder.metadata, folder.journal, folder.partitions):
                    disk.remove(path)
                for path in (folder.tag, folder.tags, folder.lock):
                    disk.remove(path)
                for each in made:
                    each.rmdir()
            raise


def _require_empty(layout: FolderLayout) -> None:
    if set(LocalDisk().names(layout.root)) - {layout.lock.name, "lost+found"}:
        raise InvalidArgument(f"{layout.root} is not empty; restore to a new or an empty folder")


def _fill(
    disk: LocalDisk, layout: FolderLayout, stream: IO[bytes], of: object
) -> archive.BackupManifest:
    draft = layout.partitions / archive.METADATA

    def place(name: str) -> Path:
        if match := archive.SEGMENT.fullmatch(name):
            return layout.folder_of(UUID(match[1]), int(match[2])).root / name
        return draft

    def write(name: str, position: int, data: bytes) -> None:
        disk.make_folder(place(name).parent)
        disk.write(place(name), position, [memoryview(data)])

    manifest = archive.unpack(stream, write, of=of)
    paths = list(map(place, manifest.files))
    for path in (*paths, *{folder for file in paths for folder in file.parents[:2]}):
        disk.sync(path)
    try:
        with closing(FolderMetadata(draft)) as metadata:
            _begin_journal(disk, layout, manifest.files)
            # Damage is restored as it is, for `headrace verify --repair`. A start will name it.
            with suppress(DamagedTransaction):
                recover(disk, layout, metadata.partitions(), {})
            # New leader epochs let clients that read past the backup detect the truncation.
            metadata.raise_leader_epochs()
            metadata.reserve_producer_ids(_SKIPPED_PRODUCER_IDS)
            skip_schema_ids(metadata, now_ms=now_ms())
    except StartupError as error:
        raise DataError(
            f"cannot restore {of}: {error}".replace(f"{draft}", f"its {draft.name}")
        ) from None
    disk.rename(draft, layout.metadata)
    return manifest


def _begin_journal(disk: LocalDisk, layout: FolderLayout, files: Mapping[str, int]) -> None:
    """Journal where each log starts and ends, so recovery does not take damage for a torn tail."""
    log_starts: dict[PartitionId, JournalEntry] = {}
    ends: dict[PartitionId, JournalEntry] = {}
    for name, size_bytes in sorted(files.items()):
        if match := archive.SEGMENT.fullmatch(name):
            channel = ChannelId(UUID(match[1]), int(match[2]), int(match[3]))
            log_starts.setdefault(channel[:2], JournalEntry(channel, LOG_START))
            ends[channel[:2]] = JournalEntry(channel, size_bytes)
    disk.make_folder(layout.journal)
    journal = Journal(disk, layout.journal)
    journal.rotate()
    journal.commit([*log_starts.values(), *ends.values()])
