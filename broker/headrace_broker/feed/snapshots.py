"""Snapshots, and the holds that keep retention and compaction away from them.

A name holds its data until it expires or is dropped. An open stream holds its own for as long as it
keeps renewing.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from uuid import UUID

import msgspec

from headrace.formats.feed import Snapshot
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Gone, Refused, over_limit
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

NAME, HOLD = "snapshot", "hold"
Key = tuple[UUID, str]


class Named(msgspec.Struct):
    snapshot: Snapshot
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool = False
    expired: bool = False


class Snapshots(ABC):
    """Any method may raise `Refused`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._named: dict[Key, Named] = {}
        self._holds: dict[Key, tuple[Snapshot, int]] = {}
        """With the time of each one's last renewal."""

    @abstractmethod
    async def open(
        self, topic: Topic, token: str, name: str | None, given: Snapshot | None
    ) -> Snapshot:
        """Hold a snapshot: the given one, the named one, or else the topic as it is."""

    @abstractmethod
    async def release(self, topic_id: UUID, token: str) -> None: ...

    @abstractmethod
    async def name(self, topic: Topic, name: str, held: Snapshot | None = None) -> Named:
        """Return a named snapshot, making it if this is the first that anyone has asked.

        It is made of the topic as it is, or of `held`, which also brings an expired name back.
        """

    @abstractmethod
    async def pin(self, topic: Topic, name: str, pinned: bool) -> Named: ...

    @abstractmethod
    async def drop(self, topic: Topic, name: str) -> Named: ...

    @abstractmethod
    async def tidy(self) -> None:
        """End the holds and the names that have run out."""

    async def run(self) -> None:  # noqa: B027
        """Do whatever cannot wait for `tidy`, until cancelled."""

    async def refresh(self) -> None:  # noqa: B027
        """Hear of what other brokers have changed, if that can be done."""

    async def save(self) -> None:  # noqa: B027
        """Save what has changed, or leave it for the next time."""

    async def everything(self) -> list[tuple[Key, Named]]:
        await self.refresh()
        return sorted(self._named.items(), key=lambda item: item[0])

    async def names(self, topic: Topic) -> dict[str, Named]:
        return {name: named for (id, name), named in await self.everything() if id == topic.id}

    def _new_name(self, topic: Topic, snapshot: Snapshot) -> Named:
        epochs = [partition.leader_epoch for partition in topic.partitions]
        return Named(snapshot, epochs, now_ms(), now_ms())

    def _is_free(self, key: Key, held: Snapshot | None) -> bool:
        named = self._named.get(key)
        return named is None or (named.expired and named.snapshot == held)

    def _is_stale(self, named: Named) -> bool:
        """A use is recorded only this often, so that opening seldom costs a sync."""
        return now_ms() - named.used_ms >= self._node.settings.snapshot_expiry // 1000

    def _has_run_out(self, named: Named) -> bool:
        is_old = now_ms() - named.used_ms > self._node.settings.snapshot_expiry
        return is_old and not (named.pinned or named.expired)

    def _require_room(self, key: Key, among: Collection[Key]) -> None:
        if key not in among and len(among) >= (limit := self._node.settings.max_snapshots):
            raise over_limit("max_snapshots", limit)

    def _existing(self, topic: Topic, name: str) -> Named:
        if named := self._named.get((topic.id, name)):
            return named
        fix = f"see `headrace snapshot list {topic.name}`"
        raise Gone(f"{topic.name!r} has no snapshot {name!r}; {fix}")

    def _live(self, topic: Topic, name: str) -> Named:
        named = self._existing(topic, name)
        if named.expired:
            raise Gone(
                f"snapshot {name!r} of {topic.name!r} has expired; use another name, or drop this "
                "one with `headrace snapshot drop` so that it can mean the topic as it is now"
            )
        return named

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
