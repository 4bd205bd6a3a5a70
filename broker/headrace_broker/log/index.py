"""What is known of a segment without reading it. All of it can be rebuilt by a scan."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from headrace.records.batch import CONTROL_BIT, LENGTH_EXCLUDES, TRANSACTIONAL_BIT, Header
from headrace.units import KIB
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.config import NEVER
from headrace_broker.log.validation import TableRecordInfo

INTERVAL_BYTES = 32 * KIB
NO_TIMESTAMP = -1


@dataclass(slots=True)
class SegmentSummary:
    """The part that is always in memory."""

    end_offset: int
    size_bytes: int = 0
    max_timestamp: int = NO_TIMESTAMP
    plain_records: int = 0
    """Those that are neither tables nor markers."""
    irregular: bool = False
    """Whether it has transactions or was compacted, so that not every offset is a record."""
    clean_offset: int = 0
    """Compaction has mapped the keys below this."""
    horizon_ms: int = NEVER
    """When its first tombstone may go."""
    damaged: bool = False
    """Whether this was learnt by a scan that met damage, and so may lack a marker."""
    aborted: list[Aborted] = field(default_factory=list)
    """The transactions whose markers are here."""
    epochs: list[tuple[int, int]] = field(default_factory=list)
    """Each leader epoch that has a batch here, and the offset of its first."""


class IndexEntry(NamedTuple):
    """A place to start reading."""

    offset: int
    position: int
    end_offset: int
    end_position: int
    """Where the next mark is. Every batch starts less than `INTERVAL_BYTES` after its mark."""


class TableIndex(NamedTuple):
    """One column per fact, one row per table record."""

    offsets: "array[int]"
    producer_ids: "array[int]"
    """-1 outside a transaction."""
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
    """Sparse marks by offset and by time, and every table record."""

    def __init__(self, summary: SegmentSummary) -> None:
        self.summary = summary
        self.tables = TableIndex.empty()
        self._offsets = array("q")
        self._positions = array("q")
        self._earlier = array("q")
        """Per mark, the greatest timestamp before it."""
        self._next_mark_at = 0

    @property
    def columns(self) -> Sequence["array[int]"]:
        return (self._offsets, self._positions, self._earlier, *self.tables[:-1])

    def add(
        self, header: Header, epoch: int, tables: Sequence[TableRecordInfo], begins_run: bool
    ) -> None:
        """Note the segment's next batch. Its header may date from before it was stamped."""
        summary = self.summary
        offset, position = summary.end_offset, summary.size_bytes
        if not summary.epochs or summary.epochs[-1][0] != epoch:
            summary.epochs.append((epoch, offset))
        if begins_run or position >= self._next_mark_at:
            self._add_mark()
        _, length, _, _, _, attributes, last_delta, _, newest, _, _, _, count = header
        span = last_delta + 1
        if attributes & TRANSACTIONAL_BIT or count != span:
            summary.irregular = True
            count *= not attributes & CONTROL_BIT
        if tables:
            deltas, *facts = zip(*tables, strict=True)
            producers = [header.producer_id if attributes & TRANSACTIONAL_BIT else -1] * len(tables)
            self.tables.extend([[offset + delta for delta in deltas], producers, *facts])
            count -= len(tables)
        summary.plain_records += count
        summary.end_offset = offset + span
        summary.size_bytes = position + length + LENGTH_EXCLUDES
        if newest > summary.max_timestamp:
            summary.max_timestamp = newest

    def add_damage(self, size_bytes: int, end_offset: int) -> None:
        """Note bytes that cannot be read. They count as records, so that no reader skips them."""
        summary = self.summary
        self._add_mark()
        self._next_mark_at = 0
        summary.damaged = True
        summary.plain_records += end_offset - summary.end_offset
        summary.end_offset = end_offset
        summary.size_bytes += size_bytes

    def _add_mark(self) -> None:
        summary = self.summary
        self._offsets.append(summary.end_offset)
        self._positions.append(summary.size_bytes)
        self._earlier.append(summary.max_timestamp)
        self._next_mark_at = summary.size_bytes + INTERVAL_BYTES

    def by_offset(self, offset: int) -> IndexEntry:
        return self._mark(bisect_right(self._offsets, offset) - 1)

    def last_boundary(self, position: int) -> int:
        """Return the last place, at or before `position`, where one mark's batches end."""
        if position >= self.summary.size_bytes:
            return self.summary.size_bytes
        return self._positions[bisect_right(self._positions, position) - 1]

    def by_time(self, timestamp: int) -> IndexEntry:
        """Return the mark of the first batch that reaches `timestamp`, or else the last mark."""
        return self._mark(max(bisect_left(self._earlier, timestamp) - 1, 0))

    def _mark(self, number: int) -> IndexEntry:
        offsets, positions, summary = self._offsets, self._positions, self.summary
        if number + 1 == len(positions):
            return IndexEntry(
                offsets[number], positions[number], summary.end_offset, summary.size_bytes
            )
        return IndexEntry(
            offsets[number], positions[number], offsets[number + 1], positions[number + 1]
        )
