"""The follow log: the sequence of snapshots that a stream with `follow=True` reads.

Each entry is an *increment*, which gives the end offsets of the next snapshot. A `FollowRequest`
names the log (`chain`) and the increment (`number`). The first request for an increment creates it,
so every rank, and every resumed run, trains on the same sequence.

Invariants:
- An increment is written once, by a commit that requires its key to be absent.
- An increment does not keep its records from retention. The hold of the stream that reads it does.
- Increments are read straight from the metadata store, and are in no broker's metadata cache.
  `increments.py` describes their format and bounds their size.
"""

import asyncio
from contextlib import suppress

import msgspec

from headrace.connection.feed import FollowRequest, Increment, Snapshot
from headrace_broker.clock import now_ms
from headrace_broker.feed import increments
from headrace_broker.feed.increments import IncrementPage
from headrace_broker.feed.snapshot_ranges import SnapshotRanges
from headrace_broker.metadata.records import LINK_PAGES, unwatched
from headrace_broker.metadata.stores.store import ABSENT, Delete, Put, StoreUnavailable
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node

_MAX_WAIT_MS = 10_000
_POLL_S, _SHARED_STORE_POLL_S = 0.05, 0.2
"""How often a waiting request checks for new records. Every broker depends on a shared store, so
there the interval is longer, and is also the least time between two increments of one log."""
_SWEEP_MS = 60_000


class FollowLog:
    """This broker's access to the follow logs of all streams."""

    def __init__(self, node: Node, spans: SnapshotRanges) -> None:
        self._node = node
        self._cache = node.cluster.cache
        self._store = node.cluster.cache.store
        self._spans = spans
        self._swept_ms = 0

    async def get_or_create_increment(
        self, topic: Topic, wanted: FollowRequest
    ) -> Increment | None:
        """Return an increment, creating it once the topic has new records. Raises `ApiError`.

        If no record arrives within the wait, return None or, with `give_up`, an empty increment.
        """
        deadline_ms, after = now_ms() + min(wanted.wait_ms, _MAX_WAIT_MS), wanted.after
        which, is_over = (wanted.chain, wanted.number, sum(after.ends)), False
        while (value := await self._get(topic, *which)) is None:
            if is_over:
                return None
            if self._store.is_shared:
                await asyncio.sleep(_SHARED_STORE_POLL_S)
            elif not _has_grown_here(topic, after) and now_ms() < deadline_ms:
                await asyncio.sleep(_POLL_S)
                continue
            gained = await self._spans.after(topic, after)
            is_over = now_ms() >= deadline_ms
            if gained.ends != after.ends or (is_over and wanted.give_up):
                await self._make(topic, wanted, Increment(gained.ends, now_ms(), gained.marks))
        return increments.decode(value, after.ends)

    async def _get(self, topic: Topic, chain: str, number: int, base: int) -> bytes | None:
        key = unwatched(topic.id) + "".join(increments.place(chain, number, base))
        return found.value if (found := await self._store.get(key)) else None

    async def _make(self, topic: Topic, wanted: FollowRequest, link: Increment) -> None:
        """Store an increment and update its page's entry, unless another request does so first."""
        if seen := wanted.seen:
            last_seen = await self._get(topic, wanted.chain, seen.number, seen.base)
            expired_before_ms = now_ms() - self._node.settings.snapshot_expiry
            increments.check_unbroken(seen, last_seen, expired_before_ms=expired_before_ms)
        page, key = increments.place(wanted.chain, wanted.number, sum(wanted.after.ends))
        page = unwatched(topic.id) + page
        found = await self._store.get(LINK_PAGES + page)
        entry = (
            msgspec.json.decode(found.value, type=IncrementPage)
            if found and found.value
            else IncrementPage()
        )
        value = increments.encode(link, wanted.after.ends)
        if pause_s := entry.pause_s(link, value):
            await asyncio.sleep(pause_s)
            link.made_ms = now_ms()
            value = increments.encode(link, wanted.after.ends)
        new_entry = msgspec.json.encode(entry.plus(link, value))
        expect = {page + key: ABSENT} | self._cache.while_topic_exists(topic.id)
        await self._store.commit(
            expect, [Put(page + key, value), Put(LINK_PAGES + page, new_entry)]
        )

    async def expire(self, *, before_ms: int) -> None:
        """On the controller, delete expired pages of increments, and any over the size limit."""
        is_due = self._swept_ms < max(before_ms, now_ms() - _SWEEP_MS)
        if not is_due or self._cache.controller_id != self._node.id:
            return
        self._swept_ms = now_ms()
        with suppress(StoreUnavailable):  # The next sweep drops them.
            entries = {each.key: each for each in (await self._store.list(LINK_PAGES)).entries}
            pages = {
                k: msgspec.json.decode(v.value or b"", type=IncrementPage)
                for k, v in entries.items()
            }
            for key in increments.surplus(pages, before_ms=before_ms):
                page = Delete(key.removeprefix(LINK_PAGES), is_prefix=True)
                await self._store.commit({key: entries[key].revision}, [page, Delete(key)])


def _has_grown_here(topic: Topic, after: Snapshot) -> bool:
    return tuple(each.last_stable_offset for each in topic.partitions) != after.ends
