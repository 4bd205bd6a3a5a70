"""The limits that Linux's control groups put on this process.

The tightest limit on the way from the process's own cgroup to the root applies. systemd's
`MemoryMax=` is on the service's or a slice's cgroup, and only a container with a cgroup namespace
finds its own at the root. Both cgroup v2 and v1 are read, since a host may mount both.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
_V1_INHERITED = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)
"""The line of cgroup v1's `memory.stat` that includes ancestors which a container cannot see."""


def cap_memory(size_bytes: int) -> int:
    """Return `size_bytes`, or the memory that this process is limited to if that is less."""
    for folder in _cgroups("memory"):
        limits = [_read(folder / name).strip() for name in _MEMORY_FILES]
        limits += _V1_INHERITED.findall(_read(folder / "memory.stat"))
        size_bytes = min([size_bytes, *(int(each) for each in limits if each.isdecimal())])
    return size_bytes


def cap_cpus(cpus: float) -> float:
    """Return `cpus`, or this process's CPU quota if that is less."""
    return min([cpus, *map(_cpu_quota, _cgroups("cpu"))])


def usable_cores() -> float:
    """Return how many cores this process may keep busy, given its affinity and its CPU quota."""
    return cap_cpus(
        len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    )


def _cpu_quota(folder: Path) -> float:
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    with suppress(ValueError):  # The files are missing, or the quota is "max".
        quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
        if quota > 0:
            return quota / period
    return math.inf


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of each ancestor that is mounted."""
    own: dict[str, PurePosixPath] = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem in own and (filesystem == "cgroup2" or controller in options):
            root, folder = _unescaped(fields[3]), Path(_unescaped(fields[4]))
            yield folder
            if own[filesystem].is_relative_to(root) and ".." not in own[filesystem].parts:
                for name in own[filesystem].relative_to(root).parts:
                    yield (folder := folder / name)


def _unescaped(path: str) -> str:
    """Decode mountinfo's octal escapes of spaces and backslashes, as in systemd's unit names."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
