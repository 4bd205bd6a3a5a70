"""Keeps holds and named snapshots in the metadata store, and applies them to the local logs.

Every broker mirrors these records and sets each partition's `held_offset` from them, so they bind
every replica. A stream renews its hold by writing it again.

Invariants:
- A change to a record is applied to existing partitions as soon as the metadata cache has it, with
  no await in between. `run` applies it to partitions that are created later.
- Each broker times renewals by its own clock, so brokers' clocks need not agree.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from uuid import UUID

import msgspec

from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError
from headrace_broker.feed.holds import NamedSnapshot, StreamHold, held_from
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.stores.store import StoreUnavailable
from headrace_broker.metadata.topics import TopicCatalog

HoldKey = tuple[UUID, str]
"""A topic's id, and a snapshot's name or a stream's token."""
NameEdit = Callable[[NamedSnapshot | None], NamedSnapshot | None]
"""Maps a named snapshot's current record to its new one. None means that there is no record."""

_NAME, _HOLD = "snapshot", "hold"


class HoldTable:
    """The cluster's holds and named snapshots. Methods that change them raise `ApiError`."""

    def __init__(self, cluster: Cluster, topics: TopicCatalog) -> None:
        self.named: dict[HoldKey, NamedSnapshot] = {}
        self.holds: dict[HoldKey, StreamHold] = {}
        self.renewed_ms: dict[HoldKey, int] = {}
        self._cluster = cluster
        self._cache = cache = cluster.cache
        self._topics = topics
        self._unapplied: set[UUID] = set()
        self._has_work = asyncio.Event()
        self._mirror(cache.topic_records)
        cache.topic_records.observers.append(self._mirror)
        cache.topics.observers.append(self._hold_new_partitions)

    @property
    def has_store(self) -> bool:
        """False while the metadata store is known to be unreachable. Open streams keep reading."""
        return not self._cluster.lease.has_lapsed

    async def refresh(self) -> None:
        """Learn what other brokers have changed, if the store can be reached."""
        if self.has_store:
            with suppress(StoreUnavailable):
                await self._cache.catch_up()

    async def put_hold(self, key: HoldKey, hold: StreamHold | None) -> None:
        """Store a hold, which also renews it. None deletes the hold."""
        cache, value = self._cache, None if hold is None else msgspec.json.encode(hold)
        change = cache.topic_records.change((key[0], _HOLD, key[1]), value)
        while not await cache.commit(cache.while_topic_exists(key[0]), [change]):
            pass

    async def expire_hold(self, key: HoldKey) -> None:
        """Remove a hold, unless it is renewed first."""
        records, record_key = self._cache.topic_records, (key[0], _HOLD, key[1])
        await self._cache.commit(
            records.if_unchanged(record_key), [records.change(record_key, None)]
        )

    async def edit_name(self, key: HoldKey, edit: NameEdit) -> None:
        """Update a named snapshot by compare-and-swap. `edit` is called again after a conflict."""
        cache, record_key = self._cache, (key[0], _NAME, key[1])
        while (new := edit(self.named.get(key))) != self.named.get(key):
            change = cache.topic_records.change(
                record_key, msgspec.json.encode(new) if new else None
            )
            if await cache.commit(
                cache.while_topic_exists(key[0]) | cache.topic_records.if_unchanged(record_key),
                [change],
            ):
                return

    async def run(self) -> None:
        """Apply holds to new partitions, since a hold may arrive before its partitions exist."""
        while True:
            await self._has_work.wait()
            await self._cluster.is_settled.wait()
            self._has_work.clear()
            while self._unapplied:
                self._apply(self._unapplied.pop())

    def _mirror(self, records: Iterable[tuple[UUID, str, str]]) -> None:
        changed = set()
        for record_key in records:
            (topic_id, kind, name), value = record_key, self._cache.topic_records.get(record_key)
            key = (topic_id, name)
            if kind == _HOLD:
                old = self.holds.pop(key, None)
                self.renewed_ms.pop(key, None)
                if value is not None:
                    self.holds[key] = msgspec.json.decode(value, type=StreamHold)
                    self.renewed_ms[key] = now_ms()
                if self.holds.get(key) != old:
                    changed.add(topic_id)
            elif kind == _NAME:
                changed.add(topic_id)
                self.named.pop(key, None)
                if value is not None:
                    self.named[key] = msgspec.json.decode(value, type=NamedSnapshot)
        for topic_id in changed:
            self._apply(topic_id)
        if not self._cluster.is_settled.is_set():
            self._apply_later(changed)

    def _hold_new_partitions(self, names: Iterable[str]) -> None:
        self._apply_later(spec.id for spec in map(self._cache.topics.get, names) if spec)

    def _apply_later(self, topic_ids: Iterable[UUID]) -> None:
        self._unapplied.update(topic_ids)
        self._has_work.set()

    def _apply(self, topic_id: UUID) -> None:
        """Set each partition's `held_offset` to the lowest offset that is held in it."""
        try:
            partitions = self._topics.with_id(topic_id).partitions
        except ApiError:
            return
        records: list[StreamHold | NamedSnapshot] = [
            *(n for key, n in self.named.items() if key[0] == topic_id and not n.expired),
            *(hold for key, hold in self.holds.items() if key[0] == topic_id and hold.is_active),
        ]
        distinct = {held_from(record, len(partitions)) for record in records}
        for partition in partitions:
            partition.held_offset = min(
                (each[partition.index] for each in distinct if partition.index < len(each)),
                default=None,
            )
