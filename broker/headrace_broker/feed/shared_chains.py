"""A cluster's chains of snapshots. Their links are in its store, and no broker mirrors them.

Links come in pages, which expire whole. A list of the pages says when each was last added to.
"""

import asyncio
from contextlib import suppress
from hashlib import sha256

import msgspec

from headrace.formats.feed import Follow, Link
from headrace.units import MIB
from headrace_broker.cluster.records import unwatched
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import Topic
from headrace_broker.feed.chains import MAX_WAIT_MS
from headrace_broker.feed.shared_snapshots import while_it_exists
from headrace_broker.feed.spans import Spans
from headrace_broker.log.partition import now_ms
from headrace_broker.stores.store import ABSENT, Delete, Put, Unreachable

_PAGES = "link-pages/"
_LINKS_PER_PAGE = 256
_MAX_BYTES = 128 * MIB
"""Of all links, since etcd has a quota. The oldest pages go first."""
_POLL_S = 0.2
"""It is also the least time between a chain's links, each of which is a commit."""
_SWEEP_MS = 60_000


class _Page(msgspec.Struct, array_like=True):
    made_ms: int
    size_bytes: int


class SharedChains:
    def __init__(self, cluster: Cluster, spans: Spans) -> None:
        self._node_id = cluster.node_id
        self._view = cluster.view
        self._store = cluster.view.store
        self._spans = spans
        self._swept_ms = 0

    async def link(self, topic: Topic, wanted: Follow) -> Link | None:
        """Return the link, or None if nothing arrived within the wait. Raises `Refused`."""
        deadline_ms = now_ms() + min(wanted.wait_ms, MAX_WAIT_MS)
        number, chain = wanted.number, sha256(wanted.chain.encode()).hexdigest()[:32]
        page = f"{unwatched(topic.id)}links/{chain}/{number // _LINKS_PER_PAGE}/"
        key, has_looked = f"{page}{number}:{sum(wanted.after.ends)}", False
        while True:
            if (found := await self._store.get(key)) and found.value:
                return msgspec.json.decode(found.value, type=Link)
            if has_looked and now_ms() >= deadline_ms and not wanted.give_up:
                return None
            await asyncio.sleep(_POLL_S)
            has_looked, is_late = True, now_ms() >= deadline_ms
            gained = await self._spans.after(topic, wanted.after)
            if gained.ends != wanted.after.ends or (is_late and wanted.give_up):
                link = Link(gained.ends, now_ms(), gained.marks)
                value = msgspec.json.encode(link)
                size_bytes = (number % _LINKS_PER_PAGE + 1) * (len(key) + len(value))
                entry = msgspec.json.encode(_Page(link.made_ms, size_bytes))
                expect = {key: ABSENT} | while_it_exists(self._view, topic)
                if await self._store.commit(expect, [Put(key, value), Put(_PAGES + page, entry)]):
                    return link

    async def expire(self, *, before_ms: int) -> None:
        is_due = self._swept_ms < max(before_ms, now_ms() - _SWEEP_MS)
        if not is_due or self._view.controller_id != self._node_id:
            return
        self._swept_ms, room_bytes = now_ms(), _MAX_BYTES
        with suppress(Unreachable):  # They can wait.
            entries, _ = await self._store.list(_PAGES)
            pages = [(msgspec.json.decode(each.value or b"", type=_Page), each) for each in entries]
            for page, entry in sorted(pages, key=lambda pair: -pair[0].made_ms):
                room_bytes -= page.size_bytes
                if page.made_ms < before_ms or room_bytes < 0:
                    links = Delete(entry.key.removeprefix(_PAGES), is_prefix=True)
                    await self._store.commit(
                        {entry.key: entry.revision}, [links, Delete(entry.key)]
                    )
