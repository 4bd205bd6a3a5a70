"""Finding a data folder's damage without changing a byte of it.

Recovery runs on an overlay, so what is checked is what a start would serve, after any kind of stop.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace_broker.access.rules import load_rules
from headrace_broker.app.data_folder import open_metadata
from headrace_broker.controller.admission import read_node_identity
from headrace_broker.errors import ApiError, StartupError
from headrace_broker.log.recovery import PartitionId, recover
from headrace_broker.metadata import topic_config
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.saved_image import read_saved_image
from headrace_broker.metadata.store_image import leader_epochs
from headrace_broker.metadata.stores.embedded import StoreDamaged, open_database
from headrace_broker.tiers.block import RecoveredBlock, has_flaw, read_remnant
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.hot import leftover_blocks, read_run
from headrace_broker.tiers.journal import Flaw
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.verify.disks import Overlay, SalvagingDisk
from headrace_broker.tools.verify.findings import DamageReport, RepairAction, VerifyReport
from headrace_broker.tools.verify.segments import Epochs, PartitionCheck


def survey_folder(layout: FolderLayout) -> VerifyReport:
    """The folder must be held. Raises `OSError`."""
    disk, file = SalvagingDisk(), layout.metadata
    try:
        with _copy_of_metadata(disk, layout) as metadata:
            altered = _check_altered(metadata, layout.metadata)
            file = layout.run
            run = read_run(disk, layout)
            with leftover_blocks(run, layout, keep=True) as blocks:
                file, clean = layout.root, not (run and run.at_risk)
                survey = survey_logs(disk, layout, metadata, blocks or {}, stopped_cleanly=clean)
    except StartupError as error:
        return VerifyReport([DamageReport(problem=str(error), remedy=RepairAction.NONE, file=file)])
    survey.damage += [*altered, *_check_store(layout)]
    return survey


def _check_store(layout: FolderLayout) -> list[DamageReport]:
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
    """Opening the store itself would roll back a change that a crash had cut short."""
    with TemporaryDirectory(prefix="headrace-verify-") as scratch:
        copy = FolderLayout(Path(scratch))
        copy.partitions = layout.partitions
        for path in layout.root.glob(f"{layout.metadata.name}*"):
            shutil.copyfile(path, copy.root / path.name)
        try:
            metadata = open_metadata(disk, copy, as_it_is=True)
        except StartupError as error:
            raise StartupError(str(error).replace(scratch, str(layout.root))) from None
        with closing(metadata):
            yield metadata


def survey_logs(
    disk: Disk,
    layout: FolderLayout,
    metadata: FolderMetadata,
    blocks: Mapping[Path, memoryview],
    *,
    stopped_cleanly: bool,
) -> VerifyReport:
    survey, overlay = VerifyReport(stopped_cleanly=stopped_cleanly), Overlay(disk)
    topics = {topic.id: topic for topic in metadata.topics()}
    known = {layout.partition(t.id, n) for t in topics.values() for n in range(t.partitions)}
    folders = set(map(layout.partitions.joinpath, disk.names(layout.partitions)))
    for folder in sorted(folders - known):
        problem = f"it belongs to no topic; restore {layout.metadata.name}, or move it elsewhere"
        survey.damage.append(DamageReport(problem=problem, remedy=RepairAction.NONE, file=folder))
    recovered = recover(overlay, layout, metadata.partitions(), blocks.values(), fill=True)
    if folders and not disk.names(layout.journal):
        missing = DamageReport(
            problem="it is missing", remedy=RepairAction.MEND, file=layout.journal
        )
        survey.damage.append(missing)
    for flaw in recovered.journal_flaws:
        _note_journal(survey, flaw)
    remnants = _check_blocks(survey, blocks)
    highest_epochs = _highest_epochs(metadata)
    for id, found in recovered.partitions.items():
        topic = topics[id[0]]
        epochs = Epochs(found, highest_epochs.get(id))
        PartitionCheck(survey, overlay, layout, topic, found, epochs, remnants[id]).run()
    rewritten = {layout.segment(each.segment.id) for each in survey.rewrites}
    for path in sorted(set(recovered.filled) - rewritten):
        problem = "the file is cut short, and lacks only zeros"
        survey.damage.append(
            DamageReport(problem=problem, remedy=RepairAction.MEND, file=path, size_bytes=0)
        )
    return survey


def _highest_epochs(metadata: FolderMetadata) -> dict[PartitionId, int]:
    """Return the leader epoch that no batch can exceed, where the folder knows it."""
    if (node_identity := read_node_identity(metadata)) and node_identity.is_migrated:
        return leader_epochs(read_saved_image(metadata))
    topics = metadata.topics()
    return {(t.id, index): t.leader_epoch for t in topics for index in range(t.partitions)}


def _note_journal(survey: VerifyReport, flaw: Flaw) -> None:
    """Whatever records it has cost are found with their segments."""
    problem = "has a flipped bit" if flaw.is_flip else "cannot be read"
    finding = DamageReport(
        problem=f"an entry {problem}",
        remedy=RepairAction.MEND,
        file=flaw.path,
        position=flaw.position,
    )
    (survey.damage.append if flaw.is_flip else survey.add_unless_torn)(finding)


def _check_blocks(
    survey: VerifyReport, blocks: Mapping[Path, memoryview]
) -> Mapping[PartitionId, dict[Path, RecoveredBlock]]:
    remnants: defaultdict[PartitionId, dict[Path, RecoveredBlock]] = defaultdict(dict)
    for path, view in blocks.items():
        try:
            if remnant := read_remnant(view):
                remnants[remnant.channel[:2]][path] = remnant
        except ValueError as error:
            problem = f"the hot block cannot be read: {error}"
            survey.damage.append(DamageReport(problem=problem, remedy=RepairAction.DROP, file=path))
        else:
            if has_flaw(view):
                problem = "the hot block's header has a flipped bit"
                survey.damage.append(
                    DamageReport(problem=problem, remedy=RepairAction.MEND, file=path)
                )
    return remnants
