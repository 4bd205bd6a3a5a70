"""Crash recovery: bring every segment file up to date from the journal and the last run's hot tier.

After a crash, a segment's bytes may be in three places: its file, the journal (a write-ahead log
that all partitions share), and the hot tier's blocks, which outlive the process. The journal also
records each segment's *durable position*, up to which its bytes were synced. Below that position
the disk is the authority, and from there on the hot tier is.

1. Sync the partitions' folders. Read the journal and the hot blocks, and group what they hold by
   partition.
2. For each partition, finish any interrupted compaction swap, and list the segments.
3. Open each segment that has a successor on disk from its `.remote` or index file, or else by a
   scan. Such a segment is already whole and synced.
4. For each remaining segment, write the journal's data and then the hot blocks' into its file, scan
   what the index file does not cover, truncate a torn tail, and sync.
5. Checkpoint the journal, write the rebuilt index files, and remove the files that are below the
   log start offset.

Everything is then in synced files, and the hot blocks may be discarded. Recovery may be interrupted
at any step and run again, because it finishes and syncs each segment before it touches the next, as
spilling does.

Recovery corrects no damage. A damaged batch keeps its offsets and its bytes, and its readers get an
error. Damage that could cost more than its own batch stops start-up, before the journal or the hot
blocks are discarded, so that `headrace verify --repair` finds all that it needs.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace.records.batch import HEADER_BYTES
from headrace_broker.errors import StartupError
from headrace_broker.log import index_file, remote_metadata, swap
from headrace_broker.log.index import SegmentIndex
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.scan import scan
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.tiers.block import (
    ChannelId,
    RecoveredBlock,
    read_recovered_block,
    used_headers,
)
from headrace_broker.tiers.bucket import Upload
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.journal import (
    COMPACTED,
    LOG_START,
    TRUNCATED,
    Cause,
    Flaw,
    Journal,
    JournalEntry,
)
from headrace_broker.tiers.layout import SEGMENT_SUFFIX, FolderLayout, gaps_path
from headrace_broker.tiers.spill import Spill
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

log = logging.getLogger(__name__)

PartitionId = tuple[UUID, int]
Slabs = Mapping[Path, memoryview]
"""The files of the last run's hot tier."""

_BASE_OFFSET = re.compile(r"[0-9]{20}")


@dataclass(frozen=True)
class FoundSegment:
    """A segment as recovery found it, from which `LogManager` makes a `Segment`."""

    id: ChannelId
    summary: SegmentSummary
    index: SegmentIndex | None
    """Only a partition's last segment comes with its index."""
    saved_bytes: int
    upload: Upload | None = None
    is_evicted: bool = False
    is_without_tables: bool = False


class FoundPartition(NamedTuple):
    segments: list[FoundSegment]
    producers: ProducerStates
    has_gaps: bool = False


class Recovered(NamedTuple):
    """The outcome of recovering a data folder."""

    partitions: dict[PartitionId, FoundPartition]
    spill: Spill
    hot_damage: bool
    """Whether some of the hot tier's bytes were damaged, and so are lost."""
    guessed: bool
    """Whether damage may have destroyed acknowledged records, whose offsets will be used again."""
    journal_flaws: list[Flaw]
    filled: list[Path]
    """The segment files that were too short, and that `fill` extended with zeros."""


@dataclass
class _Evidence:
    """What the journal and the hot tier hold of one partition. The maps' keys are base offsets."""

    log_start: int = 0
    """The base offset of the first segment that has not been deleted."""
    compacted_offset: int = 0
    """Below this offset compaction may have replaced the files, so journalled data is void."""
    entries: dict[int, list[JournalEntry]] = field(default_factory=lambda: defaultdict(list))
    recovered_blocks: dict[int, list[RecoveredBlock]] = field(
        default_factory=lambda: defaultdict(list)
    )


def recover(
    disk: Disk,
    layout: FolderLayout,
    ids: Collection[PartitionId],
    slabs: Slabs,
    *,
    fill: bool = False,
    tuning: Tuning = DEFAULT_TUNING,
) -> Recovered:
    """Recover the partitions in `ids`, and start a new journal.

    Raises `StartupError` if a durable file is missing or too short, or at damage that could cost
    more than its own batch.

    `fill` is for `headrace verify`, and carries on in those cases. Missing bytes become zeros,
    which makes them damage like any other, and unreadable journal entries and hot blocks are
    skipped. No index file is written then, since a later start would trust it and never see the
    damage.
    """
    disk.make_folder(layout.journal)
    for folder in layout.folders:
        disk.make_folder(folder.partitions)
        disk.sync(folder.root)
    _sync_partition_folders(disk, layout, ids)
    journal = Journal(disk, layout.journal, tuning)
    entries, flaws = journal.replay()
    evidence = _gather_entries(ids, entries)
    hot_damage = _gather_blocks(evidence, slabs, fill=fill)
    flaws = [_classify_flaw(flaw, evidence, has_hot_tier=bool(slabs)) for flaw in flaws]
    for flaw in flaws:
        if flaw.cause is Cause.DAMAGE and not fill:
            raise _needs_repair(f"{flaw.path} is damaged at byte {flaw.position}")
    guessed = any(flaw.cause is not Cause.TEAR for flaw in flaws)
    partitions, new_entries, filled, deleted, index_files = {}, [], [], [], []
    for id in ids:
        # Repeat the `COMPACTED` entry in the new journal. A power cut could keep older journal
        # files, whose data it voids, and yet lose the file that has the entry.
        if compacted_offset := evidence[id].compacted_offset:
            new_entries.append(JournalEntry(ChannelId(*id, compacted_offset), COMPACTED))
        recovery = _PartitionRecovery(disk, layout, id, evidence.pop(id), fill)
        found = partitions[id] = recovery.run()
        hot_damage |= recovery.hot_damage
        guessed |= recovery.guessed
        filled += recovery.filled
        deleted += recovery.deleted
        index_files += [] if fill else recovery.index_files
        first, last = found.segments[0], found.segments[-1]
        if first.id.base_offset:
            new_entries.append(JournalEntry(first.id, LOG_START))
        if last.summary.size_bytes:
            new_entries.append(JournalEntry(last.id, last.summary.size_bytes))
    spill = Spill(disk, journal, new_entries, tuning)
    spill.checkpoint()
    # Wait for the checkpoint, since a log start offset read from the old journal may never have
    # been synced. If the segments below it came back, an index file made without them would lack
    # their aborted transactions.
    for path, data in index_files:
        index_file.write(disk, path, data)
    for path in deleted:
        disk.remove(path)
    return Recovered(partitions, spill, hot_damage, guessed, flaws, filled)


def reread(disk: Disk, layout: FolderLayout, log_start: ChannelId) -> FoundPartition:
    """Reopen a partition from its synced files alone, as after a truncation."""
    recovery = _PartitionRecovery(
        disk, layout, log_start[:2], _Evidence(log_start.base_offset), False
    )
    found = recovery.run()
    for path, data in recovery.index_files:
        index_file.write(disk, path, data)
    return found


def _sync_partition_folders(disk: Disk, layout: FolderLayout, ids: Iterable[PartitionId]) -> None:
    """Make the files' names durable, as recovery is about to find them.

    A kill can come between a file's removal and the sync of its folder. The log would then grow
    without that segment, until a power cut brought it back.
    """
    present = {
        folder.partitions / name
        for folder in layout.folders
        for name in disk.names(folder.partitions)
    }
    disk.sync_each([path for id in ids if (path := layout.partition(*id)) in present])


def _gather_entries(
    ids: Collection[PartitionId], entries: Iterable[JournalEntry]
) -> dict[PartitionId, _Evidence]:
    evidence = {id: _Evidence() for id in ids}
    for entry in entries:
        if of := evidence.get(entry.channel[:2]):
            if entry.kind == TRUNCATED:
                evidence[entry.channel[:2]] = _Evidence(log_start=entry.channel.base_offset)
            elif entry.kind == LOG_START:
                of.log_start = max(of.log_start, entry.channel.base_offset)
            elif entry.kind == COMPACTED:
                of.compacted_offset = max(of.compacted_offset, entry.channel.base_offset)
            else:
                of.entries[entry.channel.base_offset].append(entry)
    return evidence


def _gather_blocks(evidence: Mapping[PartitionId, _Evidence], slabs: Slabs, *, fill: bool) -> bool:
    """Add the hot blocks' contents to the evidence, and say whether any block was skipped."""
    passed_over = False
    for path, slab in slabs.items():
        for header_at in used_headers(path, slab):
            try:
                block = read_recovered_block(slab, header_at)
            except ValueError as error:
                if not fill:
                    raise _needs_repair(f"cannot read a hot block in {path} ({error})") from None
                passed_over = True
            else:
                if of := evidence.get(block.channel[:2]):
                    of.recovered_blocks[block.channel.base_offset].append(block)
    return passed_over


def _classify_flaw(
    flaw: Flaw, evidence: Mapping[PartitionId, _Evidence], *, has_hot_tier: bool
) -> Flaw:
    """Use a surviving hot tier to decide whether a journal flaw is a torn write or damage.

    A block is kept until its bytes are durable. So the hot tier has every byte of a torn entry, and
    if it lacks some, the entry had been synced and was damaged later.
    """
    if flaw.cause is not Cause.EITHER or flaw.entry is None or not has_hot_tier:
        return flaw
    channel, start, [data] = flaw.entry
    if of := evidence.get(channel[:2]):
        overlaps = (
            min(start + len(data), position + len(held)) - max(start, position)
            for _, position, held in of.recovered_blocks.get(channel.base_offset, ())
        )
        if sum(max(size_bytes, 0) for size_bytes in overlaps) < len(data):
            return flaw._replace(cause=Cause.DAMAGE)
    return flaw._replace(cause=Cause.TEAR)  # Whichever it was, no record is missing.


class _PartitionRecovery:
    """The recovery of one partition: steps 2 to 4 of the module's docstring."""

    def __init__(
        self, disk: Disk, layout: FolderLayout, id: PartitionId, evidence: _Evidence, fill: bool
    ) -> None:
        self.hot_damage = self.guessed = False
        self.filled: list[Path] = []
        self.deleted: list[Path] = []
        self.index_files: list[tuple[Path, bytes]] = []
        """Each segment's path, and an encoded index file that the caller is to write beside it."""
        self._fill = fill
        self._has_gaps = False
        self._disk = disk
        self._layout = layout
        self._id = id
        self._evidence = evidence
        self._folder = layout.partition(*id)
        self._producers = ProducerStates()
        self._remote_metadata: dict[int, remote_metadata.RemoteSegmentMetadata] = {}

    def run(self) -> FoundPartition:
        log_start, compacted_offset = self._evidence.log_start, self._evidence.compacted_offset
        swap.discard_drafts(self._disk, self._folder)
        swap.finish(self._disk, self._folder)
        (files, indexed), first = self._list_files(), max(log_start, compacted_offset)
        # A `COMPACTED` entry names a segment that exists, though it may have no file yet.
        journalled = self._evidence.entries.keys() | (
            {compacted_offset} if compacted_offset else set()
        )
        on_disk = files | indexed | {base for base in journalled if base >= first}
        # A `.remote` file implies its segment and the next, since only sealed ones are uploaded.
        on_disk |= {
            *self._remote_metadata,
            *(each.summary.end_offset for each in self._remote_metadata.values()),
        }
        bases = sorted(
            on_disk | {base for base in self._evidence.recovered_blocks if base >= first}
        )
        last_on_disk = max(on_disk, default=log_start)
        segments: list[FoundSegment] = []
        for base, successor in pairwise([*bases, None]):
            assert base is not None
            id = ChannelId(*self._id, base)
            expected = segments[-1].summary.end_offset if segments else log_start
            if base != expected and base not in on_disk:
                self.hot_damage = True  # The blocks that came before this segment's are gone.
                break
            if base < expected:
                raise StartupError(
                    f"{self._layout.segment(id)} begins within the segment before it; "
                    "move it and its index out of that folder"
                )
            # A gap before the first segment is a loss only if the journal mentions the partition,
            # since the journal then also has its log start offset.
            if base > expected and (segments or journalled):
                if not self._fill:
                    raise _lost(f"{self._folder} lacks offsets {expected} to {base}")
                segments.append(self._open_sealed(ChannelId(*self._id, expected), base))
            if base < last_on_disk:
                segments.append(self._open_sealed(id, successor))
            else:
                if segments and segments[-1].index:
                    segments[-1] = self._save(segments[-1])
                segments.append(self._restore(id, exists=base in files))
        if not segments:
            index = SegmentIndex(SegmentSummary(log_start))
            segments.append(FoundSegment(ChannelId(*self._id, log_start), index.summary, index, 0))
        return FoundPartition(segments, self._producers, self._has_gaps)

    def _list_files(self) -> tuple[set[int], set[int]]:
        """Return the base offsets of the segment files, and of the index and `.remote` files.

        Also load the remote metadata, and add files below the log start offset to `deleted`.
        """
        bases, indexed, remote_files = set(), set(), []
        for path in map(self._folder.joinpath, self._disk.names(self._folder)):
            if not _BASE_OFFSET.fullmatch(path.stem):
                self._has_gaps |= path == gaps_path(self._folder)
                continue
            if int(path.stem) < self._evidence.log_start:
                self.deleted.append(path)
            elif path.suffix == SEGMENT_SUFFIX:
                bases.add(int(path.stem))
            elif path.suffix == index_file.SUFFIX:
                indexed.add(int(path.stem))
            elif path.suffix == remote_metadata.SUFFIX:
                indexed.add(int(path.stem))
                remote_files.append(path)
        last_base = max(bases, default=0)
        for path in remote_files:
            # Damaged metadata can be ignored if the segment has its file, unless that is the last
            # file: it would be opened for appends, and outgrow the metadata if that were repaired.
            base = int(path.stem)
            self._read_remote_metadata(path, is_needed=base not in bases or base == last_base)
        return bases, indexed

    def _read_remote_metadata(self, path: Path, *, is_needed: bool) -> None:
        try:
            if found := remote_metadata.read(self._disk, path):
                self._remote_metadata[int(path.stem)] = found
        except ValueError as error:
            if is_needed and not self._fill:
                raise _needs_repair(str(error)) from None
            log.error("%s, and is passed over", error)

    def _open_sealed(self, id: ChannelId, end_offset: int | None) -> FoundSegment:
        """Open a segment that has a successor on disk, and so is whole and synced."""
        path = self._layout.segment(id)
        if uploaded := self._remote_metadata.get(id.base_offset):
            return self._open_uploaded(id, uploaded)
        try:
            size_bytes = self._disk.size(path)
        except FileNotFoundError:
            if not self._fill:
                raise _lost(f"{path} is missing") from None
            self._disk.make_folder(self._folder)
            self._disk.write(path, 0, [])
            size_bytes = 0
        head = index_file.read_head(self._disk, path)
        if head and head.summary.size_bytes == size_bytes:
            self._producers = ProducerStates.decode(head.producers)
            return FoundSegment(
                id, head.summary, None, size_bytes, is_without_tables=not head.tables
            )
        return self._save(self._scan(id, size_bytes or HEADER_BYTES, end_offset=end_offset))

    def _open_uploaded(
        self, id: ChannelId, found: remote_metadata.RemoteSegmentMetadata
    ) -> FoundSegment:
        size_bytes, is_evicted = found.summary.size_bytes, True
        with suppress(FileNotFoundError):
            is_evicted = self._disk.size(self._layout.segment(id)) != size_bytes
        self._producers = ProducerStates.decode(found.producers)
        return FoundSegment(id, found.summary, None, size_bytes, found.upload, is_evicted)

    def _restore(self, id: ChannelId, *, exists: bool) -> FoundSegment:
        """Rebuild a segment whose file may be behind, or torn past its durable position."""
        disk, path = self._disk, self._layout.segment(id)
        if not exists:
            is_synced = any(entry.position for entry in self._evidence.entries[id.base_offset])
            if is_synced and not (self._replayed(id) or self._fill):
                raise _lost(f"{path} is missing")
            disk.make_folder(self._folder)
            disk.write(path, 0, [])
        durable_bytes = 0
        for _, position, [data] in self._evidence.entries[id.base_offset]:
            durable_bytes = max(durable_bytes, position + len(data))
            if data:
                disk.write(path, position, [data])
        hot_bytes = durable_bytes
        for _, position, data in sorted(
            self._evidence.recovered_blocks[id.base_offset], key=_position
        ):
            hot_bytes = max(hot_bytes, position + len(data))
            if position <= durable_bytes < hot_bytes:
                disk.write(path, durable_bytes, [data[durable_bytes - position :]])
                durable_bytes = hot_bytes
        found = self._scan(id, durable_bytes)
        self.hot_damage |= found.summary.size_bytes < hot_bytes
        if not found.saved_bytes or disk.size(path) != found.saved_bytes or self._replayed(id):
            disk.truncate(path, found.summary.size_bytes)
            for changed in (path, self._folder, self._folder.parent):
                disk.sync(changed)
        return found

    def _replayed(self, id: ChannelId) -> bool:
        return any(any(entry.parts) for entry in self._evidence.entries[id.base_offset])

    def _scan(
        self, id: ChannelId, durable_bytes: int, *, end_offset: int | None = None
    ) -> FoundSegment:
        """Index a segment, scanning only the batches that its index file does not cover."""
        disk, path = self._disk, self._layout.segment(id)
        head = index_file.read_head(disk, path)
        durable_bytes = max(durable_bytes, head.summary.size_bytes if head else 0)
        if (size_bytes := disk.size(path)) < durable_bytes:
            if not self._fill:
                raise _lost(f"{path} is cut short at byte {size_bytes}, within what was synced")
            disk.write(path, durable_bytes - 1, [memoryview(b"\0")])
            disk.sync(path)
            self.filled.append(path)
        if head and (index := index_file.read_index(disk, path, head)):
            self._producers = ProducerStates.decode(head.producers)
        else:
            index = SegmentIndex(SegmentSummary(id.base_offset))
        saved_bytes = index.summary.size_bytes
        self.guessed |= scan(
            disk,
            path,
            index,
            self._producers,
            durable_bytes=durable_bytes,
            end_offset=end_offset,
            strict=not self._fill,
        )
        return FoundSegment(id, index.summary, index, saved_bytes)

    def _save(self, found: FoundSegment) -> FoundSegment:
        """Queue a sealed segment's index file for writing, and return it without its index."""
        assert found.index is not None
        data = index_file.encode(found.index, self._producers.encode())
        self.index_files.append((self._layout.segment(found.id), data))
        return replace(found, index=None, saved_bytes=found.summary.size_bytes)


def _position(recovered_block: RecoveredBlock) -> int:
    return recovered_block.position


def _needs_repair(cause: str) -> StartupError:
    return StartupError(f"{cause}; run `headrace verify --repair`")


def _lost(cause: str) -> StartupError:
    return StartupError(
        f"{cause}; restore the file, or go on without it by `headrace verify --repair`"
    )
