"""A segment's in-memory indexes: by offset, by time, and of its table records.

A *table record* is a record whose value is an Arrow IPC stream. Indexing each one lets the broker
tell trainers the row counts and sizes without reading the log. A scan can rebuild every index.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Final, NamedTuple

from headrace.records.batch import CONTROL_BIT, LENGTH_EXCLUDES, TRANSACTIONAL_BIT, Header
from headrace.units import KIB
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.log.validation import TableRecordInfo

INTERVAL_BYTES: Final = 32 * KIB


class IndexEntry(NamedTuple):
    """An entry of the sparse index: a batch boundary at which a read can start."""

    offset: int
    position: int
    end_offset: int
    end_position: int
    """Where the next entry is, or the segment ends. Every batch starts less than `INTERVAL_BYTES`
    after its entry."""


class TableIndex(NamedTuple):
    """The index of table records, as parallel columns with one row for each record."""

    offsets: "array[int]"
    producer_ids: "array[int]"
    """The transaction's producer, or -1 for a record outside a transaction."""
    rows: "array[int]"
    sizes: "array[int]"
    schema_ids: "array[int]"
    statistics: list[bytes]

    @classmethod
    def empty(cls) -> "TableIndex":
        return cls(array("q"), array("q"), array("q"), array("q"), array("q"), [])

    def between(self, start_offset: int, end_offset: int) -> "TableIndex":
        start, end = bisect_left(self.offsets, start_offset), bisect_left(self.offsets, end_offset)
        return TableIndex._make(column[start:end] for column in self)

    def where(self, wanted: Sequence[bool]) -> "TableIndex":
        found = TableIndex.empty()
        found.extend(list(compress(column, wanted)) for column in self)
        return found

    def extend(self, columns: Iterable[Sequence[Any]]) -> None:
        """Add whole columns, in the order of the fields."""
        column: Any
        for column, values in zip(self, columns, strict=True):
            column.extend(values)


class SegmentIndex:
    """A segment's sparse offset and time index, and its dense index of table records."""

    def __init__(self, summary: SegmentSummary) -> None:
        self.summary = summary
        self.tables = TableIndex.empty()
        self._offsets = array("q")
        self._positions = array("q")
        self._max_timestamps_before = array("q")
        """For each entry, the greatest timestamp of the batches before it."""
        self._next_entry_at = 0

    @property
    def columns(self) -> Sequence["array[int]"]:
        return (self._offsets, self._positions, self._max_timestamps_before, *self.tables[:-1])

    def add(
        self, header: Header, epoch: int, tables: Sequence[TableRecordInfo], begins_run: bool
    ) -> None:
        """Index the segment's next batch.

        The header's base offset and leader epoch are ignored, since it may have been parsed before
        the broker assigned them. `begins_run` says that the batch is the first in a hot block. Such
        a batch always gets an entry, because a read never spans two blocks.
        """
        summary = self.summary
        offset, position = summary.end_offset, summary.size_bytes
        if not summary.epochs or summary.epochs[-1][0] != epoch:
            summary.epochs.append((epoch, offset))
        if begins_run or position >= self._next_entry_at:
            self._add_entry()
        _, length, _, _, _, attributes, last_delta, _, newest, _, _, _, count = header
        span = last_delta + 1
        if attributes & TRANSACTIONAL_BIT or count != span:
            summary.irregular = True
            count *= not attributes & CONTROL_BIT
        if tables:
            deltas, *details = zip(*tables, strict=True)
            producers = [header.producer_id if attributes & TRANSACTIONAL_BIT else -1] * len(tables)
            self.tables.extend([[offset + delta for delta in deltas], producers, *details])
            count -= len(tables)
        summary.plain_records += count
        summary.end_offset = offset + span
        summary.size_bytes = position + length + LENGTH_EXCLUDES
        if newest > summary.max_timestamp:
            summary.max_timestamp = newest

    def add_damage(self, size_bytes: int, end_offset: int) -> None:
        """Index unreadable bytes. Their offsets count as records, so no reader silently skips
        them."""
        summary = self.summary
        self._add_entry()
        self._next_entry_at = 0
        summary.damaged = True
        summary.plain_records += end_offset - summary.end_offset
        summary.end_offset = end_offset
        summary.size_bytes += size_bytes

    def _add_entry(self) -> None:
        summary = self.summary
        self._offsets.append(summary.end_offset)
        self._positions.append(summary.size_bytes)
        self._max_timestamps_before.append(summary.max_timestamp)
        self._next_entry_at = summary.size_bytes + INTERVAL_BYTES

    def by_offset(self, offset: int) -> IndexEntry:
        return self._entry(bisect_right(self._offsets, offset) - 1)

    def last_boundary(self, position: int) -> int:
        """Return the last entry's position at or before `position`, or the end if it is reached."""
        if position >= self.summary.size_bytes:
            return self.summary.size_bytes
        return self._positions[bisect_right(self._positions, position) - 1]

    def by_time(self, timestamp: int) -> IndexEntry:
        """Return the entry for the first batch that reaches `timestamp`, or else the last entry."""
        return self._entry(max(bisect_left(self._max_timestamps_before, timestamp) - 1, 0))

    def timestamp_at(self, offset: int) -> int | None:
        """Return a record's timestamp, if it has an entry to itself and is the newest so far."""
        number = bisect_right(self._offsets, offset) - 1
        entry, before = self._entry(number), self._max_timestamps_before
        after = before[number + 1] if number + 1 < len(before) else self.summary.max_timestamp
        return after if entry.end_offset - entry.offset == 1 and after > before[number] else None

    def _entry(self, number: int) -> IndexEntry:
        offsets, positions, summary = self._offsets, self._positions, self.summary
        if number + 1 == len(positions):
            return IndexEntry(
                offsets[number], positions[number], summary.end_offset, summary.size_bytes
            )
        return IndexEntry(
            offsets[number], positions[number], offsets[number + 1], positions[number + 1]
        )
