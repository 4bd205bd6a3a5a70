"""Chains of snapshots, for streams that follow a topic.

Each link is recorded by whoever asks for it first, so every rank, and every resumed run, trains on
the same links. A link holds no data: the stream that reads it does. `links.py` bounds their size.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from uuid import UUID

import msgspec

from headrace.formats.feed import Follow, Link, Snapshot
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed import links
from headrace_broker.feed.links import Page
from headrace_broker.log.config import NEVER
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

_MAX_WAIT_MS = 10_000
_PAGES, _UNPAGED = "link-page", "link"
"""Kinds of note. Each page is a further kind, whose notes are its links. Unpaged links are in older
data folders only, and are read until they expire."""
_POLL_S = 0.05


class Chains(ABC):
    """Any method but `expire` may raise `Refused`."""

    def __init__(self, node: Node) -> None:
        self._settings = node.settings

    @abstractmethod
    async def _get(self, topic: Topic, chain: str, number: int, base: int) -> bytes | None: ...

    @abstractmethod
    async def _page(self, topic: Topic, page: str) -> Page: ...

    @abstractmethod
    async def _add(self, topic: Topic, page: str, key: str, value: bytes, entry: Page) -> None:
        """Store a link and its page's new entry, unless another request has stored that link."""

    @abstractmethod
    async def _wait_for_news(self, topic: Topic, after: Snapshot, *, deadline_ms: int) -> Link:
        """Wait until there may be new records or links, and return where the topic now ends."""

    @abstractmethod
    async def expire(self, *, before_ms: int) -> None:
        """Drop the links that are older than this, and the oldest of any over the limit."""

    async def link(self, topic: Topic, wanted: Follow) -> Link | None:
        """Return the link, or None if nothing arrived within the wait."""
        deadline_ms, after = now_ms() + min(wanted.wait_ms, _MAX_WAIT_MS), wanted.after
        which, is_over = (wanted.chain, wanted.number, sum(after.ends)), False
        while (value := await self._get(topic, *which)) is None:
            if is_over:
                return None
            link = await self._wait_for_news(topic, after, deadline_ms=deadline_ms)
            is_over = now_ms() >= deadline_ms
            if link.ends != after.ends or (is_over and wanted.give_up):
                await self._make(topic, wanted, link)
        return links.decode(value, after.ends)

    async def _make(self, topic: Topic, wanted: Follow, link: Link) -> None:
        if seen := wanted.seen:
            last_seen = await self._get(topic, wanted.chain, seen.number, seen.base)
            expired_before_ms = now_ms() - self._settings.snapshot_expiry
            links.check_unbroken(seen, last_seen, expired_before_ms=expired_before_ms)
        page, key = links.place(wanted.chain, wanted.number, sum(wanted.after.ends))
        entry, value = await self._page(topic, page), links.encode(link, wanted.after.ends)
        if pause_s := entry.pause_s(link, value):
            await asyncio.sleep(pause_s)
            link.made_ms = now_ms()
            value = links.encode(link, wanted.after.ends)
        await self._add(topic, page, key, value, entry.plus(link, value))


class OwnChains(Chains):
    """A single broker's, as notes in its metadata store."""

    def __init__(self, node: Node) -> None:
        """This blocks, to load the list of pages."""
        super().__init__(node)
        self._storage = node.storage
        self._topics = node.topics
        self._metadata = node.metadata
        self._changing = asyncio.Lock()
        self._links_made = 0
        self._pages = {
            page: msgspec.json.decode(value, type=Page)
            for _, page, value in node.metadata.notes(_PAGES)
        }
        self._unsaved: set[str] = set()
        """Pages whose stored entries are behind. Saving each change would double the syncs."""

    async def _get(self, topic: Topic, chain: str, number: int, base: int) -> bytes | None:
        page, key = links.place(chain, number, base)

        def find() -> bytes | None:
            value = self._metadata.note(_kind(topic, page), topic.id, key)
            return value or self._metadata.note(_UNPAGED, topic.id, f"{key}:{chain}")

        with _refusing():
            return await self._storage.threads.work(find)

    async def _page(self, topic: Topic, page: str) -> Page:
        return self._pages.get(_kind(topic, page), Page())

    async def _wait_for_news(self, topic: Topic, after: Snapshot, *, deadline_ms: int) -> Link:
        links_made = self._links_made
        while (ends := tuple(each.stable_offset for each in topic.partitions)) == after.ends:
            if now_ms() >= deadline_ms or links_made != self._links_made:
                break
            await asyncio.sleep(_POLL_S)
        return Link(ends, now_ms())

    async def _add(self, topic: Topic, page: str, key: str, value: bytes, entry: Page) -> None:
        kind, metadata = _kind(topic, page), self._metadata
        with _refusing():
            async with self._changing:
                if await self._storage.threads.work(partial(metadata.note, kind, topic.id, key)):
                    return
                await self._topics.sync([topic.id])
                if kind not in self._pages:  # The entry goes first, or a crash would leak the page.
                    await self._record(_PAGES, {(topic.id, kind): msgspec.json.encode(entry)})
                await self._record(kind, {(topic.id, key): value})
                self._pages[kind] = entry
                self._unsaved.add(kind)
                self._links_made += 1

    async def _record(self, kind: str, changes: Mapping[tuple[UUID, str], bytes | None]) -> None:
        await self._storage.record(partial(self._metadata.change_notes, kind, changes, now_ms()))

    async def expire(self, *, before_ms: int) -> None:
        work, drop = self._storage.threads.work, self._metadata.drop_notes
        with suppress(OSError):  # They can wait.
            await work(partial(drop, _UNPAGED, before_ms=before_ms))
            for kind in links.surplus(self._pages, before_ms=before_ms):
                async with self._changing:
                    await work(partial(drop, kind, before_ms=NEVER))
                    del self._pages[kind]
                    self._unsaved.add(kind)
            async with self._changing:
                entries = {
                    (UUID(kind.partition("/")[0]), kind): (
                        msgspec.json.encode(self._pages[kind]) if kind in self._pages else None
                    )
                    for kind in self._unsaved
                }
                if entries:
                    await self._record(_PAGES, entries)
                    self._unsaved.clear()


def _kind(topic: Topic, page: str) -> str:
    return f"{topic.id.hex}/{page}"


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(Code.KAFKA_STORAGE_ERROR, str(error)) from error
