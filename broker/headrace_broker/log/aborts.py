"""Aborted transactions, and what they hide."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT, Header


class Aborted(NamedTuple):
    producer_id: int
    first_offset: int
    marker_offset: int
    last_stable_offset: int
    """The partition's, just after. No transaction that ends later began before it."""


class Aborts:
    def __init__(self, aborted: Iterable[Aborted]) -> None:
        """They must be in the order of their markers."""
        self._bounds: defaultdict[int, list[int]] = defaultdict(list)
        for each in aborted:
            self._bounds[each.producer_id] += (each.first_offset, each.marker_offset)

    def cover(self, producer_id: int, offset: int) -> bool:
        return bisect_right(self._bounds.get(producer_id, ()), offset) % 2 == 1

    def shows(self, header: Header) -> bool:
        """Say whether a batch below the last stable offset has records that were committed."""
        if header.attributes & CONTROL_BIT or not header.record_count:
            return False
        in_transaction = header.attributes & TRANSACTIONAL_BIT
        return not (in_transaction and self.cover(header.producer_id, header.base_offset))
