"""A single broker's holds and names, which are notes in its own metadata store.

A change takes effect in memory at once, and its caller then waits for the sync. Renewals are not
stored: a start gives every hold its whole time again.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from headrace.formats.feed import Snapshot
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.footprints import Footprints, retained_offset
from headrace_broker.feed.holds import Hold, Named
from headrace_broker.feed.snapshots import HOLD, NAME, Edit, Key, Snapshots
from headrace_broker.feed.spans import check_bounds
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

log = logging.getLogger(__name__)


class OwnSnapshots(Snapshots):
    def __init__(self, node: Node, footprints: Footprints) -> None:
        """This blocks, to load what was saved."""
        super().__init__(node, footprints)
        self._metadata = metadata = node.metadata
        for topic_id, name, value in metadata.notes(NAME):
            self._named[topic_id, name] = msgspec.json.decode(value, type=Named)
        for topic_id, token, value in metadata.notes(HOLD):
            self._note_hold((topic_id, token), msgspec.json.decode(value, type=Hold))
        self._unsaved: dict[str, set[Key]] = {NAME: set(), HOLD: set()}
        self._saving = {NAME: asyncio.Lock(), HOLD: asyncio.Lock()}
        for topic_id in {topic_id for topic_id, _ in (*self._named, *self._holds)}:
            self._apply_holds(topic_id)

    async def _take(self, topic: Topic, token: str, *, follows: bool) -> Snapshot:
        snapshot = await self.open(topic, token, None, _as_it_is(topic), follows=follows)
        await self._node.topics.sync([topic.id])
        return snapshot

    async def _take_named(self, topic: Topic, keep: Callable[[Snapshot], Edit], name: str) -> None:
        await self._edit_name((topic.id, name), keep(_as_it_is(topic)))

    def _check_bounds(self, topic: Topic, snapshot: Snapshot) -> None:
        for partition in topic.partitions[: len(snapshot.ends)]:
            check_bounds(topic, partition, snapshot)

    async def _store_hold(self, key: Key, hold: Hold | None) -> None:
        if self._note_hold(key, hold):
            self._changed(HOLD, key)
            await self._sync(HOLD)

    async def _end_hold(self, key: Key) -> None:
        self._note_hold(key, None)
        self._changed(HOLD, key)  # `tidy` saves all such changes at once.

    async def _edit_name(self, key: Key, edit: Edit) -> None:
        old = self._named.get(key)
        if (new := edit(old)) != old:
            if new is None:
                del self._named[key]
            else:
                self._named[key] = new
            self._changed(NAME, key)
        await self._sync(NAME)

    def _changed(self, kind: str, key: Key) -> None:
        self._unsaved[kind].add(key)
        self._apply_holds(key[0])

    async def tidy(self) -> None:
        await super().tidy()
        live = {topic.id for topic in self._node.topics.by_name.values()}
        self._named = {key: named for key, named in self._named.items() if key[0] in live}
        with suppress(Refused):  # `save` tries again, and logs the cause.
            await self._move_and_expire()
        await self.save()

    async def save(self) -> None:
        try:
            await self._sync(NAME)
            await self._sync(HOLD)
        except Refused as refusal:
            log.error("cannot save snapshots (%s); will try again", refusal)

    async def _sync(self, kind: str) -> None:
        async with self._saving[kind]:
            keys, self._unsaved[kind] = self._unsaved[kind], set()
            if not keys:
                return
            values = self._named if kind == NAME else self._holds
            changes = {k: msgspec.json.encode(values[k]) if k in values else None for k in keys}
            try:
                if kind == NAME:  # A name must not outlive its data.
                    await self._node.topics.sync({key[0] for key in keys if key in values})
                change = partial(self._metadata.change_notes, kind, changes, now_ms())
                await self._node.storage.record(change)
            except BaseException as error:
                self._unsaved[kind] |= keys
                if isinstance(error, OSError):
                    raise Refused(Code.KAFKA_STORAGE_ERROR, str(error)) from error
                raise


def _as_it_is(topic: Topic) -> Snapshot:
    starts = tuple(map(retained_offset, topic.partitions))
    return Snapshot(topic.id, starts, tuple(p.stable_offset for p in topic.partitions))
