"""The copy of the store's durable records that a broker keeps in its `metadata.db`.

Invariants:
- The saved image is always the view as it was at one revision.
- A broker leads, follows or truncates a partition only under a placement that it has saved, and
  hands out only producer ids whose reservation it has saved. So whatever has shaped a log is in
  some data folder, from which a recovery can rebuild the store.

Saving runs beside the view rather than ahead of it, so that a broker whose disk is slow still
works as the controller.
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
"""Of the facts. Each value is the record's revision, and then its bytes."""
_REVISION_BYTES = 8
_RETRY_S = 0.2


def read_saved_image(metadata: FolderMetadata) -> Image:
    return {
        key: StoreEntry(key, row[_REVISION_BYTES:], int.from_bytes(row[:_REVISION_BYTES]))
        for key, row in metadata.cluster_records(_KIND).items()
    }


def save_image(metadata: FolderMetadata, image: Image) -> None:
    """Replace the whole saved image, while no broker runs."""
    with metadata.transaction():
        metadata.drop_cluster_records(_KIND)
        metadata.change_cluster_records(_KIND, _rows(image.values()))


def _rows(changes: Iterable[StoreEntry]) -> dict[str, bytes | None]:
    return {
        key: None if value is None else revision.to_bytes(_REVISION_BYTES) + value
        for key, value, revision in changes
    }


class ImageSaver:
    def __init__(self) -> None:
        self._unsaved: dict[str, bytes | None] = {}
        self._noted = self._saved = 0
        """How many runs of changes have been noted, and how many of them are on disk."""
        self._has_work = asyncio.Event()
        self._has_saved = asyncio.Event()

    def note(self, changes: Sequence[StoreEntry]) -> None:
        self._unsaved |= _rows(changes)
        self._noted += 1
        self._has_work.set()

    async def flush(self) -> None:
        """Wait until all that has been noted by now is on disk."""
        wanted = self._noted
        while self._saved < wanted:
            await self._has_saved.wait()

    async def run(self, metadata: FolderMetadata, record: Offload) -> None:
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
