"""How large a hot tier is, going by the setting, its filesystem and the host's memory."""

import shutil
from pathlib import Path

import psutil

from headrace.cgroups import cap_memory
from headrace.units import GIB, MIB, format_size
from headrace_broker.errors import StartupError
from headrace_broker.tiers.pool import MIN_POOL_BYTES

_MAX_AUTO_BYTES = GIB


def choose_size(parent: Path, asked_bytes: int | None, *, dax: bool, freed_bytes: int = 0) -> int:
    """`freed_bytes` are in use now, and will be free by the time the tier is made."""
    free_bytes = shutil.disk_usage(parent).free + freed_bytes
    size_bytes = asked_bytes or auto_size(
        free_bytes, memory_bytes=None if dax else available_memory_bytes()
    )
    if size_bytes < MIN_POOL_BYTES:
        raise StartupError(
            f"a hot tier of {format_size(size_bytes)} is too small; "
            f"set --hot-size to at least {format_size(MIN_POOL_BYTES)}"
        )
    if size_bytes > free_bytes:
        raise StartupError(
            f"the hot tier needs {format_size(size_bytes)}, but {parent} has only "
            f"{format_size(free_bytes)} free; lower --hot-size, choose another --hot-dir, "
            "or in Docker raise --shm-size"
        )
    return size_bytes


def auto_size(free_bytes: int, *, memory_bytes: int | None) -> int:
    """Take half of what is free; of volatile memory, at most a quarter, and at most 1 GiB."""
    size_bytes = free_bytes // 2
    if memory_bytes is not None:
        size_bytes = min(size_bytes, memory_bytes // 4, _MAX_AUTO_BYTES)
    return max(size_bytes // MIB * MIB, MIN_POOL_BYTES)


def available_memory_bytes() -> int:
    return cap_memory(psutil.virtual_memory().available)
