"""Atomically replacing some segments with one rewritten file, for compaction and repair.

The new file is written as a draft, which recovery discards. Renaming the draft to `BASE.END.swap`
is the commit: from then on it replaces every segment from offset BASE up to END, and after a crash
recovery finishes the job. Kafka's cleaner uses `.cleaned` and `.swap` files in the same way.
"""

import re
from pathlib import Path

from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.layout import DRAFT_SUFFIX, SEGMENT_SUFFIX

_COMMITTED = re.compile(r"([0-9]+)\.([0-9]+)\.swap")
_OF_SEGMENT = re.compile(r"([0-9]+)\.[a-z]+")


def install(disk: Disk, draft: Path, *, base_offset: int, end_offset: int) -> None:
    """Commit a synced draft, and put it in place of the segments that it covers."""
    disk.rename(draft, draft.with_name(f"{base_offset:020d}.{end_offset:020d}.swap"))
    finish(disk, draft.parent)


def finish(disk: Disk, folder: Path) -> None:
    """Complete each committed swap: remove the old segments' files, then rename the new one."""
    names = disk.names(folder)
    for swap in filter(None, map(_COMMITTED.fullmatch, names)):
        disk.sync(folder)
        for old in filter(None, map(_OF_SEGMENT.fullmatch, names)):
            if int(swap[1]) <= int(old[1]) < int(swap[2]):
                disk.remove(folder / old[0])
        disk.sync(folder)
        disk.rename(folder / swap[0], folder / f"{swap[1]}{SEGMENT_SUFFIX}")
        disk.sync(folder)


def discard_drafts(disk: Disk, folder: Path) -> None:
    for name in disk.names(folder):
        if name.endswith(DRAFT_SUFFIX):
            disk.remove(folder / name)
