"""A single broker's snapshots, which are in its own metadata store.

A name holds its data until it expires or is dropped, and is synced before anyone is told of it. An
open stream holds its own for as long as it keeps renewing. Those holds are saved in the background:
one that a crash loses is made again by its stream's next renewal.
"""

import asyncio
import logging
from functools import partial
from uuid import UUID

import msgspec

from headrace.formats.feed import Snapshot
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.snapshots import HOLD, NAME, Key, Named, Snapshots
from headrace_broker.feed.spans import check_bounds, check_shape
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

log = logging.getLogger(__name__)


class OwnSnapshots(Snapshots):
    def __init__(self, node: Node) -> None:
        """This blocks, to load what was saved."""
        super().__init__(node)
        self._metadata = metadata = node.metadata
        self._named = {
            (topic_id, name): msgspec.json.decode(value, type=Named)
            for topic_id, name, value in metadata.notes(NAME)
        }
        self._holds = {
            (topic_id, token): (msgspec.json.decode(value, type=Snapshot), now_ms())
            for topic_id, token, value in metadata.notes(HOLD)
        }
        self._unsaved: dict[str, set[Key]] = {NAME: set(), HOLD: set()}
        self._saving = asyncio.Lock()
        for topic_id in {topic_id for topic_id, _ in (*self._named, *self._holds)}:
            self._apply_holds(topic_id)

    async def open(
        self, topic: Topic, token: str, name: str | None, given: Snapshot | None
    ) -> Snapshot:
        if given and name and (named := self._named.get((topic.id, name))):
            self._use((topic.id, name), named)
        elif name and not given:
            given = (await self.name(topic, name)).snapshot
        snapshot = given or _as_it_is(topic)
        check_shape(topic, snapshot)
        for partition in topic.partitions[: len(snapshot.ends)]:
            check_bounds(topic, partition, snapshot)
        key = (topic.id, token)
        self._require_room(key, self._holds)
        moved = key not in self._holds or self._holds[key][0] != snapshot
        self._holds[key] = (snapshot, now_ms())
        if moved:
            self._changed(HOLD, key)
        if given is None:
            await self._node.topics.sync([topic.id])
        return snapshot

    async def release(self, topic_id: UUID, token: str) -> None:
        if self._holds.pop((topic_id, token), None):
            self._changed(HOLD, (topic_id, token))

    async def name(self, topic: Topic, name: str, held: Snapshot | None = None) -> Named:
        key = (topic.id, name)
        self._require_room(key, self._named)
        if self._is_free(key, held):
            self._named[key] = self._new_name(topic, held or _as_it_is(topic))
            self._changed(NAME, key)
        named = self._live(topic, name)
        self._use(key, named)
        await self._sync()
        return named

    async def pin(self, topic: Topic, name: str, pinned: bool) -> Named:
        named = self._live(topic, name)
        named.pinned, named.used_ms = pinned, now_ms()
        self._changed(NAME, (topic.id, name))
        await self._sync()
        return named

    async def drop(self, topic: Topic, name: str) -> Named:
        named = self._existing(topic, name)
        del self._named[topic.id, name]
        self._changed(NAME, (topic.id, name))
        await self._sync()
        return named

    def _use(self, key: Key, named: Named) -> None:
        if self._is_stale(named):
            named.used_ms = now_ms()
            self._unsaved[NAME].add(key)

    async def tidy(self) -> None:
        live = {topic.id for topic in self._node.topics.by_name.values()}
        for key, (_, renewed_ms) in list(self._holds.items()):
            if now_ms() - renewed_ms > self._node.settings.stream_hold_time:
                del self._holds[key]
                self._changed(HOLD, key)
        for key, named in list(self._named.items()):
            if key[0] not in live:
                del self._named[key]
            elif self._has_run_out(named):
                named.expired = True
                self._changed(NAME, key)
        await self.save()

    def _changed(self, kind: str, key: Key) -> None:
        self._unsaved[kind].add(key)
        self._apply_holds(key[0])

    async def save(self) -> None:
        try:
            await self._sync(NAME)
            await self._sync(HOLD)
        except Refused as refusal:
            log.error("cannot save snapshots (%s); will try again", refusal)

    async def _sync(self, kind: str = NAME) -> None:
        async with self._saving:
            keys, self._unsaved[kind] = self._unsaved[kind], set()
            if not keys:
                return
            values = self._named if kind == NAME else {k: v[0] for k, v in self._holds.items()}
            changes = {k: msgspec.json.encode(values[k]) if k in values else None for k in keys}
            try:
                # A snapshot must not outlive its data.
                await self._node.topics.sync({key[0] for key in keys if key in values})
                change = partial(self._metadata.change_notes, kind, changes, now_ms())
                await self._node.storage.record(change)
            except BaseException as error:
                self._unsaved[kind] |= keys
                if isinstance(error, OSError):
                    raise Refused(Code.KAFKA_STORAGE_ERROR, str(error)) from error
                raise


def _as_it_is(topic: Topic) -> Snapshot:
    starts = tuple(partition.start_offset for partition in topic.partitions)
    return Snapshot(topic.id, starts, tuple(p.stable_offset for p in topic.partitions))
