"""Aborted transactions, and which batches they hide from `read_committed` readers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT, Header


class Aborted(NamedTuple):
    """One aborted transaction, like Kafka's `AbortedTxn`."""

    producer_id: int
    first_offset: int
    marker_offset: int
    last_stable_offset: int
    """The partition's last stable offset just after the marker. Every transaction that ends later
    began at or after this offset."""


class Aborts:
    """A lookup of the offset ranges that each producer has aborted."""

    def __init__(self, aborted: Iterable[Aborted]) -> None:
        """`aborted` must be in the order of the markers' offsets."""
        self._bounds: defaultdict[int, list[int]] = defaultdict(list)
        for each in aborted:
            self._bounds[each.producer_id] += (each.first_offset, each.marker_offset)

    def cover(self, producer_id: int, offset: int) -> bool:
        """Say whether an offset lies within one of a producer's aborted transactions."""
        return bisect_right(self._bounds.get(producer_id, ()), offset) % 2 == 1

    def has_committed_records(self, header: Header) -> bool:
        """Say whether a batch below the last stable offset has committed records to show a
        reader."""
        if header.attributes & CONTROL_BIT or not header.record_count:
            return False
        in_transaction = header.attributes & TRANSACTIONAL_BIT
        return not (in_transaction and self.cover(header.producer_id, header.base_offset))
