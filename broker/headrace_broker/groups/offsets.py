"""The committed offsets of all groups, as an in-memory copy of `__consumer_offsets`.

Offsets committed in a transaction stay pending until its marker is written. For each group and
partition, the commit that is latest in the log wins, whenever its transaction ends.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from uuid import UUID

from headrace_broker.groups.budget import Budget, text_bytes

_OFFSET_BYTES = 400
"""Estimated memory per committed offset, without its topic's name and its metadata."""
_MIN_METADATA_BYTES = 64
"""Shorter metadata is charged as this much, so that it may vary from one commit to the next."""

Key = tuple[str, int]
"""A topic's name and one of its partitions."""


class Committed(NamedTuple):
    """A committed offset, like Kafka's OffsetAndMetadata."""

    offset: int
    leader_epoch: int
    metadata: str
    commit_ms: int
    topic_id: UUID
    """The topic's id, so that a topic recreated under the same name does not inherit the offset."""
    expire_ms: int = -1
    """An explicit expiry time, which only old clients set, or -1."""
    record_offset: int = -1
    """The base offset of this commit's batch in `__consumer_offsets`, which orders commits."""


class Offsets:
    """The committed and pending offsets of all groups. Each is charged to its group in `budget`."""

    def __init__(self, budget: Budget) -> None:
        self.by_group: dict[str, dict[Key, Committed]] = {}
        self._pending: dict[tuple[int, int], dict[str, dict[Key, Committed]]] = {}
        """The offsets of open transactions, by producer id and `__consumer_offsets` partition."""
        self._budget = budget

    def of(self, group_id: str) -> Mapping[Key, Committed]:
        return self.by_group.get(group_id, {})

    def pending(self, group_id: str) -> set[Key]:
        return {key for groups in self._pending.values() for key in groups.get(group_id, ())}

    def growth_bytes(
        self, group_id: str, offsets: Mapping[Key, Committed], *, transactional: bool
    ) -> int:
        """Return how much more memory a commit needs.

        An offset that replaces another needs none. Nor does the first pending offset that will
        replace one, so that a group that commits in transactions keeps working when the budget is
        full.
        """
        replaced, pending = self.of(group_id), self.pending(group_id) if transactional else ()
        return sum(
            max(0, _size(key, value) - _size(key, None if key in pending else replaced.get(key)))
            for key, value in offsets.items()
        )

    def put(
        self, group_id: str, key: Key, value: Committed, transaction: tuple[int, int] | None = None
    ) -> None:
        groups = self._pending.setdefault(transaction, {}) if transaction else self.by_group
        offsets = groups.setdefault(group_id, {})
        if (old := offsets.get(key)) is None or old.record_offset <= value.record_offset:
            offsets[key] = value
            if old is None or old.metadata != value.metadata:
                self._budget.charge(group_id, _size(key, value) - _size(key, old))

    def remove(self, group_id: str, keys: Iterable[Key]) -> None:
        for key in keys:
            for groups in (self.by_group, *self._pending.values()):
                if old := groups.get(group_id, {}).pop(key, None):
                    self._release(group_id, {key: old})
                    if not groups[group_id]:
                        del groups[group_id]

    def forget(self, index: int, group_ids: Iterable[str]) -> None:
        """Drop the pending offsets of one `__consumer_offsets` partition, and its groups'
        offsets."""
        for transaction in [each for each in self._pending if each[1] == index]:
            self.end_transaction(transaction, commit=False)
        for group_id in group_ids:
            self._release(group_id, self.by_group.pop(group_id, {}))

    def end_transaction(self, transaction: tuple[int, int], *, commit: bool) -> None:
        for group_id, offsets in self._pending.pop(transaction, {}).items():
            self._release(group_id, offsets)
            for key, value in offsets.items() if commit else ():
                self.put(group_id, key, value)

    def _release(self, group_id: str, offsets: Mapping[Key, Committed]) -> None:
        self._budget.charge(group_id, -sum(_size(*pair) for pair in offsets.items()))


def _size(key: Key, value: Committed | None) -> int:
    if value is None:
        return 0
    return _OFFSET_BYTES + len(key[0]) + max(text_bytes(value.metadata), _MIN_METADATA_BYTES)
