"""`Source`: a snapshot's list of blocks, and how to turn each of them into a stream's rows."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.connection import feed
from headrace.decoding.selection import Selection
from headrace.errors import DataError
from headrace.stream.plan import Ints

Group = dict[feed.BlockRange, int]
"""The blocks of one request, and how many rows the query keeps of each."""


class Layout(NamedTuple):
    """The fields that a stream reads. It is settled by the first snapshot that has rows."""

    schema: pa.Schema
    versions: tuple[feed.WriterId, ...] = ()
    """For Avro and Protobuf, the schema versions that `schema` comes from, oldest first."""


@dataclass(frozen=True)
class Source:
    """A snapshot's manifest as NumPy arrays, with one entry per block, by partition and offset."""

    snapshot: feed.Snapshot
    ranges: Ints
    """Each block's partition, start offset and end offset."""
    rows: Ints
    """How many of each block's rows the query keeps."""
    sizes: Ints
    """The approximate size of those rows, in bytes."""
    skipped: Counter[str]
    """How many records were left out, by cause."""
    is_all_skipped: bool
    """Whether records were left out, and no other has a row, filtered or not."""
    selection: Selection | None = None
    """The query that blocks are read with, or None if there is no layout yet."""
    finish: Callable[[pa.RecordBatch, feed.BlockRange], pa.RecordBatch] | None = None
    """With a user's function to decode, the step that applies it to a block of bytes."""

    @classmethod
    def of(
        cls, snapshot: feed.Snapshot, manifest: feed.Manifest, selection: Selection | None = None
    ) -> "Source":
        starts, ends, rows, sizes = (
            np.frombuffer(b"".join(getattr(blocks, name) for blocks in manifest.partitions), "<i8")
            for name in ("starts", "ends", "rows", "sizes")
        )
        counts = [len(blocks.rows) // rows.itemsize for blocks in manifest.partitions]
        ranges = np.column_stack([np.repeat(np.arange(len(counts)), counts), starts, ends])
        report = manifest.report
        skipped = +Counter(report.rejected if report else {"not a table": manifest.non_tables})
        has_rows = report.rows if report else len(rows)
        return cls(
            snapshot, ranges, rows, sizes, skipped, bool(skipped and not has_rows), selection
        )

    def describe_skipped(self) -> str:
        causes = "; ".join(f"{count:,} {cause}" for cause, count in self.skipped.most_common())
        return f"{self.skipped.total():,} record(s) ({causes})"

    def require_some(self, topic: str) -> None:
        """Raise `DataError` if every record was skipped, which would pass for an empty topic."""
        if self.is_all_skipped:
            raise DataError(
                f"every record of topic {topic!r} was skipped: {self.describe_skipped()}; read it "
                'without on_error="skip" to see the first'
            )

    @cached_property
    def digest(self) -> int:
        """A checksum of the blocks' offsets and row counts.

        Only compaction can change a snapshot's digest, and only while the snapshot is not held.
        """
        return zlib.crc32(self.rows.tobytes(), zlib.crc32(self.ranges.tobytes()))

    @cached_property
    def row_bytes(self) -> NDArray[np.float64]:
        return self.sizes / np.maximum(self.rows, 1)

    def range(self, block: int) -> feed.BlockRange:
        return feed.BlockRange(*self.ranges[block].tolist())

    def group(self, blocks: Iterable[int]) -> Group:
        return {self.range(block): int(self.rows[block]) for block in blocks}
