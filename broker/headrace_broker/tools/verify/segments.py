"""Checking every batch of a partition, as recovery would leave it, and planning its repair."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from headrace.records.batch import CONTROL_BIT, read_header
from headrace_broker.log import index_file, remote_metadata
from headrace_broker.log.damage import ANY_EPOCH, Damage, SegmentBytes
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.recovery import FoundPartition, FoundSegment
from headrace_broker.log.scan import Batch, file_source, walk
from headrace_broker.metadata.folder_metadata import LocalTopic
from headrace_broker.tiers.block import RecoveredBlock
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.verify.crc_repair import mend_batch
from headrace_broker.tools.verify.disks import Overlay
from headrace_broker.tools.verify.findings import (
    DamageReport,
    Evicted,
    RepairAction,
    Rewrite,
    VerifyReport,
)
from headrace_broker.tools.verify.gaps import Gap, Gaps, Mended


class Epochs:
    """The leader epochs that a partition's batches may have. No checksum covers that field.

    No batch's epoch is above the partition's epoch in the folder's copy of the metadata store. A
    folder from the first release has no such copy, and there only the segments' indexes can tell.
    """

    def __init__(self, found: FoundPartition, current: int | None) -> None:
        # `survey._scan_mended` gives ANY_EPOCH to a batch whose own epoch is impossible.
        most = ANY_EPOCH - 1 if current is None else current
        starts = [at for each in found.segments for at in each.summary.epochs if at[0] <= most]
        self._epochs = [epoch for epoch, _ in starts]
        self._first_offsets = [first_offset for _, first_offset in starts]
        self.highest = max(self._epochs, default=0) if current is None else current

    def for_repair(self, offset: int) -> int:
        """Return the epoch to give a batch whose own is damaged. Replicas must agree on it."""
        if not self._epochs:
            return self.highest
        return self._epochs[max(bisect_right(self._first_offsets, offset) - 1, 0)]


class PartitionCheck:
    """The check of one recovered partition. `run` adds its findings and rewrites to the report."""

    def __init__(
        self,
        survey: VerifyReport,
        disk: Overlay,
        layout: FolderLayout,
        topic: LocalTopic,
        found: FoundPartition,
        epochs: Epochs,
        recovered_blocks: Sequence[tuple[Path, RecoveredBlock]],
    ) -> None:
        self._survey = survey
        self._disk = disk
        self._layout = layout
        self._topic = topic.name
        self._epochs = epochs
        self._segments = found.segments
        self._base_offsets = {segment.id.base_offset for segment in found.segments}
        self._recovered_blocks = recovered_blocks
        self._gaps = Gaps(found)
        self._finding = partial(
            DamageReport, topic=topic.name, partition=found.segments[0].id.partition
        )

    def run(self) -> None:
        rewrites = []
        for segment in self._segments:
            path = self._layout.segment(segment.id)
            self._check_index_file(path)
            self._check_remote_metadata(path)
            if segment.upload:
                self._check_uploaded(path, segment)
                continue
            self._disk.write(path, 0, [])  # An empty partition has no file.
            self._check_tail(path, segment)
            rewrites.append(Rewrite(segment, list(self._check_batches(path, segment))))
        self._gaps.finish()
        self._survey.partitions += 1
        for segment, patches in rewrites:
            self._survey.damage += (self._describe(segment, patch) for patch in patches)
        self._survey.rewrites += (each for each in rewrites if each.patches)
        self._check_blocks(self._segments[-1])

    def _check_blocks(self, last: FoundSegment) -> None:
        for path, (channel, position, data) in self._recovered_blocks:
            if (channel, position + len(data)) > (last.id, last.summary.size_bytes):
                problem = "a hot block follows one that is lost, and is lost with it"
                finding = self._finding(problem=problem, remedy=RepairAction.DROP, file=path)
                self._survey.damage.append(finding)

    def _check_index_file(self, segment: Path) -> None:
        disk, path = self._disk.real, segment.with_suffix(index_file.SUFFIX)
        try:
            if not disk.size(path) or index_file.is_outdated(disk, segment):
                return
        except FileNotFoundError:
            return
        head = index_file.read_head(disk, segment)
        if not (head and index_file.read_index(disk, segment, head)):
            problem = "the index is damaged"
            self._survey.add_unless_torn(
                self._finding(problem=problem, remedy=RepairAction.MEND, file=path)
            )

    def _check_remote_metadata(self, segment: Path) -> None:
        try:
            remote_metadata.read(self._disk, segment)
        except ValueError:  # If the segment is lost as a result, that is a separate finding.
            self._discard(
                segment.with_suffix(remote_metadata.SUFFIX), "the upload's receipt is damaged"
            )

    def _check_uploaded(self, path: Path, segment: FoundSegment) -> None:
        if segment.is_evicted:
            found = remote_metadata.read(self._disk, path)
            assert found is not None
            self._gaps.skip(segment.summary, ProducerStates.decode(found.producers))
            evicted = Evicted(self._topic, path.with_suffix(remote_metadata.SUFFIX), segment)
            self._survey.evicted.append(evicted)
            # Recovery counts a segment that has a file as evicted only if the file's size is wrong.
            is_damaged = path.name in self._disk.names(path.parent)
        else:
            is_damaged = bool(list(self._check_batches(path, segment)))
        if is_damaged:
            self._discard(path, "the file is damaged, and object storage has a good copy")

    def _discard(self, path: Path, problem: str) -> None:
        self._survey.damage.append(
            self._finding(problem=problem, remedy=RepairAction.MEND, file=path)
        )
        self._survey.discards.append(path)

    def _check_tail(self, path: Path, segment: FoundSegment) -> None:
        (file, real_bytes), end = self._disk.source(path), segment.summary.size_bytes
        if real_bytes and real_bytes > end:
            problem = f"{real_bytes - end:,} byte(s) follow the last whole batch"
            self._survey.add_unless_torn(
                self._finding(problem=problem, remedy=RepairAction.DROP, file=file, position=end)
            )

    def _check_batches(self, path: Path, segment: FoundSegment) -> Iterator[Mended | Gap]:
        """Yield a replacement for each damaged range of a segment, and count its records."""
        summary, overruled = segment.summary, self._disk.overruled(path)
        source = file_source(self._disk, path, summary.end_offset)
        position, offset = 0, segment.id.base_offset
        for found in walk(source, position, offset, self._epochs.highest):
            if isinstance(found, Damage):
                yield self._patch(source, found, is_recorded=not summary.damaged)
                position, offset = found.end_position, found.end_offset
                continue
            self._count(found)
            end_position, end_offset = position + len(found[1]), found[0].end_offset
            if bisect_left(overruled, position) < bisect_left(overruled, end_position):
                place = Damage(position, end_position, offset, end_offset)
                problem = "a batch is damaged, and the journal or the hot tier has a good copy"
                self._survey.damage.append(self._at(place, path, problem, RepairAction.MEND))
            position, offset = end_position, end_offset
        if offset < summary.end_offset:
            rest = Damage(position, position, offset, summary.end_offset)
            yield self._patch(source, rest, is_recorded=not summary.damaged)
        self._survey.size_bytes += position

    def _count(self, found: Batch) -> None:
        self._gaps.see(*found)
        if not found[0].attributes & CONTROL_BIT:
            self._survey.records += found[0].record_count

    def _patch(self, source: SegmentBytes, damage: Damage, *, is_recorded: bool) -> Mended | Gap:
        """Mend a damaged batch if possible, or else plan a gap in its place."""
        first = source.header(damage.position)
        stated_offset = (
            first.base_offset if first and damage.size_bytes == source.end_position else -1
        )
        # A whole file that starts at another segment's base offset may be a misplaced copy of that
        # segment, and must not be mended to fit here.
        misplaced = stated_offset != damage.base_offset and stated_offset in self._base_offsets
        epoch = self._epochs.for_repair(damage.base_offset)
        if not misplaced and (batch := mend_batch(source, damage, epoch)):
            self._count((read_header(batch), batch))
            return Mended(damage, batch)
        return self._gaps.lose(damage, first, is_recorded=is_recorded)

    def _describe(self, segment: FoundSegment, patch: Mended | Gap) -> DamageReport:
        path, damage = self._layout.segment(segment.id), patch.damage
        real_bytes, block = self._disk.source(path)[1], self._block_with(segment, damage)
        remedy = RepairAction.DROP
        if isinstance(patch, Mended):
            problem, remedy = "a batch is damaged, and can be put right", RepairAction.MEND
        elif damage.base_offset == damage.end_offset:
            problem, remedy = "these bytes belong to no batch", RepairAction.MEND
        elif not block and real_bytes is None:
            problem = "the file is missing"
        elif not block and (real_bytes or 0) < damage.end_position:
            problem = "the file is cut short"
        else:
            problem = "the records are damaged"
        if isinstance(patch, Gap) and patch.doubtful:
            problem += f"; {patch.doubtful} transaction(s) that may end here count as aborted"
        finding = self._at(damage, path, problem, remedy)
        return replace(finding, file=block, position=0, size_bytes=None) if block else finding

    def _block_with(self, segment: FoundSegment, damage: Damage) -> Path | None:
        """Return the slab that some damage is in, unless it is in the segment's file."""
        if (self._disk.source(self._layout.segment(segment.id))[1] or 0) < damage.end_position:
            for path, (channel, position, data) in self._recovered_blocks:
                if channel == segment.id and position <= damage.position < position + len(data):
                    return path
        return None

    def _at(self, place: Damage, path: Path, problem: str, remedy: RepairAction) -> DamageReport:
        return self._finding(
            problem=problem,
            remedy=remedy,
            file=self._disk.source(path)[0],
            position=place.position,
            size_bytes=place.size_bytes,
            start_offset=place.base_offset,
            end_offset=place.end_offset,
        )
