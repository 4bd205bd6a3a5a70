"""The mount and the permissions of a folder that may not exist yet."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

_IN_MEMORY = ("tmpfs", "ramfs")


class Mount(NamedTuple):
    device: str
    point: Path
    filesystem: str

    @property
    def is_memory(self) -> bool:
        return self.filesystem in _IN_MEMORY


def mount_of(folder: Path) -> Mount:
    path, found = folder.resolve(), Mount("", Path("/"), "an unknown filesystem")
    # Of two mounts at one point, the later hides the earlier.
    for each in psutil.disk_partitions(all=True):
        point = Path(each.mountpoint)
        if path.is_relative_to(point) and point.is_relative_to(found.point):
            found = Mount(each.device, point, each.fstype)
    return found


def nearest(folder: Path) -> Path:
    """Return the folder if it exists, or else its closest ancestor that this user can see."""
    return next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))


def obstacle(folder: Path) -> str | None:
    """Return why this user could not create the folder or files in it, or None if they could."""
    there = nearest(folder)
    if not os.path.isdir(there):  # noqa: PTH112  `Path.is_dir` raises where this says no.
        return f"{there} is not a folder"
    if not os.access(there, os.W_OK | os.X_OK):
        return f"this user cannot write to {there}"
    return None
