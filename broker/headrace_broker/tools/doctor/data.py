"""Checks of the data folder and its disk, and finding a broker that is running in the folder."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from headrace.units import format_size
from headrace_broker.app.host_resources import require_owner
from headrace_broker.app.shards import check_count
from headrace_broker.errors import StartupError
from headrace_broker.settings import Settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.hot import RunRecord, read_run, require_mounted
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.other_folders import check_others, layout_of
from headrace_broker.tiers.space import auto_min_free
from headrace_broker.tools.doctor.findings import Check, CheckResult
from headrace_broker.tools.doctor.places import mount_of, nearest, obstacle

_FOLDER, _DISK = Check("data folder"), Check("disk")
_NETWORKED = ("nfs", "nfs4", "cifs", "smb3", "9p", "fuse.sshfs")


def running_broker(settings: Settings) -> psutil.Process | None:
    """Return the process of the broker that is using the data folder, if any.

    The process is confirmed by its open files, since trying the lock could make a starting broker
    fail.
    """
    with suppress(OSError, ValueError, psutil.Error):
        lock = FolderLayout(settings.data_dir).lock.resolve()
        process = psutil.Process(int(lock.read_text()))
        if any(file.path == str(lock) for file in process.open_files()):
            # Shard 0 holds the lock, and only its supervisor has every shard's ports.
            return process.parent() if settings.shards > 1 else process
    return None


def last_runs(settings: Settings) -> list[RunRecord]:
    """Return each shard's record of its last run. Raises `StartupError` or `OSError`."""
    layouts = map(FolderLayout(settings.data_dir).shard, range(settings.shards))
    return [run for layout in layouts if (run := read_run(LocalDisk(), layout))]


def check_data(settings: Settings, running: psutil.Process | None) -> Iterator[CheckResult]:
    folder = settings.data_dir.absolute()
    fix = "run this as the broker's user, give that user the folder, or choose another --data-dir"
    if cause := next(filter(None, (obstacle(each.absolute()) for each in settings.data_dirs)), ""):
        yield _FOLDER.fail(cause, fix)
        return
    try:
        require_owner(folder)
        check_count(settings)
        for shard in map(layout_of(settings.data_dirs).shard, range(settings.shards)):
            check_others(shard)
            shard.find_partitions(LocalDisk())
        for run in last_runs(settings):
            require_mounted(run)
    except StartupError as error:
        yield _FOLDER.refusal(error)
    except OSError as error:
        yield _FOLDER.fail(f"cannot read {error.filename}: {error.strerror}", fix)
    else:
        if running:
            yield _FOLDER.ok(f"{folder} is in use by a running broker (process {running.pid})")
        else:
            yield _FOLDER.ok(f"{folder} can be {'used' if folder.exists() else 'made'}")
    for each in settings.data_dirs:
        yield _check_disk(each, settings.min_free_disk)


def _check_disk(folder: Path, min_free_bytes: int | None) -> CheckResult:
    there = nearest(folder)
    mount, usage = mount_of(there), shutil.disk_usage(there)
    if min_free_bytes is None:
        min_free_bytes = auto_min_free(usage.total)
    free = f"{format_size(usage.free)} free on {mount.filesystem} at {mount.point}, for {folder}"
    if usage.free <= min_free_bytes:
        return _DISK.fail(
            f"{free}, and producers are refused at {format_size(min_free_bytes)}",
            "free some space, lower min_free_disk, or choose another --data-dir",
        )
    if mount.is_memory:
        return _DISK.warn(f"{free}, which a restart empties", "put --data-dir on an SSD")
    if mount.filesystem in _NETWORKED:
        return _DISK.warn(
            f"{free}, whose locks and syncs depend on a server", "put --data-dir on a local SSD"
        )
    return _DISK.ok(free)
