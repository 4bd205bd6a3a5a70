"""Cleaning up after LLVM's OpenMP runtime, which some builds of PyTorch use.

The runtime keeps a file in /dev/shm for each process, and leaves the file behind if the process is
killed or is a fork.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def removing_openmp_files() -> Iterator[None]:
    """On exit, remove the OpenMP files made during the block by processes that have ended."""
    before = _files()
    try:
        yield
    finally:
        for path in _files() - before:
            with suppress(OSError, ValueError):
                if not _is_alive(int(path.name.split("_")[-2])):
                    path.unlink()


def _files() -> set[Path]:
    return set(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_*_{os.getuid()}"))


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
