"""The real `Memory`: mapped files that are persistent on a DAX mount, and volatile elsewhere."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from headrace.mapping import address_of, map_file
from headrace_broker.errors import SyncFailed
from headrace_broker.tiers.device import Region
from headrace_broker.tiers.disk import LocalDisk, opened, try_lock

# MAP_SHARED_VALIDATE | MAP_SYNC. With plain MAP_SHARED the kernel ignores MAP_SYNC and succeeds.
_MAP_DAX = 0x03 | 0x80000
_MS_SYNC = 4
_ZEROS = memoryview(bytes(1 << 20))

Flush = Callable[[int, int], None]
"""Makes the bytes at an address and size durable."""


class FolderMemory:
    """A `Memory` whose regions are files in one folder. It is persistent only if given `flush`."""

    def __init__(self, folder: Path, *, flush: Flush | None, dax: bool = False) -> None:
        self._folder = folder
        self._flush = flush
        self._flags = (_MAP_DAX if dax else mmap.MAP_SHARED) | getattr(mmap, "MAP_POPULATE", 0)

    @property
    def persistent(self) -> bool:
        return self._flush is not None

    def create(self, name: str, size_bytes: int) -> Region:
        path = self._folder / name
        try:
            with opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
                self._allocate(fd, size_bytes)
                view = map_file(fd, size_bytes, writable=True, flags=self._flags)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        if (flush := self._flush) is None:
            return Region(name, view, None)
        disk = LocalDisk()
        disk.sync(path)
        disk.sync(self._folder)
        address = address_of(view)
        return Region(name, view, lambda position, size: flush(address + position, size))

    def _allocate(self, fd: int, size_bytes: int) -> None:
        """Allocate every page up front: a full filesystem gives ENOSPC here, but SIGBUS later."""
        if sys.platform == "linux" and not self.persistent:
            os.posix_fallocate(fd, 0, size_bytes)
            return
        # On DAX, fallocate leaves unwritten extents, and the first store to each would wait for the
        # filesystem's journal.
        while size_bytes:
            size_bytes -= os.write(fd, _ZEROS[:size_bytes])

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def path_of(self, name: str) -> Path:
        return self._folder / name

    def lease(self, name: str) -> int:
        with opened(self._folder / name, os.O_RDONLY) as fd:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.dup(fd)

    def is_leased(self, name: str) -> bool:
        try:
            with opened(self._folder / name, os.O_RDONLY) as fd:
                return not try_lock(fd)
        except OSError:
            return True  # Without a probe, assume that a reader still has the file mapped.


def is_dax(folder: Path) -> bool:
    """Say whether a folder is on persistent memory, by trying a MAP_SYNC mapping there."""
    if sys.platform != "linux":
        return False
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(mmap.PAGESIZE)
        try:
            map_file(probe.fileno(), mmap.PAGESIZE, writable=True, flags=_MAP_DAX)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EINVAL):
                return False
            raise
    return True


def libpmem_flush() -> Flush | None:
    """Return libpmem's cache-line flush and fence, if the library is installed."""
    try:
        persist = ctypes.CDLL("libpmem.so.1").pmem_persist
    except OSError:
        return None
    persist.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    persist.restype = None
    return persist


def msync_flush() -> Flush:
    """Return a flush that uses `msync`, for hosts without libpmem. It raises `SyncFailed`."""
    msync = ctypes.CDLL(None, use_errno=True).msync
    msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def flush(address: int, size_bytes: int) -> None:
        lead = address % mmap.PAGESIZE
        if msync(address - lead, size_bytes + lead, _MS_SYNC) != 0:
            raise SyncFailed(
                f"cannot flush the hot tier: {os.strerror(ctypes.get_errno())}; check the device"
            )

    return flush
