"""The hot tier's folder, and `run.json`, which lets the next run find that folder.

A *run* is one broker process, from start to stop. Each run creates a folder with a random name, so
brokers do not collide and stale blocks are never mistaken for fresh ones. The next run recovers
whatever is left there to disk, and removes the folder. Slabs are never carried over, so trainers
that still map them are not disturbed.

`pool.py` explains how the blocks are allocated and reused within a run.
"""

import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from headrace.mapping import map_file
from headrace_broker.errors import StartupError, require_version
from headrace_broker.tiers.block import SUFFIXES
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.disk import LocalDisk, opened, replace_file, try_lock
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.memory import FolderMemory, is_dax, libpmem_flush, msync_flush
from headrace_broker.tiers.sizing import choose_size

VERSION = 2
"""Raised with the format of the hot tier, so that a release that cannot read it does not start."""
_SHARED_MEMORY = Path("/dev/shm")
_MARKER = "in-use"
"""A file in the hot folder, which its broker keeps locked while it runs."""
_REMOVAL_TRIES = 1000


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What `run.json` says about the last run."""

    version: int = VERSION
    data_dir: str
    hot_folder: str
    boot_id: str | None
    """The boot that a volatile tier's blocks belong to. None on persistent memory."""
    at_risk: bool
    """Whether the hot folder may hold acknowledged bytes that the disk does not."""
    acks_hot: bool = True
    """Whether `durability` was `hot`. If not, only topics that override it were at risk."""
    checksum: int | None = None
    """The CRC-32 of the other fields. A damaged path or boot id would look like a lost hot tier."""


def _with_checksum(run: RunRecord) -> RunRecord:
    text = msgspec.json.encode(replace(run, checksum=None))
    return replace(run, checksum=zlib.crc32(text))


def read_run(disk: Disk, layout: FolderLayout) -> RunRecord | None:
    """Return `run.json`, or None if there is none. Raises `StartupError` if it is damaged."""
    try:
        text = disk.read(layout.run, 0, disk.size(layout.run))
        require_version(msgspec.json.decode(text)["version"], VERSION, of=layout.run)
        run = msgspec.json.decode(text, type=RunRecord)
        if run.checksum is not None and run != _with_checksum(run):
            raise ValueError("it fails its checksum")
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"{layout.run} is damaged ({error}); remove it to start without the last run's hot tier"
        ) from error
    return run


def write_run(disk: Disk, layout: FolderLayout, run: RunRecord) -> None:
    replace_file(disk, layout.run, msgspec.json.encode(_with_checksum(run)))


@contextmanager
def leftover_slabs(
    run: RunRecord | None, layout: FolderLayout, *, keep: bool = False
) -> Iterator[dict[Path, memoryview] | None]:
    """Yield the last run's slabs, or None if they are gone or cannot be trusted.

    Without `keep`, the folder is removed when the `with` block succeeds.
    """
    if run is None or _is_copy(run, layout):
        yield None
        return
    folder = Path(run.hot_folder)
    with ExitStack() as stack:
        try:
            marker = stack.enter_context(opened(folder / _MARKER, os.O_RDONLY))
        except FileNotFoundError:
            require_mounted(run)
            yield None
        else:
            if not try_lock(marker):
                # A running broker holds the lock, so this data folder is a copy of that broker's.
                yield None
                return
            # A folder on an ordinary disk survives a reboot, but its pages were written back in any
            # order. So trust volatile blocks only within the boot that wrote them.
            trusted = run.boot_id in (None, _boot_id())
            paths = sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES)
            yield {path: _map(path) for path in paths} if trusted else None
        if not keep:
            write_run(LocalDisk(), layout, replace(run, at_risk=False))
            shutil.rmtree(folder, ignore_errors=True)


def require_mounted(run: RunRecord) -> None:
    """Raise `StartupError` if persistent memory that may hold acknowledged writes is missing.

    The device is more likely to be unmounted than lost.
    """
    if run.at_risk and run.boot_id is None and not Path(run.hot_folder).exists():
        raise StartupError(
            f"{run.hot_folder} held acknowledged writes in persistent memory, and is not there; "
            "mount it, or if it is lost for good, create it as an empty folder"
        )


def _is_copy(run: RunRecord, layout: FolderLayout) -> bool:
    """Say whether the hot folder still belongs to the data folder that this one was copied from."""
    original = FolderLayout(Path(run.data_dir))
    try:
        owner = read_run(LocalDisk(), original)
    except (StartupError, OSError):
        return False
    return bool(
        owner and owner.hot_folder == run.hot_folder and not original.run.samefile(layout.run)
    )


def _map(path: Path) -> memoryview:
    with opened(path, os.O_RDONLY) as fd:
        size_bytes = os.fstat(fd).st_size
        return map_file(fd, size_bytes, writable=False) if size_bytes else memoryview(b"")


def _boot_id() -> str:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(round(psutil.boot_time()))


class HotTier:
    """This run's hot folder. Unless `close` is called, it stays for the next run to recover."""

    def __init__(
        self, layout: FolderLayout, *, parent: Path | None, size_bytes: int | None, acks_hot: bool
    ) -> None:
        self._layout = layout
        parent, dax = _open_parent(layout, parent)
        self.size_bytes = choose_size(parent, size_bytes, dax=dax)
        self.folder = parent.resolve() / f"headrace-{secrets.token_hex(8)}"
        flush = libpmem_flush() if dax else None
        self.kind = f"DAX, flushed by {'libpmem' if flush else 'msync'}" if dax else "emulated"
        self.memory = FolderMemory(
            self.folder, flush=flush or msync_flush() if dax else None, dax=dax
        )
        self._run = RunRecord(
            data_dir=str(layout.root.resolve()),
            hot_folder=str(self.folder),
            boot_id=None if dax else _boot_id(),
            at_risk=False,
            acks_hot=acks_hot,
        )
        # Record the folder's name before creating it, so that no crash can leak it.
        disk = LocalDisk()
        write_run(disk, layout, self._run)
        disk.make_folder(self.folder)
        self._marker = os.open(self.folder / _MARKER, os.O_RDONLY | os.O_CREAT, 0o600)
        try_lock(self._marker)
        disk.sync(self.folder)
        disk.sync(parent)
        write_run(disk, layout, replace(self._run, at_risk=True))

    @property
    def is_deleted(self) -> bool:
        """Whether another program has removed the folder, so that a crash would lose its blocks."""
        return os.fstat(self._marker).st_nlink == 0

    def close(self) -> None:
        """Remove the folder, freeing its memory. Everything in it must be on disk already."""
        write_run(LocalDisk(), self._layout, self._run)
        # Retry, since a thread may still be creating slabs in the folder.
        for _ in range(_REMOVAL_TRIES):
            shutil.rmtree(self.folder, ignore_errors=True)
            if not self.folder.exists():
                break
        os.close(self._marker)


def hot_budget(layout: FolderLayout, *, parent: Path | None, size_bytes: int | None) -> int:
    """Return the total hot tier size for shards to divide.

    An explicit size is not checked here. Each shard checks for room after it has freed its previous
    run's blocks.
    """
    parent, dax = _open_parent(layout, parent)
    return size_bytes or choose_size(parent, None, dax=dax)


def default_parent(layout: FolderLayout) -> Path:
    return _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else layout.root / "hot"


def _open_parent(layout: FolderLayout, parent: Path | None) -> tuple[Path, bool]:
    """Return the folder that is to hold the hot tier, and whether it is on DAX."""
    parent = parent or default_parent(layout)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return parent, is_dax(parent)
    except OSError as error:
        raise StartupError(
            f"cannot use {parent} for the hot tier: {error.strerror}; choose another --hot-dir"
        ) from error
