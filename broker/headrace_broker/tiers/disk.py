"""The real `Disk`. Files are opened for each call, so idle partitions cost no descriptors."""

import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from headrace_broker.errors import SyncFailed
from headrace_broker.tiers.buffers import BUFFER_BYTES, aligned, borrow
from headrace_broker.tiers.device import PAGE_BYTES

_MAX_IOVECS = 1024
_READ_AHEAD_FROM_BYTES = 64 * PAGE_BYTES


class LocalDisk:
    """A `Disk` on the host's filesystem. Bulk I/O bypasses the page cache where it can."""

    def __init__(self) -> None:
        self._direct_flag: int = getattr(os, "O_DIRECT", 0)

    def write(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
            for start in range(0, len(parts), _MAX_IOVECS):
                group = parts[start : start + _MAX_IOVECS]
                written = os.pwritev(fd, group, position)
                for part in group:
                    if written < len(part):
                        _write_all(fd, part[written:], position + written)
                    written, position = max(written - len(part), 0), position + len(part)

    def write_bulk(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        if self._direct_flag:
            try:
                return self._write_direct(path, position, parts)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct_flag = 0  # This filesystem has no direct I/O.
        return self.write(path, position, parts)

    def _write_direct(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        """Write whole pages by direct I/O, and only the unaligned ends through the page cache."""
        with (
            opened(path, os.O_WRONLY | os.O_CREAT) as cached,
            opened(path, os.O_WRONLY | self._direct_flag) as direct,
        ):
            for part in aligned(parts, position):
                head = min(-position % PAGE_BYTES, len(part))
                tail = len(part) - (len(part) - head) % PAGE_BYTES
                _write_all(cached, part[:head], position)
                _write_all(direct, part[head:tail], position + head)
                _write_all(cached, part[tail:], position + tail)
                position += len(part)

    def read(self, path: Path, position: int, size_bytes: int) -> memoryview:
        with opened(path, os.O_RDONLY) as fd:
            if sys.platform == "linux" and size_bytes >= _READ_AHEAD_FROM_BYTES:
                # The kernel cannot detect sequential reads, since each has a new descriptor.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return memoryview(os.pread(fd, size_bytes, position))

    def read_once(self, path: Path, position: int, size_bytes: int) -> memoryview:
        lead = position % PAGE_BYTES
        pages_bytes = lead + size_bytes + -(lead + size_bytes) % PAGE_BYTES
        if self._direct_flag and BUFFER_BYTES // 2 <= pages_bytes <= BUFFER_BYTES:
            try:
                with opened(path, os.O_RDONLY | self._direct_flag) as fd:
                    buffer = borrow()
                    end = os.preadv(fd, [buffer[:pages_bytes]], position - lead)
                return buffer[lead : min(end, lead + size_bytes)].toreadonly()
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        return self.read(path, position, size_bytes)

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def space(self, folder: Path) -> tuple[int, int]:
        usage = shutil.disk_usage(folder)
        return usage.total, usage.free

    def truncate(self, path: Path, size_bytes: int) -> None:
        os.truncate(path, size_bytes)

    def sync(self, path: Path) -> None:
        self._sync(path, os.fsync)

    def sync_bytes(self, path: Path) -> None:
        self._sync(path, getattr(os, "fdatasync", os.fsync))

    def _sync(self, path: Path, sync: Callable[[int], None]) -> None:
        with opened(path, os.O_RDONLY) as fd:
            try:
                if sys.platform == "darwin":
                    # On macOS, fsync stops at the drive's cache.
                    fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
                else:
                    sync(fd)
            except OSError as error:
                raise SyncFailed(
                    f"cannot sync {path}: {error.strerror}; check the disk, then start the broker "
                    "again to recover from the hot tier and the journal"
                ) from error

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def make_folder(self, path: Path) -> None:
        path.mkdir(mode=0o700, exist_ok=True)

    def names(self, folder: Path) -> list[str]:
        try:
            return sorted(path.name for path in folder.iterdir())
        except FileNotFoundError:
            return []


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    """Try to take an exclusive `flock` without waiting, and say whether that succeeded."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_all(fd: int, data: memoryview, position: int) -> None:
    while data:
        written = os.pwrite(fd, data, position)
        data, position = data[written:], position + written
