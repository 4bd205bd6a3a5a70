"""The *saved image*: a copy of the store's durable records in a broker's `metadata.db`.

Invariants:
- The saved image always equals the metadata cache's durable records at some one revision.
- A broker leads, follows or truncates a partition only under a partition state that it has saved,
  and hands out only producer ids whose reservation it has saved. So all the metadata that has
  affected a log is in some data folder, from which a recovery can rebuild the store.

The cache does not wait for a change to be saved before applying it, so that a broker with a slow
disk still works as the controller. Code that needs a change saved awaits `ImageSaver.flush`.
"""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial

from headrace_broker.errors import warn_seldom
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.store_image import Image
from headrace_broker.metadata.stores.store import StoreEntry
from headrace_broker.tiers.threads import Offload

_KIND = "store"
"""The kind of cluster record that holds the image. Each value is a revision, then the record."""
_REVISION_BYTES = 8
_RETRY_S = 0.2


def read_saved_image(metadata: FolderMetadata) -> Image:
    return {
        key: StoreEntry(key, row[_REVISION_BYTES:], int.from_bytes(row[:_REVISION_BYTES]))
        for key, row in metadata.cluster_records(_KIND).items()
    }


def save_image(metadata: FolderMetadata, image: Image) -> None:
    """Replace the whole saved image. No broker may be running on the folder."""
    with metadata.transaction():
        metadata.drop_cluster_records(_KIND)
        metadata.change_cluster_records(_KIND, _rows(image.values()))


def _rows(changes: Iterable[StoreEntry]) -> dict[str, bytes | None]:
    return {
        key: None if value is None else revision.to_bytes(_REVISION_BYTES) + value
        for key, value, revision in changes
    }


class ImageSaver:
    """A background writer that applies the cache's changes to the saved image, in batches."""

    def __init__(self) -> None:
        self._unsaved: dict[str, bytes | None] = {}
        self._noted = self._saved = 0
        """How many batches of changes have been queued, and how many of those are on disk."""
        self._has_work = asyncio.Event()
        self._has_saved = asyncio.Event()

    def note(self, changes: Sequence[StoreEntry]) -> None:
        """Queue changes to be saved."""
        self._unsaved |= _rows(changes)
        self._noted += 1
        self._has_work.set()

    async def flush(self) -> None:
        """Wait until every change queued so far is on disk."""
        wanted = self._noted
        while self._saved < wanted:
            await self._has_saved.wait()

    async def run(self, metadata: FolderMetadata, record: Offload) -> None:
        """Save queued changes until cancelled, retrying after a disk error."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            rows, noted, self._unsaved = self._unsaved, self._noted, {}
            try:
                await record(partial(metadata.change_cluster_records, _KIND, rows))
            except OSError as error:
                warn_seldom(f"cannot save the cluster's metadata in the data folder: {error}")
                self._unsaved = rows | self._unsaved
                self._has_work.set()
                await asyncio.sleep(_RETRY_S)
                continue
            self._saved = noted
            self._has_saved.set()
            self._has_saved.clear()
