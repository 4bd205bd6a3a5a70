"""Opens a data folder, and recovers what the last run left before a new hot tier is created."""

import logging

from headrace_broker.errors import StartupError
from headrace_broker.log.recovery import Recovered, Slabs, recover
from headrace_broker.metadata.cache import MetadataCache, StoreBehind
from headrace_broker.metadata.folder_metadata import FolderMetadata, LocalTopic
from headrace_broker.metadata.store_image import lacks_topic
from headrace_broker.settings import Settings
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.hot import leftover_slabs, read_run
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.other_folders import require_first
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

log = logging.getLogger(__name__)


def open_metadata(
    disk: Disk, layout: FolderLayout, *, accept_bad_checksum: bool = False
) -> FolderMetadata:
    """Open `metadata.db`. Raises `StartupError` if it is missing although partitions exist.

    With `accept_bad_checksum`, rows that fail their checksums are accepted, as a repair needs.
    """
    require_first(layout)
    present = layout.metadata.exists() and layout.metadata.stat().st_size
    if not present and any(disk.names(folder.partitions) for folder in layout.folders):
        raise StartupError(
            f"{layout.metadata} is missing, and the partitions beside it mean nothing without it; "
            "restore it from a copy, or choose another --data-dir"
        )
    return FolderMetadata(layout.metadata, accept_bad_checksum=accept_bad_checksum)


def list_unlisted_topics(
    layout: FolderLayout, metadata: FolderMetadata, cache: MetadataCache
) -> None:
    """Add to `metadata.db` the cluster's topics and partitions that have files here but no entry.

    This happens when `metadata.db` was restored from an older copy. The partitions that it lacks
    would otherwise be created empty, over their existing files.
    """
    listed = {each.id: each for each in metadata.topics()}
    folders = layout.find_partitions(LocalDisk())
    for name, spec in cache.topics.items():
        old, size = listed.get(spec.id), len(spec.first_replicas)
        unlisted = range(old.partitions if old else 0, size)
        if not any(layout.partition(spec.id, index) in folders for index in unlisted):
            continue
        with metadata.transaction():
            for other in (
                each for each in listed.values() if each.name == name and each is not old
            ):
                if other.id not in cache.deleted:
                    raise StoreBehind(lacks_topic(name))
                metadata.mark_deleted(other.id)
            metadata.forget(spec.id)
            metadata.add_topic(LocalTopic(spec.id, name, size, spec.config, 0))


def recover_folder(
    layout: FolderLayout, metadata: FolderMetadata, *, disk: Disk | None = None, fill: bool = False
) -> Recovered:
    """Recover the logs from the journal and the last run's hot tier, and then remove that tier.

    `fill` is for `headrace verify --repair`; see `log.recovery.recover`.
    """
    disk = disk or LocalDisk()
    run = read_run(disk, layout)
    with leftover_slabs(run, layout) as slabs:
        if slabs:
            log.info("the last run did not stop cleanly; recovering its hot tier")
        any_hot = any(topic.config.get("durability") == "hot" for topic in metadata.topics())
        at_risk = bool(run and run.at_risk and (run.acks_hot or any_hot))
        return recover_logs(disk, layout, metadata, slabs, at_risk=at_risk, fill=fill)


def recover_logs(
    disk: Disk,
    layout: FolderLayout,
    metadata: FolderMetadata,
    slabs: Slabs | None,
    *,
    at_risk: bool,
    fill: bool = False,
    tuning: Tuning = DEFAULT_TUNING,
) -> Recovered:
    """Recover every partition, and record in `metadata.db` if records may have been lost.

    `slabs` are the last run's hot tier, or None if they are gone. `at_risk` says whether they
    may have held acknowledged writes that were not on disk.
    """
    recovered = recover(disk, layout, metadata.partitions(), slabs or {}, fill=fill, tuning=tuning)
    lost = at_risk and (slabs is None or recovered.hot_damage)
    if lost or recovered.guessed:
        # Record this before the old hot folder is removed. The lost offsets may be used again for
        # other records, and the cluster must be told.
        metadata.record_loss()
    if lost:
        log.warning(
            "the last run did not stop cleanly and its hot tier is %s, so the tail of each "
            "partition may have been lost; everything that had been spilled is kept",
            "damaged" if slabs else "gone",
        )
    elif slabs:
        log.info("recovered from the hot tier of a run that did not stop cleanly")
    return recovered


def describe_promise(settings: Settings, *, persistent: bool) -> str:
    """Return a sentence that says which failures an acknowledged write survives."""
    if settings.durability == "disk":
        return "an acknowledged write is in a synced file: it survives kill -9 and power loss"
    if persistent:
        return (
            "an acknowledged write is in persistent memory, flushed: "
            "it survives kill -9 and power loss"
        )
    if settings.max_unsynced is None:
        at_risk = "all that is not yet spilled (max_unsynced is off)"
    else:
        at_risk = f"the last {settings.max_unsynced / 1000:g} s (max_unsynced)"
    return (
        "an acknowledged write is in shared memory: "
        f"it survives kill -9, and power loss can take {at_risk}"
    )
