"""A cluster's holds and names, which are notes in its store. Every broker applies all of them.

A hold is renewed by putting it again, and each broker times that by its own clock. The controller
moves names and ends what has run out.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from uuid import UUID, uuid4

import msgspec

from headrace.formats.feed import Snapshot
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import Topic
from headrace_broker.cluster.view import View
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.footprints import Footprints
from headrace_broker.feed.holds import Hold, Named
from headrace_broker.feed.snapshots import HOLD, NAME, Edit, Key, Snapshots
from headrace_broker.feed.spans import Spans
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node
from headrace_broker.stores.store import Unreachable


class SharedSnapshots(Snapshots):
    def __init__(self, node: Node, footprints: Footprints, cluster: Cluster, spans: Spans) -> None:
        super().__init__(node, footprints)
        self._cluster = cluster
        self._view = view = cluster.view
        self._spans = spans
        self._unapplied: set[UUID] = set()
        self._has_work = asyncio.Event()
        self._informed_since_ms = now_ms()
        self._mirror(view.notes)
        view.notes.observers.append(self._mirror)

    def _mirror(self, notes: Iterable[tuple[UUID, str, str]]) -> None:
        topic_ids = set()
        for note in notes:
            (topic_id, kind, name), value = note, self._view.notes.get(note)
            key = (topic_id, name)
            if kind == HOLD:
                hold = None if value is None else msgspec.json.decode(value, type=Hold)
                if self._note_hold(key, hold):
                    topic_ids.add(topic_id)
            elif kind == NAME:
                topic_ids.add(topic_id)
                if value is None:
                    self._named.pop(key, None)
                else:
                    self._named[key] = msgspec.json.decode(value, type=Named)
        for topic_id in topic_ids:
            self._apply_holds(topic_id)
        self._unapplied |= topic_ids
        self._has_work.set()

    async def run(self) -> None:
        """Apply holds once more, since a note may have come before its partitions were made."""
        while True:
            await self._has_work.wait()
            await self._cluster.is_settled.wait()
            self._has_work.clear()
            while self._unapplied:
                self._apply_holds(self._unapplied.pop())

    @property
    def _has_store(self) -> bool:
        return not self._cluster.membership.has_lapsed

    async def refresh(self) -> None:
        if self._has_store:
            with suppress(Unreachable):
                await self._view.catch_up()

    async def _take(self, topic: Topic, token: str, *, follows: bool) -> Snapshot:
        snapshot = await self._take_under_hold(topic, token)
        if follows or any(snapshot.starts):
            await self._try_to_store(
                (topic.id, token), Hold(topic.id, snapshot.starts, (), follows)
            )
        return snapshot

    async def _take_named(self, topic: Topic, keep: Callable[[Snapshot], Edit], name: str) -> None:
        snapshot = await self._take_under_hold(topic, token := uuid4().hex)
        try:
            await self._edit_name((topic.id, name), keep(snapshot))
        finally:
            await self.release(topic.id, token)

    async def _take_under_hold(self, topic: Topic, token: str) -> Snapshot:
        """The whole topic is held first, so that nothing can go while the leaders are asked."""
        for partition in topic.partitions:
            self._cluster.leader_of((topic.id, partition.index))
        self._require_room(key := (topic.id, token), self._holds)
        await self._store_hold(key, Hold(topic.id, (0,) * len(topic.partitions), ()))
        try:
            return await self._spans.take(topic, revision=self._view.revision)
        except Refused:
            await self.release(topic.id, token)
            raise

    def _check_bounds(self, topic: Topic, snapshot: Snapshot) -> None:
        """Only the leaders can tell, and they do when the stream asks for its manifest."""

    async def _store_hold(self, key: Key, hold: Hold | None) -> None:
        view, value = self._view, None if hold is None else msgspec.json.encode(hold)
        change = view.notes.change((key[0], HOLD, key[1]), value)
        while not await view.commit(while_it_exists(view, key[0]), [change]):
            pass

    async def _end_hold(self, key: Key) -> None:
        notes, note = self._view.notes, (key[0], HOLD, key[1])
        await self._view.commit(notes.as_seen(note), [notes.change(note, None)])

    async def _edit_name(self, key: Key, edit: Edit) -> None:
        view, note = self._view, (key[0], NAME, key[1])
        while (new := edit(self._named.get(key))) != self._named.get(key):
            change = view.notes.change(note, msgspec.json.encode(new) if new else None)
            if await view.commit(
                while_it_exists(view, key[0]) | view.notes.as_seen(note), [change]
            ):
                return

    async def tidy(self) -> None:
        await super().tidy()
        if not self._has_store:
            self._informed_since_ms = now_ms()  # Nobody could renew meanwhile.
        elif self._view.controller_id == self._node.id:
            with suppress(Refused):
                await self._move_and_expire(renewable_since_ms=self._informed_since_ms)


def while_it_exists(view: View, topic_id: UUID) -> dict[str, int]:
    """Return the condition under which a record cannot outlive its topic. Raises `Refused`."""
    if topic_id not in view.names:
        raise Refused(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted")
    return view.topics.as_seen(view.names[topic_id])
