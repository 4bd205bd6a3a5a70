"""The survey: finding a data folder's damage without changing a byte of it.

Flipped bits are corrected on an in-memory overlay of the disk, and recovery then runs on that
overlay. So the survey checks exactly what a repair would work from, however the broker stopped.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace_broker.access.rules import load_rules
from headrace_broker.app.data_folder import open_metadata
from headrace_broker.controller.admission import read_node_identity
from headrace_broker.errors import ApiError, StartupError
from headrace_broker.log import remote_metadata
from headrace_broker.log.damage import ANY_EPOCH, Damage
from headrace_broker.log.recovery import FoundPartition, PartitionId, recover
from headrace_broker.log.scan import file_source, walk
from headrace_broker.metadata import topic_config
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.saved_image import read_saved_image
from headrace_broker.metadata.store_image import leader_epochs
from headrace_broker.metadata.stores.embedded import StoreDamaged, open_database
from headrace_broker.tiers.block import RecoveredBlock, read_recovered_block, used_headers
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.hot import leftover_slabs, read_run
from headrace_broker.tiers.journal import Cause, Flaw
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.verify.crc_repair import (
    Correction,
    correct_journal,
    correct_remote_metadata,
    correct_slab,
    mend_batch,
)
from headrace_broker.tools.verify.disks import Overlay, SalvagingDisk
from headrace_broker.tools.verify.findings import DamageReport, RepairAction, VerifyReport
from headrace_broker.tools.verify.segments import Epochs, PartitionCheck


def survey_folder(layout: FolderLayout) -> VerifyReport:
    """Check one data folder, whose lock the caller must hold. Raises `OSError`."""
    disk, file = SalvagingDisk(), layout.metadata
    try:
        with _copy_of_metadata(disk, layout) as metadata:
            altered = _check_altered(metadata, layout.metadata)
            file = layout.run
            run = read_run(disk, layout)
            with leftover_slabs(run, layout, keep=True) as slabs:
                file, clean = layout.root, not (run and run.at_risk)
                survey = survey_logs(disk, layout, metadata, slabs or {}, stopped_cleanly=clean)
    except StartupError as error:
        return VerifyReport([DamageReport(problem=str(error), remedy=RepairAction.NONE, file=file)])
    survey.damage += [*altered, *_check_store(layout)]
    return survey


def _check_store(layout: FolderLayout) -> list[DamageReport]:
    """Check a temporary copy of the embedded metadata store, `cluster.db`."""
    if not layout.store.exists():
        return []
    with TemporaryDirectory(prefix="headrace-verify-") as scratch:
        for path in layout.store_files():
            shutil.copyfile(path, Path(scratch, path.name))
        try:
            open_database(Path(scratch, layout.store.name)).close()
        except StoreDamaged as error:
            problem = (
                f"it is damaged ({error.cause}); after a repair the next start rebuilds it, "
                "for which shards need --recover"
            )
            return [DamageReport(problem=problem, remedy=RepairAction.MEND, file=layout.store)]
        except StartupError as error:
            problem = str(error).replace(scratch, str(layout.root))
            return [DamageReport(problem=problem, remedy=RepairAction.NONE, file=layout.store)]
    return []


def _check_altered(metadata: FolderMetadata, path: Path) -> list[DamageReport]:
    """Report a `metadata.db` that fails its checksum. Raises `StartupError` if it is unusable."""
    if not metadata.was_altered:
        return []
    try:
        for topic in metadata.topics():
            topic_config.checked(topic.config)
        load_rules(metadata)
    except (ValueError, TypeError, LookupError, OSError, ApiError) as error:
        raise StartupError(f"cannot read {path} ({error}); restore a backup") from error
    problem = (
        "it fails its checksum, and a repair can only take it as it is; "
        "then check the topics' settings, the snapshots, the users and their rights"
    )
    return [DamageReport(problem=problem, remedy=RepairAction.DROP, file=path)]


@contextmanager
def _copy_of_metadata(disk: Disk, layout: FolderLayout) -> Iterator[FolderMetadata]:
    """Open a temporary copy of `metadata.db`.

    Opening the original would change it, as SQLite rolls back a transaction that a crash
    interrupted.
    """
    with TemporaryDirectory(prefix="headrace-verify-") as scratch:
        copy = FolderLayout(Path(scratch))
        copy.partitions, copy.others = layout.partitions, layout.others
        for path in layout.root.glob(f"{layout.metadata.name}*"):
            shutil.copyfile(path, copy.root / path.name)
        try:
            metadata = open_metadata(disk, copy, accept_bad_checksum=True)
        except StartupError as error:
            raise StartupError(str(error).replace(scratch, str(layout.root))) from None
        with closing(metadata):
            yield metadata


def survey_logs(
    disk: Disk,
    layout: FolderLayout,
    metadata: FolderMetadata,
    slabs: Mapping[Path, memoryview],
    *,
    stopped_cleanly: bool,
) -> VerifyReport:
    """Check the journal, the hot blocks and every partition, and plan their repair."""
    survey, overlay = VerifyReport(stopped_cleanly=stopped_cleanly), Overlay(disk)
    topics = {topic.id: topic for topic in metadata.topics()}
    folders = layout.find_partitions(disk)
    known = {layout.partition(t.id, n) for t in topics.values() for n in range(t.partitions)}
    for folder in sorted(folders - known):
        problem = (
            f"it belongs to no topic in {layout.metadata.name}; start the broker once, in case the "
            "store has the topic, and only then move it elsewhere"
        )
        survey.damage.append(DamageReport(problem=problem, remedy=RepairAction.NONE, file=folder))
    _note_flips(survey, "an entry", correct_journal(overlay, layout.journal))
    _correct_remote_metadata(survey, overlay, folders & known)
    slabs = _correct_blocks(survey, slabs)
    recovered = recover(overlay, layout, metadata.partitions(), slabs, fill=True)
    if folders and not disk.names(layout.journal):
        missing = DamageReport(
            problem="it is missing", remedy=RepairAction.MEND, file=layout.journal
        )
        survey.damage.append(missing)
    for flaw in recovered.journal_flaws:
        _note_journal(survey, flaw)
    recovered_blocks = _check_blocks(survey, slabs)
    highest_epochs = _highest_epochs(metadata)
    for id, found in _scan_mended(overlay, layout, recovered.partitions).items():
        topic = topics[id[0]]
        epochs = Epochs(found, highest_epochs.get(id))
        PartitionCheck(survey, overlay, layout, topic, found, epochs, recovered_blocks[id]).run()
    rewritten = {layout.segment(each.segment.id) for each in survey.rewrites}
    for path in sorted(set(recovered.filled) - rewritten):
        problem = "the file is cut short, and lacks only zeros"
        survey.damage.append(
            DamageReport(problem=problem, remedy=RepairAction.MEND, file=path, size_bytes=0)
        )
    return survey


def _highest_epochs(metadata: FolderMetadata) -> dict[PartitionId, int]:
    """Return each partition's highest possible leader epoch, where the folder records one."""
    if (node_identity := read_node_identity(metadata)) and node_identity.is_migrated:
        return leader_epochs(read_saved_image(metadata))
    topics = metadata.topics()
    return {(t.id, index): t.leader_epoch for t in topics for index in range(t.partitions)}


def _note_flips(survey: VerifyReport, subject: str, corrections: Iterable[Correction]) -> None:
    problem = f"{subject} has a flipped bit"
    for each in corrections:
        survey.corrections.append(each)
        survey.damage.append(
            DamageReport(
                problem=problem, remedy=RepairAction.MEND, file=each.path, position=each.position
            )
        )


def _correct_remote_metadata(
    survey: VerifyReport, overlay: Overlay, folders: Iterable[Path]
) -> None:
    for folder in sorted(folders):
        for name in overlay.names(folder):
            if name.endswith(remote_metadata.SUFFIX):
                _note_flips(
                    survey, "the upload's receipt", correct_remote_metadata(overlay, folder / name)
                )


def _correct_blocks(
    survey: VerifyReport, slabs: Mapping[Path, memoryview]
) -> dict[Path, memoryview]:
    corrected = {}
    for path, view in slabs.items():
        corrected[path], corrections = correct_slab(path, view)
        _note_flips(survey, "a hot block's header", corrections)
    return corrected


def _scan_mended(
    overlay: Overlay, layout: FolderLayout, partitions: dict[PartitionId, FoundPartition]
) -> dict[PartitionId, FoundPartition]:
    """Return the partitions as recovery finds them once their batches are mended.

    Gaps are planned from the transactions that recovery found, and a flipped bit in a marker would
    make those wrong. The mended batches go to a second overlay, so that `overlay` still shows the
    damage.
    """
    mended, changed = Overlay(overlay), set()
    for id, found in partitions.items():
        for segment in (s for s in found.segments if s.summary.damaged and not s.upload):
            path = layout.segment(segment.id)
            source = file_source(overlay, path, segment.summary.end_offset)
            for each in walk(source, 0, segment.id.base_offset):
                if isinstance(each, Damage) and (batch := mend_batch(source, each, ANY_EPOCH)):
                    mended.write(path, each.position, [batch])
                    changed.add(id)
    if not changed:
        return partitions
    return partitions | recover(mended, layout, changed, {}, fill=True).partitions


def _note_journal(survey: VerifyReport, flaw: Flaw) -> None:
    """Report an unreadable journal entry. Any records lost with it are reported by segment."""
    problem = "an entry cannot be read"
    finding = DamageReport(
        problem=problem, remedy=RepairAction.MEND, file=flaw.path, position=flaw.position
    )
    (survey.damage.append if flaw.cause is Cause.DAMAGE else survey.add_unless_torn)(finding)


def _check_blocks(
    survey: VerifyReport, slabs: Mapping[Path, memoryview]
) -> Mapping[PartitionId, list[tuple[Path, RecoveredBlock]]]:
    found: defaultdict[PartitionId, list[tuple[Path, RecoveredBlock]]] = defaultdict(list)
    for path, slab in slabs.items():
        for header_at in used_headers(path, slab):
            try:
                block = read_recovered_block(slab, header_at)
            except ValueError as error:
                problem = f"a hot block cannot be read: {error}"
                finding = DamageReport(problem=problem, remedy=RepairAction.DROP, file=path)
                survey.damage.append(finding)
            else:
                found[block.channel[:2]].append((path, block))
    return found
