"""Recovery: bring every segment file up to date from the journal and the last run's hot blocks.

Disk wins up to its durable position, and the hot tier after it. When recovery ends, all is in
synced files and the hot blocks may be discarded. It may be cut short at any step and run again,
because it finishes and syncs each segment before it touches the next, as spilling does.

Recovery corrects no damage. A damaged batch keeps its offsets and its bytes, and its readers are
told. Damage that could cost more than its own batch stops the start, before the journal or the hot
blocks are given up, so that `headrace verify --repair` finds all that it needs.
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
from headrace_broker.log.index import SegmentIndex, SegmentSummary
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.scan import scan
from headrace_broker.tiers.block import ChannelId, RecoveredBlock, read_recovered_block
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
from headrace_broker.tiers.layout import SEGMENT_SUFFIX, FolderLayout
from headrace_broker.tiers.spill import Spill
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

log = logging.getLogger(__name__)

PartitionId = tuple[UUID, int]
Blocks = Mapping[Path, memoryview] | Collection[memoryview]
"""The last run's hot blocks, by file if they have files."""

_BASE_OFFSET = re.compile(r"[0-9]{20}")


@dataclass(frozen=True)
class FoundSegment:
    id: ChannelId
    summary: SegmentSummary
    index: SegmentIndex | None
    """Only a partition's last segment comes with its index."""
    saved_bytes: int
    upload: Upload | None = None
    is_evicted: bool = False


class FoundPartition(NamedTuple):
    segments: list[FoundSegment]
    producers: ProducerStates


class Recovered(NamedTuple):
    partitions: dict[PartitionId, FoundPartition]
    spill: Spill
    hot_damage: bool
    """Whether some of the hot tier's bytes were damaged, and so are lost."""
    guessed: bool
    """Whether damage may have taken acknowledged records, whose offsets will be used again."""
    journal_flaws: list[Flaw]
    filled: list[Path]


@dataclass
class _Evidence:
    """What the journal and the hot tier say of one partition, by base offset."""

    floor: int = 0
    seal: int = 0
    entries: dict[int, list[JournalEntry]] = field(default_factory=lambda: defaultdict(list))
    recovered_blocks: dict[int, list[RecoveredBlock]] = field(
        default_factory=lambda: defaultdict(list)
    )


def recover(
    disk: Disk,
    layout: FolderLayout,
    ids: Collection[PartitionId],
    blocks: Blocks,
    *,
    fill: bool = False,
    tuning: Tuning = DEFAULT_TUNING,
) -> Recovered:
    """Raises `StartupError` if a durable file is missing or cut short, or at unsafe damage.

    `fill` is for a repair, and goes on regardless. Zeros take the place of what is missing, which
    makes it damage like any other, and unreadable journal entries and hot blocks are passed over.
    No sidecar is written then, since a later start would trust it and never see the damage.
    """
    disk.make_folder(layout.journal)
    disk.make_folder(layout.partitions)
    disk.sync(layout.root)
    journal = Journal(disk, layout.journal, tuning)
    entries, flaws = journal.replay()
    evidence = _gather_entries(ids, entries)
    hot_damage = _gather_blocks(evidence, blocks, fill=fill)
    flaws = [_reconsider(flaw, evidence, has_hot_tier=bool(blocks)) for flaw in flaws]
    for flaw in flaws:
        if flaw.cause is Cause.DAMAGE and not fill:
            raise _needs_repair(f"{flaw.path} is damaged at byte {flaw.position}")
    guessed = any(flaw.cause is not Cause.TEAR for flaw in flaws)
    partitions, facts, filled, deleted, index_files = {}, [], [], [], []
    for id in ids:
        if seal := evidence[id].seal:  # A cut may leave older journals, but not the one with this.
            facts.append(JournalEntry(ChannelId(*id, seal), COMPACTED))
        recovery = _PartitionRecovery(disk, layout, id, evidence.pop(id), fill)
        found = partitions[id] = recovery.run()
        hot_damage |= recovery.hot_damage
        guessed |= recovery.guessed
        filled += recovery.filled
        deleted += recovery.deleted
        index_files += [] if fill else recovery.index_files
        first, last = found.segments[0], found.segments[-1]
        if first.id.base_offset:
            facts.append(JournalEntry(first.id, LOG_START))
        if last.summary.size_bytes:
            facts.append(JournalEntry(last.id, last.summary.size_bytes))
    spill = Spill(disk, journal, facts, tuning)
    spill.checkpoint()
    # Only now, since a floor that was read may never have been synced. If the segments below it
    # came back, a sidecar that was made without them would lack their aborted transactions.
    for path, data in index_files:
        index_file.write(disk, path, data)
    for path in deleted:
        disk.remove(path)
    return Recovered(partitions, spill, hot_damage, guessed, flaws, filled)


def reread(disk: Disk, layout: FolderLayout, floor: ChannelId) -> FoundPartition:
    """Return a partition that is whole in its synced files."""
    recovery = _PartitionRecovery(disk, layout, floor[:2], _Evidence(floor.base_offset), False)
    found = recovery.run()
    for path, data in recovery.index_files:
        index_file.write(disk, path, data)
    return found


def _gather_entries(
    ids: Collection[PartitionId], entries: Iterable[JournalEntry]
) -> dict[PartitionId, _Evidence]:
    evidence = {id: _Evidence() for id in ids}
    for entry in entries:
        if of := evidence.get(entry.channel[:2]):
            if entry.kind == TRUNCATED:
                evidence[entry.channel[:2]] = _Evidence(floor=entry.channel.base_offset)
            elif entry.kind == LOG_START:
                of.floor = max(of.floor, entry.channel.base_offset)
            elif entry.kind == COMPACTED:
                of.seal = max(of.seal, entry.channel.base_offset)
            else:
                of.entries[entry.channel.base_offset].append(entry)
    return evidence


def _gather_blocks(
    evidence: Mapping[PartitionId, _Evidence], blocks: Blocks, *, fill: bool
) -> bool:
    """Add the hot blocks' contents to the evidence, and say whether any block was passed over."""
    passed_over = False
    for name, block in blocks.items() if isinstance(blocks, Mapping) else enumerate(blocks):
        try:
            recovered_block = read_recovered_block(block)
        except ValueError as error:
            if not fill:
                raise _needs_repair(f"cannot read hot block {name} ({error})") from None
            passed_over = True
        else:
            if recovered_block and (of := evidence.get(recovered_block.channel[:2])):
                of.recovered_blocks[recovered_block.channel.base_offset].append(recovered_block)
    return passed_over


def _reconsider(
    flaw: Flaw, evidence: Mapping[PartitionId, _Evidence], *, has_hot_tier: bool
) -> Flaw:
    """Settle by the hot tier, if it has survived, what the journal alone could not.

    A block is kept until its bytes are durable. So the hot tier has every byte of a torn entry,
    and an entry of which it lacks some was synced.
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
    def __init__(
        self, disk: Disk, layout: FolderLayout, id: PartitionId, evidence: _Evidence, fill: bool
    ) -> None:
        self.hot_damage = self.guessed = False
        self.filled: list[Path] = []
        self.deleted: list[Path] = []
        self.index_files: list[tuple[Path, bytes]] = []
        """Each segment's path, and a sidecar that the caller is to write beside it."""
        self._fill = fill
        self._disk = disk
        self._layout = layout
        self._id = id
        self._evidence = evidence
        self._folder = layout.partition(*id)
        self._producers = ProducerStates()
        self._receipts: dict[int, remote_metadata.RemoteSegmentMetadata] = {}

    def run(self) -> FoundPartition:
        floor, seal = self._evidence.floor, self._evidence.seal
        swap.discard_drafts(self._disk, self._folder)
        swap.finish(self._disk, self._folder)
        (files, indexed), first = self._list_files(), max(floor, seal)
        # A seal names a segment that exists, though it may have had no bytes to write yet.
        journalled = self._evidence.entries.keys() | ({seal} if seal else set())
        on_disk = files | indexed | {base for base in journalled if base >= first}
        # So does a receipt, as only a sealed segment is uploaded.
        on_disk |= {*self._receipts, *(each.summary.end_offset for each in self._receipts.values())}
        bases = sorted(
            on_disk | {base for base in self._evidence.recovered_blocks if base >= first}
        )
        last_on_disk = max(on_disk, default=floor)
        segments: list[FoundSegment] = []
        for base, successor in pairwise([*bases, None]):
            assert base is not None
            id = ChannelId(*self._id, base)
            expected = segments[-1].summary.end_offset if segments else floor
            if base != expected and base not in on_disk:
                self.hot_damage = True  # The blocks that came before this segment's are gone.
                break
            if base < expected:
                raise StartupError(
                    f"{self._layout.segment(id)} begins within the segment before it; "
                    "move it and its index out of that folder"
                )
            # A journal that knows the partition also knows where it starts.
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
            index = SegmentIndex(SegmentSummary(floor))
            segments.append(FoundSegment(ChannelId(*self._id, floor), index.summary, index, 0))
        return FoundPartition(segments, self._producers)

    def _list_files(self) -> tuple[set[int], set[int]]:
        """Return the base offsets of segments and of sidecars, and note what is below the floor."""
        bases, indexed, receipts = set(), set(), []
        for path in map(self._folder.joinpath, self._disk.names(self._folder)):
            if not _BASE_OFFSET.fullmatch(path.stem):
                continue
            if int(path.stem) < self._evidence.floor:
                self.deleted.append(path)
            elif path.suffix == SEGMENT_SUFFIX:
                bases.add(int(path.stem))
            elif path.suffix == index_file.SUFFIX:
                indexed.add(int(path.stem))
            elif path.suffix == remote_metadata.SUFFIX:
                indexed.add(int(path.stem))
                receipts.append(path)
        last_base = max(bases, default=0)
        for path in receipts:
            # The last file would be opened for appends, and so outgrow a receipt that was repaired.
            base = int(path.stem)
            self._read_receipt(path, is_needed=base not in bases or base == last_base)
        return bases, indexed

    def _read_receipt(self, path: Path, *, is_needed: bool) -> None:
        try:
            if found := remote_metadata.read(self._disk, path):
                self._receipts[int(path.stem)] = found
        except ValueError as error:
            if is_needed and not self._fill:
                raise _needs_repair(str(error)) from None
            log.error("%s, and is passed over", error)

    def _open_sealed(self, id: ChannelId, end_offset: int | None) -> FoundSegment:
        """Open a segment that has a successor on disk, and so is whole and synced."""
        path = self._layout.segment(id)
        if uploaded := self._receipts.get(id.base_offset):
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
            return FoundSegment(id, head.summary, None, size_bytes)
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
            for changed in (path, self._folder, self._layout.partitions):
                disk.sync(changed)
        return found

    def _replayed(self, id: ChannelId) -> bool:
        return any(any(entry.parts) for entry in self._evidence.entries[id.base_offset])

    def _scan(
        self, id: ChannelId, durable_bytes: int, *, end_offset: int | None = None
    ) -> FoundSegment:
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
