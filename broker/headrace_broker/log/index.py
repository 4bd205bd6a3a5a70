"""What is known of a segment without reading it. All of it can be rebuilt by a scan."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.formats.batch import Header
from headrace.units import KIB
from headrace_broker.log.validation import Table

INTERVAL_BYTES = 32 * KIB
NO_TIMESTAMP = -1


@dataclass(slots=True)
class Summary:
    """The part that is always in memory."""

    end_offset: int
    size_bytes: int = 0
    max_timestamp: int = NO_TIMESTAMP


class Mark(NamedTuple):
    """A place to start reading."""

    offset: int
    position: int
    end_position: int
    """Where the next mark is. Every batch starts less than `INTERVAL_BYTES` after its mark."""


class Tables(NamedTuple):
    """One column per fact, one row per table record."""

    offsets: "array[int]"
    rows: "array[int]"
    sizes: "array[int]"
    schema_ids: "array[int]"
    statistics: list[bytes]

    @classmethod
    def empty(cls) -> "Tables":
        return cls(array("q"), array("q"), array("q"), array("q"), [])

    def between(self, start_offset: int, end_offset: int) -> "Tables":
        start, end = bisect_left(self.offsets, start_offset), bisect_left(self.offsets, end_offset)
        return Tables._make(column[start:end] for column in self)

    def extend(self, columns: Iterable[Sequence[Any]]) -> None:
        """Add whole columns, in the order of the fields."""
        column: Any
        for column, values in zip(self, columns, strict=True):
            column.extend(values)


class Index:
    """Sparse marks by offset and by time, and every table record."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.tables = Tables.empty()
        self._offsets = array("q")
        self._positions = array("q")
        self._earlier = array("q")
        """Per mark, the greatest timestamp before it."""
        self._next_mark_at = 0

    @property
    def columns(self) -> Sequence["array[int]"]:
        return (self._offsets, self._positions, self._earlier, *self.tables[:-1])

    def add(self, header: Header, tables: Sequence[Table], begins_run: bool) -> None:
        """Note the segment's next batch. Its own base offset is not consulted."""
        summary = self.summary
        offset, position = summary.end_offset, summary.size_bytes
        if begins_run or position >= self._next_mark_at:
            self._offsets.append(offset)
            self._positions.append(position)
            self._earlier.append(summary.max_timestamp)
            self._next_mark_at = position + INTERVAL_BYTES
        if tables:
            deltas, *facts = zip(*tables, strict=True)
            self.tables.extend([[offset + delta for delta in deltas], *facts])
        summary.end_offset = offset + header.last_offset_delta + 1
        summary.size_bytes = position + header.size_bytes
        if header.max_timestamp > summary.max_timestamp:
            summary.max_timestamp = header.max_timestamp

    def by_offset(self, offset: int) -> Mark:
        return self._mark(bisect_right(self._offsets, offset) - 1)

    def last_boundary(self, position: int) -> int:
        """Return the last place, at or before `position`, where one mark's batches end."""
        if position >= self.summary.size_bytes:
            return self.summary.size_bytes
        return self._positions[bisect_right(self._positions, position) - 1]

    def by_time(self, timestamp: int) -> Mark:
        """Return the mark of the first batch that reaches `timestamp`, or else the last mark."""
        return self._mark(max(bisect_left(self._earlier, timestamp) - 1, 0))

    def _mark(self, number: int) -> Mark:
        last = number + 1 == len(self._positions)
        end_position = self.summary.size_bytes if last else self._positions[number + 1]
        return Mark(self._offsets[number], self._positions[number], end_position)
