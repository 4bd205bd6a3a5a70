"""A cluster's snapshots, which are notes in its store. Every broker applies all of their holds.

A hold is renewed by putting it again, and each broker times that by its own clock. The controller
ends what has run out.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from uuid import UUID, uuid4

import msgspec
from msgspec.structs import replace

from headrace.formats.feed import Snapshot
from headrace_broker.cluster.service import Cluster
from headrace_broker.cluster.topics import Topic
from headrace_broker.cluster.view import View
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.snapshots import HOLD, NAME, Key, Named, Snapshots
from headrace_broker.feed.spans import Spans, check_shape
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node
from headrace_broker.stores.store import Unreachable

_RECORDINGS_PER_HOLD = 4


class SharedSnapshots(Snapshots):
    def __init__(self, node: Node, cluster: Cluster, spans: Spans) -> None:
        super().__init__(node)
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
            if kind not in (NAME, HOLD):
                continue
            key = (topic_id, name)
            if value is None:
                (self._named if kind == NAME else self._holds).pop(key, None)
            elif kind == NAME:
                self._named[key] = msgspec.json.decode(value, type=Named)
            else:
                old, held = self._holds.get(key), msgspec.json.decode(value, type=Snapshot)
                self._holds[key] = (held, now_ms())
                if old and old[0] == held:
                    continue
            topic_ids.add(topic_id)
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

    async def open(
        self, topic: Topic, token: str, name: str | None, given: Snapshot | None
    ) -> Snapshot:
        """With a snapshot that is given or has its name, this goes on without the store."""
        if given is None and name is None:
            return await self._take(topic, token)
        if given is None:
            assert name is not None
            given = (await self.name(topic, name)).snapshot
        elif name is not None and (topic.id, name) in self._named:
            await self._use(topic, name)
        check_shape(topic, given)
        if self._is_informed and not self._covers((topic.id, token), given):
            with suppress(Unreachable):  # The next renewal tries again.
                await self._hold(topic, token, given.starts)
        return given

    @property
    def _is_informed(self) -> bool:
        return not self._cluster.membership.has_lapsed

    def _covers(self, key: Key, snapshot: Snapshot) -> bool:
        """Say whether a hold can stay as it is. One that follows its topic moves very often."""
        if key not in self._holds:
            return False
        held, renewed_ms = self._holds[key]
        return (
            now_ms() - renewed_ms < self._node.settings.stream_hold_time // _RECORDINGS_PER_HOLD
            and len(held.starts) == len(snapshot.starts)
            and all(old <= new for old, new in zip(held.starts, snapshot.starts, strict=True))
        )

    async def _hold(self, topic: Topic, token: str, starts: tuple[int, ...]) -> None:
        self._require_room((topic.id, token), self._holds)
        value = msgspec.json.encode(Snapshot(topic.id, starts, starts))
        change = self._view.notes.change((topic.id, HOLD, token), value)
        while not await self._view.commit(while_it_exists(self._view, topic), [change]):
            pass

    async def _take(self, topic: Topic, token: str) -> Snapshot:
        """The hold comes first, so that nothing can go between the two."""
        for partition in topic.partitions:
            self._cluster.leader_of((topic.id, partition.index))
        await self._hold(topic, token, (0,) * len(topic.partitions))
        try:
            return await self._spans.take(topic, revision=self._view.revision)
        except Refused:
            await self.release(topic.id, token)
            raise

    async def release(self, topic_id: UUID, token: str) -> None:
        await self.refresh()
        if self._is_informed and (topic_id, token) in self._holds:
            with suppress(Unreachable):  # It will run out.
                await self._view.commit_all(
                    [self._view.notes.change((topic_id, HOLD, token), None)]
                )

    async def refresh(self) -> None:
        if self._is_informed:
            with suppress(Unreachable):
                await self._view.catch_up()

    async def name(self, topic: Topic, name: str, held: Snapshot | None = None) -> Named:
        key = (topic.id, name)
        await self.refresh()
        if self._is_free(key, held):
            self._require_room(key, self._named)
            token = uuid4().hex
            made = self._new_name(topic, held or await self._take(topic, token))
            try:
                await self._change(
                    topic, name, lambda: made if self._is_free(key, held) else self._named[key]
                )
            finally:
                await self.release(topic.id, token)
        self._live(topic, name)
        await self._use(topic, name)
        return self._live(topic, name)

    async def _use(self, topic: Topic, name: str) -> None:
        def used() -> Named | None:
            named = self._named.get((topic.id, name))
            return replace(named, used_ms=now_ms()) if named and self._is_stale(named) else named

        if self._is_informed:
            with suppress(Unreachable):
                await self._change(topic, name, used)

    async def pin(self, topic: Topic, name: str, pinned: bool) -> Named:
        await self._view.catch_up()
        await self._change(
            topic, name, lambda: replace(self._live(topic, name), pinned=pinned, used_ms=now_ms())
        )
        return self._live(topic, name)

    async def drop(self, topic: Topic, name: str) -> Named:
        await self._view.catch_up()
        named = self._existing(topic, name)
        await self._change(topic, name, lambda: None)
        return named

    async def _change(self, topic: Topic, name: str, decide: Callable[[], Named | None]) -> None:
        """Give a name what `decide` returns, and ask again if another broker was quicker."""
        view, note = self._view, (topic.id, NAME, name)
        while (new := decide()) != self._named.get((topic.id, name)):
            change = view.notes.change(note, msgspec.json.encode(new) if new else None)
            if await view.commit(while_it_exists(view, topic) | view.notes.as_seen(note), [change]):
                return

    async def tidy(self) -> None:
        view, limit_ms = self._view, self._node.settings.stream_hold_time
        if not self._is_informed:
            self._informed_since_ms = now_ms()  # Nobody could renew meanwhile.
        if not self._is_informed or view.controller_id != self._node.id:
            return
        changes: dict[tuple[UUID, str, str], bytes | None] = {
            (topic_id, HOLD, token): None
            for (topic_id, token), (_, renewed_ms) in self._holds.items()
            if now_ms() - max(renewed_ms, self._informed_since_ms) > limit_ms
        }
        for (topic_id, name), named in self._named.items():
            if self._has_run_out(named):
                changes[topic_id, NAME, name] = msgspec.json.encode(replace(named, expired=True))
        commits = [(view.notes.as_seen(k), view.notes.change(k, v)) for k, v in changes.items()]
        with suppress(Unreachable):
            for expect, change in commits:
                await view.commit(expect, [change])


def while_it_exists(view: View, topic: Topic) -> dict[str, int]:
    """Return the condition under which a record cannot outlive its topic. Raises `Refused`."""
    if topic.id not in view.names:
        raise Refused(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted")
    return view.topics.as_seen(topic.name)
