"""Tells a folder from its copies, so that a copy never deletes objects that the original stored."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

_FS_IOC_GETVERSION = 0x80087601


def identity_of(folder: Path) -> str:
    """Return an id that survives restarts, renames and remounts, and that no copy shares.

    The id comes from the folder's inode, so a clone of the whole filesystem does share it.
    """
    generation = bytearray(8)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if sys.platform == "linux":
            with suppress(OSError):  # A generation tells apart two uses of an inode number.
                fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, generation)
        return f"{os.fstat(descriptor).st_ino}-{generation[:4].hex()}"
    finally:
        os.close(descriptor)
