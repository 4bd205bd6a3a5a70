"""Committed offsets, as their log has them. For each partition the record furthest on wins."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from uuid import UUID

Key = tuple[str, int]
"""A topic's name and one of its partitions."""


class Committed(NamedTuple):
    offset: int
    leader_epoch: int
    metadata: str
    commit_ms: int
    topic_id: UUID
    """So that a topic that is made again does not inherit it."""
    expire_ms: int = -1
    """Only old clients set this."""
    record_offset: int = -1


class Offsets:
    def __init__(self) -> None:
        self.by_group: dict[str, dict[Key, Committed]] = {}
        self._pending: dict[tuple[int, int], dict[str, dict[Key, Committed]]] = {}
        """By producer and internal partition, until the transaction's marker is there."""

    def of(self, group_id: str) -> Mapping[Key, Committed]:
        return self.by_group.get(group_id, {})

    def pending(self, group_id: str) -> set[Key]:
        return {key for groups in self._pending.values() for key in groups.get(group_id, ())}

    def put(
        self, group_id: str, key: Key, value: Committed, transaction: tuple[int, int] | None = None
    ) -> None:
        groups = self._pending.setdefault(transaction, {}) if transaction else self.by_group
        offsets = groups.setdefault(group_id, {})
        if key not in offsets or offsets[key].record_offset <= value.record_offset:
            offsets[key] = value

    def remove(self, group_id: str, keys: Iterable[Key]) -> None:
        for key in keys:
            for groups in (self.by_group, *self._pending.values()):
                if groups.get(group_id, {}).pop(key, None) and not groups[group_id]:
                    del groups[group_id]

    def forget(self, index: int, group_ids: Iterable[str]) -> None:
        """Let go of an internal partition, and the groups that it has."""
        self._pending = {key: each for key, each in self._pending.items() if key[1] != index}
        for group_id in group_ids:
            self.by_group.pop(group_id, None)

    def end_transaction(self, transaction: tuple[int, int], *, commit: bool) -> None:
        for group_id, offsets in self._pending.pop(transaction, {}).items():
            for key, value in offsets.items() if commit else ():
                self.put(group_id, key, value)
