"""Records which uploads this data folder owns, and so may delete from the bucket.

Each *ownership record* is an empty file in `uploads/IDENTITY/`, named after the upload's key. The
record is durable before the upload begins, and is removed only after the objects are deleted.
Nothing else in a bucket is ever deleted, so any number of brokers may share a prefix.

The identity comes from the folder's inode, so a copy of the data folder begins by owning nothing. A
clone of the whole filesystem keeps the inode, and is detected by `owner_token.py`.
"""

import logging
import re
from pathlib import Path
from uuid import UUID

from headrace_broker.clock import new_id
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.device import Disk

log = logging.getLogger(__name__)

_KEY = re.compile(r"([0-9a-f]{32})-([0-9]+)/([0-9]{20})-[0-9a-f]{32}")


class OwnedUploads:
    """The ownership records on disk. Methods block; call them from one thread at a time."""

    def __init__(self, disk: Disk, folder: Path) -> None:
        self._disk = disk
        self._folder = folder
        self.identity = folder.name

    def load(self) -> set[str]:
        """Return the keys that this folder owns. Logs a warning if the folder is a copy."""
        disk, folder = self._disk, self._folder
        disk.make_folder(folder)
        for changed in (folder.parent, folder.parent.parent):
            disk.sync(changed)
        for other in map(folder.parent.joinpath, disk.names(folder.parent)):
            if other != folder and disk.names(other):
                log.warning(
                    "this data folder is a copy, so it will upload its own objects and delete none "
                    "of the original's. If the original is gone, move the files in %s to %s; "
                    "if not, remove them",
                    other,
                    folder,
                )
        return set(filter(_KEY.fullmatch, (name.replace(".", "/") for name in disk.names(folder))))

    def give_up(self) -> None:
        """Disown every upload, by moving the records aside as if the folder had been copied."""
        self._disk.make_folder(self._folder)
        self._disk.rename(self._folder, self._folder.with_name(f"cloned-{new_id().hex[:12]}"))
        self.load()

    def add(self, key: str) -> None:
        self._disk.write(self._path(key), 0, [])
        self._disk.sync(self._folder)

    def remove(self, key: str) -> None:
        self._disk.remove(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", ".")


def new_key(id: ChannelId) -> str:
    """Return a unique key for one upload of a segment."""
    return f"{id.topic_id.hex}-{id.partition}/{id.base_offset:020d}-{new_id().hex}"


def channel_of(key: str) -> ChannelId:
    match = _KEY.fullmatch(key)
    assert match, key
    return ChannelId(UUID(match[1]), int(match[2]), int(match[3]))
