"""Snapshots, and the holds that keep retention and compaction away from them.

A name holds its data until it expires or is dropped, and is synced before anyone is told of it. An
open stream holds its own for as long as it keeps renewing. Those holds are saved in the background:
one that a crash loses is made again by its stream's next renewal.
"""

import asyncio
import logging
from collections.abc import Collection
from functools import partial
from uuid import UUID

import msgspec

from headrace.formats.feed import Snapshot
from headrace.names import check_snapshot_name
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Gone, Refused, over_limit
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

log = logging.getLogger(__name__)

_NAME, _HOLD = "snapshot", "hold"
_Key = tuple[UUID, str]


class Named(msgspec.Struct):
    snapshot: Snapshot
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool = False
    expired: bool = False


class Snapshots:
    def __init__(self, node: Node) -> None:
        """This blocks, to load what was saved."""
        self._node = node
        self._metadata = metadata = node.metadata
        self._named = {
            (topic_id, name): msgspec.json.decode(value, type=Named)
            for topic_id, name, value in metadata.notes(_NAME)
        }
        self._holds = {
            (topic_id, token): (msgspec.json.decode(value, type=Snapshot), now_ms())
            for topic_id, token, value in metadata.notes(_HOLD)
        }
        """With the time of each one's last renewal."""
        self._unsaved: dict[str, set[_Key]] = {_NAME: set(), _HOLD: set()}
        self._saving = asyncio.Lock()
        for topic_id in {topic_id for topic_id, _ in (*self._named, *self._holds)}:
            self._apply_holds(topic_id)

    def check(self, topic: Topic, snapshot: Snapshot) -> None:
        """Raise `Gone` unless all of a snapshot can be read."""
        if snapshot.topic_id != topic.id:
            raise Gone(f"the snapshot is of another topic, or of an earlier {topic.name!r}")
        if not len(snapshot.starts) == len(snapshot.ends) <= len(topic.partitions):
            raise Refused(Code.INVALID_REQUEST, "a snapshot needs two offsets for each partition")
        for each, start, end in zip(topic.partitions, snapshot.starts, snapshot.ends, strict=False):
            if start > end or end > each.stable_offset or start < min(end, each.start_offset):
                raise Gone(
                    f"the snapshot has offsets {start} to {end} of partition {each.index}, but "
                    f"{topic.name!r} now has {each.start_offset} to {each.high_watermark}; "
                    "to keep data from retention, use a named snapshot"
                )

    async def open(
        self, topic: Topic, token: str, name: str | None, given: Snapshot | None
    ) -> Snapshot:
        if name is not None:
            check_snapshot_name(name)
        if given and name and (named := self._named.get((topic.id, name))):
            self._use((topic.id, name), named)
        elif name and not given:
            given = (await self.name(topic, name)).snapshot
        snapshot = given or _as_it_is(topic)
        self.check(topic, snapshot)
        key = (topic.id, token)
        self._require_room(key, self._holds)
        moved = key not in self._holds or self._holds[key][0] != snapshot
        self._holds[key] = (snapshot, now_ms())
        if moved:
            self._changed(_HOLD, key)
        if given is None:
            await self._node.topics.sync([topic.id])
        return snapshot

    def _require_room(self, key: _Key, among: Collection[_Key]) -> None:
        if key not in among and len(among) >= (limit := self._node.settings.max_snapshots):
            raise over_limit("max_snapshots", limit)

    def release(self, topic_id: UUID, token: str) -> None:
        if self._holds.pop((topic_id, token), None):
            self._changed(_HOLD, (topic_id, token))

    def names(self, topic: Topic) -> dict[str, Named]:
        return {
            name: named
            for (id, name), named in sorted(self._named.items(), key=lambda item: item[0])
            if id == topic.id
        }

    async def name(self, topic: Topic, name: str) -> Named:
        """Return a named snapshot, making it if this is the first that anyone has asked."""
        key = (topic.id, name)
        self._require_room(key, self._named)
        if key not in self._named:
            epochs = [partition.leader_epoch for partition in topic.partitions]
            self._named[key] = Named(_as_it_is(topic), epochs, now_ms(), now_ms())
            self._changed(_NAME, key)
        named = self._live(topic, name)
        self._use(key, named)
        await self._sync()
        return named

    async def pin(self, topic: Topic, name: str, pinned: bool) -> Named:
        named = self._live(topic, name)
        named.pinned, named.used_ms = pinned, now_ms()
        self._changed(_NAME, (topic.id, name))
        await self._sync()
        return named

    async def drop(self, topic: Topic, name: str) -> Named:
        named = self._existing(topic, name)
        del self._named[topic.id, name]
        self._changed(_NAME, (topic.id, name))
        await self._sync()
        return named

    def _existing(self, topic: Topic, name: str) -> Named:
        if named := self._named.get((topic.id, name)):
            return named
        raise Gone(f"{topic.name!r} has no snapshot {name!r}; see `headrace snapshot list`")

    def _live(self, topic: Topic, name: str) -> Named:
        named = self._existing(topic, name)
        if named.expired:
            raise Gone(
                f"snapshot {name!r} of {topic.name!r} has expired; use another name, or drop this "
                "one with `headrace snapshot drop` so that it can mean the topic as it is now"
            )
        return named

    def _use(self, key: _Key, named: Named) -> None:
        if now_ms() - named.used_ms >= self._node.settings.snapshot_expiry // 1000:
            named.used_ms = now_ms()  # Only this often, so that opening seldom costs a sync.
            self._unsaved[_NAME].add(key)

    def expire(self, now_ms: int) -> None:
        settings, live = (
            self._node.settings,
            {topic.id for topic in self._node.topics.by_name.values()},
        )
        for key, (_, renewed_ms) in list(self._holds.items()):
            if now_ms - renewed_ms > settings.stream_hold_time:
                self.release(*key)
        for key, named in list(self._named.items()):
            if key[0] not in live:
                del self._named[key]
            elif now_ms - named.used_ms > settings.snapshot_expiry and not (
                named.pinned or named.expired
            ):
                named.expired = True
                self._changed(_NAME, key)

    def _changed(self, kind: str, key: _Key) -> None:
        self._unsaved[kind].add(key)
        self._apply_holds(key[0])

    def _apply_holds(self, topic_id: UUID) -> None:
        held = [
            n.snapshot for key, n in self._named.items() if key[0] == topic_id and not n.expired
        ]
        held += [snapshot for key, (snapshot, _) in self._holds.items() if key[0] == topic_id]
        try:
            partitions = self._node.topics.with_id(topic_id).partitions
        except Refused:
            return
        distinct = {snapshot.starts for snapshot in held}
        for partition in partitions:
            partition.held_offset = min(
                (each[partition.index] for each in distinct if partition.index < len(each)),
                default=None,
            )

    async def save(self) -> None:
        """Save what has changed, or leave it for the next time."""
        try:
            await self._sync(_NAME)
            await self._sync(_HOLD)
        except Refused as refusal:
            log.error("cannot save snapshots (%s); will try again", refusal)

    async def _sync(self, kind: str = _NAME) -> None:
        async with self._saving:
            keys, self._unsaved[kind] = self._unsaved[kind], set()
            if not keys:
                return
            values = self._named if kind == _NAME else {k: v[0] for k, v in self._holds.items()}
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
