"""Chains of snapshots, for streams that follow a topic.

Each link is recorded by whoever asks for it first, so every rank, and every resumed run, trains on
the same links. A link holds no data: the stream that reads it does.
"""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from headrace.formats.feed import Follow, Link
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

_LINK = "link"
_POLL_S = 0.05
MAX_WAIT_MS = 10_000


class Chains:
    def __init__(self, node: Node) -> None:
        self._storage = node.storage
        self._topics = node.topics
        self._metadata = node.metadata
        self._making = asyncio.Lock()
        self._links_made = 0

    async def link(self, topic: Topic, wanted: Follow) -> Link | None:
        """Return the link, or None if nothing arrived within the wait. Raises `Refused`."""
        deadline_ms = now_ms() + min(wanted.wait_ms, MAX_WAIT_MS)
        # Where it starts is part of its key, in case a name is dropped and made again.
        key = f"{wanted.number}:{sum(wanted.after.ends)}:{wanted.chain}"
        links_seen = -1
        while True:
            late = now_ms() >= deadline_ms
            arrived = _ends(topic) != wanted.after.ends
            make = arrived or (late and wanted.give_up)
            if make or links_seen != self._links_made:
                links_seen = self._links_made
                if link := await self._find(topic, key, make):
                    return link
            if late:
                return None
            await asyncio.sleep(_POLL_S)

    async def _find(self, topic: Topic, key: str, make: bool) -> Link | None:
        work = self._storage.threads.work
        try:
            async with self._making:
                if stored := await work(partial(self._metadata.note, _LINK, topic.id, key)):
                    return msgspec.json.decode(stored, type=Link)
                if not make:
                    return None
                link = Link(_ends(topic), now_ms())
                await self._topics.sync([topic.id])
                change = {(topic.id, key): msgspec.json.encode(link)}
                record = partial(self._metadata.change_notes, _LINK, change, link.made_ms)
                await self._storage.record(record)
                self._links_made += 1
                return link
        except OSError as error:
            raise Refused(Code.KAFKA_STORAGE_ERROR, str(error)) from error

    async def expire(self, *, before_ms: int) -> None:
        with suppress(OSError):  # They can wait.
            drop = partial(self._metadata.drop_notes, _LINK, before_ms=before_ms)
            await self._storage.threads.work(drop)


def _ends(topic: Topic) -> tuple[int, ...]:
    return tuple(partition.stable_offset for partition in topic.partitions)
