"""The holds and named snapshots in the metadata store, which every broker applies to its logs.

A stream renews its hold by putting it again. Each broker times renewals by its own clock.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from uuid import UUID

import msgspec

from headrace_broker.clock import now_ms
from headrace_broker.errors import Refused
from headrace_broker.feed.holds import Hold, Named, held_from
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.stores.store import Unreachable
from headrace_broker.metadata.topics import Topics

HoldKey = tuple[UUID, str]
"""A topic's id, and a snapshot's name or a stream's token."""
NameEdit = Callable[[Named | None], Named | None]

_NAME, _HOLD = "snapshot", "hold"


class HoldTable:
    """The methods that change the store raise `Refused`."""

    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self.named: dict[HoldKey, Named] = {}
        self.holds: dict[HoldKey, Hold] = {}
        self.renewed_ms: dict[HoldKey, int] = {}
        self._cluster = cluster
        self._view = view = cluster.view
        self._topics = topics
        self._unapplied: set[UUID] = set()
        self._has_work = asyncio.Event()
        self._mirror(view.notes)
        view.notes.observers.append(self._mirror)
        view.topics.observers.append(self._hold_new_partitions)

    @property
    def has_store(self) -> bool:
        """False while the store is known to be out of reach. Open streams go on without it."""
        return not self._cluster.membership.has_lapsed

    async def refresh(self) -> None:
        """Learn what other brokers have changed, if the store can be reached."""
        if self.has_store:
            with suppress(Unreachable):
                await self._view.catch_up()

    async def put_hold(self, key: HoldKey, hold: Hold | None) -> None:
        """Put a hold, which also renews it, or with None remove it."""
        view, value = self._view, None if hold is None else msgspec.json.encode(hold)
        change = view.notes.change((key[0], _HOLD, key[1]), value)
        while not await view.commit(view.while_it_exists(key[0]), [change]):
            pass

    async def expire_hold(self, key: HoldKey) -> None:
        """Remove a hold, unless it is renewed first."""
        notes, note = self._view.notes, (key[0], _HOLD, key[1])
        await self._view.commit(notes.as_seen(note), [notes.change(note, None)])

    async def edit_name(self, key: HoldKey, edit: NameEdit) -> None:
        """Store what `edit` makes of a name's record. `edit` may be called more than once."""
        view, note = self._view, (key[0], _NAME, key[1])
        while (new := edit(self.named.get(key))) != self.named.get(key):
            change = view.notes.change(note, msgspec.json.encode(new) if new else None)
            if await view.commit(view.while_it_exists(key[0]) | view.notes.as_seen(note), [change]):
                return

    async def run(self) -> None:
        """Apply holds once more, since a record may come before its topic's partitions exist."""
        while True:
            await self._has_work.wait()
            await self._cluster.is_settled.wait()
            self._has_work.clear()
            while self._unapplied:
                self._apply(self._unapplied.pop())

    def _mirror(self, notes: Iterable[tuple[UUID, str, str]]) -> None:
        changed = set()
        for note in notes:
            (topic_id, kind, name), value = note, self._view.notes.get(note)
            key = (topic_id, name)
            if kind == _HOLD:
                old = self.holds.pop(key, None)
                self.renewed_ms.pop(key, None)
                if value is not None:
                    self.holds[key] = msgspec.json.decode(value, type=Hold)
                    self.renewed_ms[key] = now_ms()
                if self.holds.get(key) != old:
                    changed.add(topic_id)
            elif kind == _NAME:
                changed.add(topic_id)
                self.named.pop(key, None)
                if value is not None:
                    self.named[key] = msgspec.json.decode(value, type=Named)
        for topic_id in changed:
            self._apply(topic_id)
        if not self._cluster.is_settled.is_set():
            self._apply_later(changed)

    def _hold_new_partitions(self, names: Iterable[str]) -> None:
        self._apply_later(spec.id for spec in map(self._view.topics.get, names) if spec)

    def _apply_later(self, topic_ids: Iterable[UUID]) -> None:
        self._unapplied.update(topic_ids)
        self._has_work.set()

    def _apply(self, topic_id: UUID) -> None:
        """Give each of a topic's partitions the least offset that anything holds it from."""
        try:
            partitions = self._topics.with_id(topic_id).partitions
        except Refused:
            return
        records: list[Hold | Named] = [
            *(n for key, n in self.named.items() if key[0] == topic_id and not n.expired),
            *(hold for key, hold in self.holds.items() if key[0] == topic_id and hold.is_active),
        ]
        distinct = {held_from(record, len(partitions)) for record in records}
        for partition in partitions:
            partition.held_offset = min(
                (each[partition.index] for each in distinct if partition.index < len(each)),
                default=None,
            )
