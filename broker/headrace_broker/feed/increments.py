"""How the links of following streams are stored, and what bounds them.

A link is stored as JSON while that is short. Otherwise it is packed: each end as its distance from
the previous link's, compressed, so that an idle partition costs next to nothing.

Links come in pages, which are dropped whole: at `snapshot_expiry`, or oldest first once all pages
take `MAX_BYTES`. A chain whose links are large even when packed makes fewer of them.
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
"""Of all links, of all topics."""
_INCREMENTS_PER_PAGE = 256
_RECORD_BYTES = 200
"""About what a store spends on a record's key and its indexes."""
_MAX_JSON_BYTES = 256
_BYTES_PER_S = 4 * KIB
"""Of one chain's links."""
_MAX_PAUSE_S = 5.0
_UNPAGED_KIND = "link"


class IncrementPage(msgspec.Struct, array_like=True):
    made_ms: int = 0
    """When the newest link was made."""
    size_bytes: int = _RECORD_BYTES

    def plus(self, link: Increment, value: bytes) -> "IncrementPage":
        return IncrementPage(link.made_ms, self.size_bytes + len(value) + _RECORD_BYTES)

    def pause_s(self, link: Increment, value: bytes) -> float:
        """Return how long to wait before a link is added, to keep its chain within the rate."""
        elapsed_s = max(link.made_ms - self.made_ms, 0) / 1000
        return max(min(len(value) / _BYTES_PER_S, _MAX_PAUSE_S) - elapsed_s, 0)


class _Packed(msgspec.Struct, array_like=True):
    made_ms: int
    base_checksum: int
    gains: list[int]
    mark_leads: list[int]
    """How far each mark lies beyond its partition's end."""
    leader_epochs: list[int]


def place(chain: str, number: int, base: int) -> tuple[str, str]:
    """Return a link's page, and its key in that page.

    `base` is the sum of the link's start offsets, in case a name is dropped and made again.
    """
    page = f"links/{sha256(chain.encode()).hexdigest()[:32]}/{number // _INCREMENTS_PER_PAGE}/"
    return page, f"{number}:{base}"


def encode(link: Increment, after: tuple[int, ...]) -> bytes:
    if len(plain := msgspec.json.encode(link)) <= _MAX_JSON_BYTES:
        return plain
    packed = _Packed(
        link.made_ms,
        _checksum(after),
        [end - start for end, start in zip_longest(link.ends, after, fillvalue=0)],
        [mark.end_offset - end for mark, end in zip(link.marks, link.ends, strict=False)],
        [mark.leader_epoch for mark in link.marks],
    )
    return zlib.compress(msgspec.msgpack.encode(packed))


def decode(value: bytes, after: tuple[int, ...]) -> Increment:
    """Raises `SnapshotGone` if the link does not start where the stream is."""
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
    """Raise `SnapshotGone` unless the store still has the last link that a stream was given.

    If the store has lost links, a new one could differ from what other ranks have trained on.
    """
    if last_seen is None:
        is_unbroken = seen.made_ms < expired_before_ms  # The topic has long been idle.
    else:
        is_unbroken = _read(last_seen).made_ms == seen.made_ms
    if not is_unbroken:
        raise _diverged()


def surplus(pages: Mapping[str, IncrementPage], *, before_ms: int) -> list[str]:
    """Return the pages to drop. Over the limit, each chain's newest page is the last to go."""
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
    """Put a single broker's links of the first release in pages, for its cluster to be given."""
    pages: dict[tuple[UUID, str], IncrementPage] = defaultdict(IncrementPage)
    paged = []
    for topic_id, old_key, value in reversed(
        metadata.topic_records(_UNPAGED_KIND, max_bytes=MAX_BYTES)
    ):
        number, base, chain = old_key.split(":", 2)
        page, key = place(chain, int(number), int(base))
        paged.append(KeyedRecord(topic_id, page + key, value))
        link = msgspec.json.decode(value, type=Increment)
        pages[topic_id, page] = pages[topic_id, page].plus(link, value)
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
