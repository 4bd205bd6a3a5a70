"""A pure Python implementation of `_file_io.c`, which is both its specification and its fallback.

The same tests run against both. The C module's direct I/O only saves time, and is left out here.
"""

import fcntl
import os
import sys

_MAX_IOVECS = 1024


def write_files(
    writes: list[tuple[bytes, int, list[memoryview], bool]], buffer: memoryview, /
) -> None:
    """Make each write in turn, creating its file if need be. Raises the first `OSError`.

    A write is a path, a position, the parts to put there end to end, and whether its whole pages
    may bypass the page cache. `buffer` is page-aligned scratch space, in which to gather parts.
    """
    for path, position, parts, _ in writes:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            write_parts(fd, position, parts)
        finally:
            os.close(fd)


def write_parts(fd: int, position: int, parts: list[memoryview]) -> None:
    for start in range(0, len(parts), _MAX_IOVECS):
        group = parts[start : start + _MAX_IOVECS]
        written = os.pwritev(fd, group, position)
        for part in group:
            while written < len(part):
                written += os.pwrite(fd, part[written:], position + written)
            written, position = written - len(part), position + len(part)


def sync_files(paths: list[bytes], /) -> tuple[int, int] | None:
    """Sync each file or folder in turn. Raises `OSError` if one cannot be opened.

    If a sync fails, returns the index of its path and the `errno`.
    """
    for index, path in enumerate(paths):
        fd = os.open(path, os.O_RDONLY)
        try:
            if sys.platform == "darwin":
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # On macOS, fsync stops at the drive's cache.
            else:
                os.fsync(fd)
        except OSError as error:
            return index, error.errno or 0
        finally:
            os.close(fd)
    return None
