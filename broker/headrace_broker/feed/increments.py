"""The stored format of the follow log's increments, and the limits on their size.

An increment is stored as JSON if that is short. Otherwise each end offset is stored as its distance
from the previous increment's, in compressed msgpack, so that an idle partition costs almost
nothing.

Consecutive increments form a *page*, and pages are deleted whole: after `snapshot_expiry`, or
oldest first once all pages together exceed `MAX_BYTES`. A follow log whose increments are large
even when compressed is throttled, so that it has fewer of them.

The store's keys call an increment a "link".
"""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from itertools import zip_longest
from uuid import UUID

import msgspec

from headrace.connection.feed import EpochEndOffset, Increment, SeenIncrement
from headrace.units import KIB, MIB
from headrace_broker.errors import SnapshotGone
from headrace_broker.metadata.folder_metadata import FolderMetadata, KeyedRecord
from headrace_broker.metadata.portable import LINK_PAGES_KIND, LINKS_KIND

MAX_BYTES = 32 * MIB
"""The limit on all increments together, over all topics."""
_INCREMENTS_PER_PAGE = 256
_RECORD_BYTES = 200
"""About what a store spends on a record's key and its indexes."""
_MAX_JSON_BYTES = 256
_BYTES_PER_S = 4 * KIB
"""The rate at which one follow log may grow."""
_MAX_PAUSE_S = 5.0
_UNPAGED_KIND = "link"


class IncrementPage(msgspec.Struct, array_like=True):
    """A page's age and size, stored apart so that expiry need not read the increments."""

    made_ms: int = 0
    """When the page's newest increment was created."""
    size_bytes: int = _RECORD_BYTES

    def plus(self, increment: Increment, value: bytes) -> "IncrementPage":
        return IncrementPage(increment.made_ms, self.size_bytes + len(value) + _RECORD_BYTES)

    def pause_s(self, increment: Increment, value: bytes) -> float:
        """Return how long to delay an increment to keep its follow log within `_BYTES_PER_S`."""
        elapsed_s = max(increment.made_ms - self.made_ms, 0) / 1000
        return max(min(len(value) / _BYTES_PER_S, _MAX_PAUSE_S) - elapsed_s, 0)


class _Packed(msgspec.Struct, array_like=True):
    """An increment, encoded relative to its start offsets."""

    made_ms: int
    base_checksum: int
    """The CRC-32 of the start offsets, to detect a reader that starts elsewhere."""
    gains: list[int]
    """Each partition's end offset minus its start offset."""
    mark_leads: list[int]
    """How far each `EpochEndOffset` lies beyond its partition's end offset."""
    leader_epochs: list[int]


def place(chain: str, number: int, base: int) -> tuple[str, str]:
    """Return the key prefix of an increment's page, and the increment's key within that page.

    `base` is the sum of the increment's start offsets. Having it in the key keeps apart the logs of
    a snapshot name that was dropped and created again.
    """
    page = f"links/{sha256(chain.encode()).hexdigest()[:32]}/{number // _INCREMENTS_PER_PAGE}/"
    return page, f"{number}:{base}"


def encode(increment: Increment, after: tuple[int, ...]) -> bytes:
    if len(plain := msgspec.json.encode(increment)) <= _MAX_JSON_BYTES:
        return plain
    packed = _Packed(
        increment.made_ms,
        _checksum(after),
        [end - start for end, start in zip_longest(increment.ends, after, fillvalue=0)],
        [mark.end_offset - end for mark, end in zip(increment.marks, increment.ends, strict=False)],
        [mark.leader_epoch for mark in increment.marks],
    )
    return zlib.compress(msgspec.msgpack.encode(packed))


def decode(value: bytes, after: tuple[int, ...]) -> Increment:
    """Decode an increment. Raises `SnapshotGone` if a packed one does not start at `after`."""
    if isinstance(stored := _read(value), Increment):
        return stored
    if stored.base_checksum != _checksum(after):
        raise _diverged()
    ends = tuple(map(sum, zip_longest(stored.gains, after, fillvalue=0)))
    marks = zip(ends, stored.mark_leads, stored.leader_epochs, strict=False)
    return Increment(
        ends, stored.made_ms, tuple(EpochEndOffset(end + lead, epoch) for end, lead, epoch in marks)
    )


def check_unbroken(seen: SeenIncrement, last_seen: bytes | None, *, expired_before_ms: int) -> None:
    """Raise `SnapshotGone` if the store has lost the last increment that a stream was given.

    After such a loss, a new increment could differ from the one that other ranks have trained on.
    An increment that has merely expired does not count as lost.
    """
    if last_seen is None:
        is_unbroken = seen.made_ms < expired_before_ms  # The topic has long been idle.
    else:
        is_unbroken = _read(last_seen).made_ms == seen.made_ms
    if not is_unbroken:
        raise _diverged()


def surplus(pages: Mapping[str, IncrementPage], *, before_ms: int) -> list[str]:
    """Return the keys of the pages to delete: expired ones, then the oldest over `MAX_BYTES`.

    When over the limit, the newest page of each follow log is deleted last.
    """
    newest_first = sorted(pages, key=lambda key: -pages[key].made_ms)
    newest = set({key.rsplit("/", 2)[0]: key for key in reversed(newest_first)}.values())
    room_bytes, found = MAX_BYTES, []
    for key in sorted(newest_first, key=lambda key: key not in newest):
        if pages[key].made_ms >= before_ms:
            room_bytes -= pages[key].size_bytes
        if pages[key].made_ms < before_ms or room_bytes < 0:
            found.append(key)
    return found


def page_unpaged(metadata: FolderMetadata) -> None:
    """Convert the increments in a first-release data folder, which had no pages, to pages.

    This runs before the folder's metadata is imported into the metadata store.
    """
    pages: dict[tuple[UUID, str], IncrementPage] = defaultdict(IncrementPage)
    paged = []
    for topic_id, old_key, value in reversed(
        metadata.topic_records(_UNPAGED_KIND, max_bytes=MAX_BYTES)
    ):
        number, base, chain = old_key.split(":", 2)
        page, key = place(chain, int(number), int(base))
        paged.append(KeyedRecord(topic_id, page + key, value))
        increment = msgspec.json.decode(value, type=Increment)
        pages[topic_id, page] = pages[topic_id, page].plus(increment, value)
    entries = (KeyedRecord(*key, msgspec.json.encode(page)) for key, page in pages.items())
    with metadata.transaction():
        metadata.add_topic_records(LINKS_KIND, paged)
        metadata.add_topic_records(LINK_PAGES_KIND, entries)


def _read(value: bytes) -> Increment | _Packed:
    if value.startswith(b"{"):
        return msgspec.json.decode(value, type=Increment)
    return msgspec.msgpack.decode(zlib.decompress(value), type=_Packed)


def _checksum(offsets: tuple[int, ...]) -> int:
    return zlib.crc32(array("Q", offsets))


def _diverged() -> SnapshotGone:
    return SnapshotGone(
        "the broker no longer has the chain of snapshots that this stream's ranks share, as after "
        "a restore of its metadata, so they could repeat or miss rows; resume them all from a state"
    )
