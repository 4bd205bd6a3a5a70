"""The real `Disk`. Files are opened for each call, so idle partitions cost no descriptors."""

import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from headrace.units import MIB
from headrace_broker.errors import SyncFailed
from headrace_broker.tiers.buffers import BUFFER_BYTES, borrow
from headrace_broker.tiers.device import PAGE_BYTES, Disk, FileWrite
from headrace_broker.tiers.file_io_twin import write_parts

try:
    from headrace_broker.tiers._file_io import sync_files, write_files
except ImportError:
    from headrace_broker.tiers.file_io_twin import sync_files, write_files

T = TypeVar("T")

_READ_AHEAD_FROM_BYTES = 64 * PAGE_BYTES
_QUEUE_DEPTH = 8
"""The most writes or syncs in flight. The kernel merges concurrent syncs into one cache flush."""
_BYTES_PER_THREAD = 2 * MIB
_SYNCS_PER_THREAD = 2
_helpers = ThreadPoolExecutor(_QUEUE_DEPTH - 1, "headrace-disk")


class LocalDisk:
    """A `Disk` on the host's filesystem. Bulk I/O bypasses the page cache where it can."""

    def write(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
            write_parts(fd, position, list(parts))

    def write_each(self, writes: Sequence[FileWrite]) -> None:
        # Writes to the page cache wait for no device, so more threads would only compete for CPU.
        bulk_bytes = sum(len(part) for each in writes if each.is_bulk for part in each.parts)
        _share_out(
            [(bytes(path), at, list(parts), is_bulk) for path, at, parts, is_bulk in writes],
            lambda share: write_files(share, borrow()),
            threads=bulk_bytes // _BYTES_PER_THREAD,
        )

    def read(self, path: Path, position: int, size_bytes: int) -> memoryview:
        with opened(path, os.O_RDONLY) as fd:
            if sys.platform == "linux" and size_bytes >= _READ_AHEAD_FROM_BYTES:
                # The kernel cannot detect sequential reads, since each has a new descriptor.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return memoryview(os.pread(fd, size_bytes, position))

    def read_once(self, path: Path, position: int, size_bytes: int) -> memoryview:
        lead = position % PAGE_BYTES
        pages_bytes = lead + size_bytes + -(lead + size_bytes) % PAGE_BYTES
        if hasattr(os, "O_DIRECT") and BUFFER_BYTES // 2 <= pages_bytes <= BUFFER_BYTES:
            try:
                with opened(path, os.O_RDONLY | os.O_DIRECT) as fd:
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
        _sync([path])

    def sync_each(self, paths: Sequence[Path]) -> None:
        _share_out(list(paths), _sync, threads=len(paths) // _SYNCS_PER_THREAD)

    def sync_bytes(self, path: Path) -> None:
        if sys.platform != "linux":
            _sync([path])
            return
        with opened(path, os.O_RDONLY) as fd:
            try:
                os.fdatasync(fd)
            except OSError as error:
                raise _sync_failed(path, error.errno or 0) from error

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


def replace_file(disk: Disk, path: Path, data: bytes) -> None:
    """Replace a small file atomically and durably."""
    draft = path.with_suffix(".new")
    disk.remove(draft)
    disk.write(draft, 0, [memoryview(data)])
    disk.sync(draft)
    disk.rename(draft, path)
    disk.sync(path.parent)


def try_lock(fd: int) -> bool:
    """Try to take an exclusive `flock` without waiting, and say whether that succeeded."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _share_out(items: list[T], work: Callable[[list[T]], None], *, threads: int) -> None:
    """Divide `items` among up to `threads` threads, including this one, and wait for them all."""
    threads = max(min(threads, len(items), _QUEUE_DEPTH), 1)
    others = [_helpers.submit(work, items[number::threads]) for number in range(1, threads)]
    try:
        work(items[::threads])
    finally:
        wait(others)
        failures = [failure for each in others if (failure := each.exception())]
        # A failed sync must stop the broker. An `OSError` in its place would be retried.
        for failure in failures:
            if isinstance(failure, SyncFailed):
                raise failure
    if failures:
        raise failures[0]


def _sync(paths: list[Path]) -> None:
    if failure := sync_files([bytes(path) for path in paths]):
        raise _sync_failed(paths[failure[0]], failure[1])


def _sync_failed(path: Path, code: int) -> SyncFailed:
    return SyncFailed(
        f"cannot sync {path}: {os.strerror(code)}; check the disk, then start the broker "
        "again to recover from the hot tier and the journal"
    )
