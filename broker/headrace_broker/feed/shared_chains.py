"""A cluster's chains of snapshots. Their links are in its store, and no broker mirrors them."""

import asyncio
from contextlib import suppress

import msgspec

from headrace.formats.feed import Link, Snapshot
from headrace_broker.cluster.records import unwatched
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import Topic
from headrace_broker.feed import links
from headrace_broker.feed.chains import Chains
from headrace_broker.feed.links import Page
from headrace_broker.feed.shared_snapshots import while_it_exists
from headrace_broker.feed.spans import Spans
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node
from headrace_broker.stores.store import ABSENT, Delete, Put, Unreachable

_PAGES = "link-pages/"
_POLL_S = 0.2
"""This is also the least time between a chain's links, each of which is a commit."""
_SWEEP_MS = 60_000


class SharedChains(Chains):
    def __init__(self, node: Node, cluster: Cluster, spans: Spans) -> None:
        super().__init__(node)
        self._node_id = cluster.node_id
        self._view = cluster.view
        self._store = cluster.view.store
        self._spans = spans
        self._swept_ms = 0

    async def _get(self, topic: Topic, chain: str, number: int, base: int) -> bytes | None:
        found = await self._store.get(
            unwatched(topic.id) + "".join(links.place(chain, number, base))
        )
        return found.value if found else None

    async def _page(self, topic: Topic, page: str) -> Page:
        found = await self._store.get(_PAGES + unwatched(topic.id) + page)
        return msgspec.json.decode(found.value, type=Page) if found and found.value else Page()

    async def _wait_for_news(self, topic: Topic, after: Snapshot, *, deadline_ms: int) -> Link:
        await asyncio.sleep(_POLL_S)
        gained = await self._spans.after(topic, after)
        return Link(gained.ends, now_ms(), gained.marks)

    async def _add(self, topic: Topic, page: str, key: str, value: bytes, entry: Page) -> None:
        page = unwatched(topic.id) + page
        puts = [Put(page + key, value), Put(_PAGES + page, msgspec.json.encode(entry))]
        await self._store.commit({page + key: ABSENT} | while_it_exists(self._view, topic.id), puts)

    async def expire(self, *, before_ms: int) -> None:
        is_due = self._swept_ms < max(before_ms, now_ms() - _SWEEP_MS)
        if not is_due or self._view.controller_id != self._node_id:
            return
        self._swept_ms = now_ms()
        with suppress(Unreachable):  # They can wait.
            entries = {each.key: each for each in (await self._store.list(_PAGES)).entries}
            pages = {k: msgspec.json.decode(v.value or b"", type=Page) for k, v in entries.items()}
            for key in links.surplus(pages, before_ms=before_ms):
                page = Delete(key.removeprefix(_PAGES), is_prefix=True)
                await self._store.commit({key: entries[key].revision}, [page, Delete(key)])
