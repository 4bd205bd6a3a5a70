"""Sizes the hot tier and the decode cache, by settings, their filesystem and the host's memory."""

import logging
import shutil
from pathlib import Path

import psutil

from headrace.cgroups import cap_memory
from headrace.units import GIB, MIB, format_size
from headrace_broker.errors import StartupError
from headrace_broker.tiers.slab_supply import MIN_POOL_BYTES

log = logging.getLogger(__name__)

_MAX_AUTO_BYTES = GIB
_MAX_AUTO_CACHE_BYTES = 8 * GIB


def choose_size(parent: Path, asked_bytes: int | None, *, dax: bool, freed_bytes: int = 0) -> int:
    """Return the hot tier's size. Raises `StartupError` if it is too small or does not fit.

    `freed_bytes` are in use now, but will be free by the time the tier is created.
    """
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
    """Return half the free space, capped for volatile memory at 1 GiB and a quarter of RAM.

    `memory_bytes` is the RAM that is available, or None on persistent memory.
    """
    size_bytes = free_bytes // 2
    if memory_bytes is not None:
        size_bytes = min(size_bytes, memory_bytes // 4, _MAX_AUTO_BYTES)
    return max(size_bytes // MIB * MIB, MIN_POOL_BYTES)


def choose_cache_size(folder: Path, asked_bytes: int | None, *, hot_bytes: int, shards: int) -> int:
    """Return one shard's part of `decode_cache`, which never takes room that the hot tier needs.

    Call this before the hot tier, which has `hot_bytes` for each shard, is allocated in `folder`.
    """
    room_bytes = max(shutil.disk_usage(folder).free - hot_bytes * shards, 0)
    if asked_bytes is None:
        return min(room_bytes // 4, available_memory_bytes() // 8, _MAX_AUTO_CACHE_BYTES) // shards
    if asked_bytes > room_bytes:
        cause = f"{folder.parent} has only {format_size(room_bytes)} beside the hot tier"
        log.warning("decode_cache is cut from %s, since %s", format_size(asked_bytes), cause)
    return min(asked_bytes, room_bytes) // shards


def available_memory_bytes() -> int:
    return cap_memory(psutil.virtual_memory().available)
