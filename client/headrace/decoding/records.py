"""The records of one block as columns of positions, so that no Python loop visits each record."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.connection.feed import BlockRange
from headrace.records.batch import LOG_APPEND_TIME_BIT, records_of, split_batches
from headrace.records.kernel import locate_fields

Ints = NDArray[np.int64]
"""An array of int64. One of *spans* has two columns: a position, and a size that is -1 for null."""


class Rejection(NamedTuple):
    """Why a record gives no row."""

    offset: int
    cause: str
    """A short phrase that many records can share, by which they are counted."""
    detail: str = ""


@dataclass(frozen=True)
class Records:
    """Some records of one partition, in order of offset."""

    partition: int
    data: bytes
    """The encoded records, which `keys`, `values` and `headers` point into."""
    offsets: Ints
    timestamps: Ints
    keys: Ints
    values: Ints
    headers: Ints
    """For each header, its record's offset and the spans of its name and its value."""

    @classmethod
    def of(cls, batches: bytes | memoryview, block: BlockRange) -> Self:
        """Return the records of some Kafka batches that lie within a block's offsets."""
        found = list(split_batches(memoryview(batches)))
        # Copy each batch's records at once, since a decompressed view keeps 256 MiB reserved.
        data = b"".join(bytes(records_of(*each)) for each in found)
        located, located_headers = locate_fields(memoryview(data))
        table = np.frombuffer(located, np.int64).reshape(-1, 6)
        headers = np.frombuffer(located_headers, np.int64).reshape(-1, 5)

        per_batch = [
            (h.base_offset, h.base_timestamp, h.max_timestamp, h.attributes & LOG_APPEND_TIME_BIT)
            for h, _ in found
        ]
        counts = [header.record_count for header, _ in found]
        base_offsets, base_times, append_times, is_appended = np.repeat(
            np.array(per_batch, np.int64).reshape(-1, 4), counts, axis=0
        ).T
        offsets = base_offsets + table[:, 0]
        timestamps = np.where(is_appended, append_times, base_times + table[:, 1])
        headers[:, 0] = offsets[headers[:, 0]]
        every = cls(
            block.partition, data, offsets, timestamps, table[:, 2:4], table[:, 4:], headers
        )
        return every.where((block.start_offset <= offsets) & (offsets < block.end_offset))

    def __len__(self) -> int:
        return len(self.offsets)

    def where(self, is_kept: NDArray[np.bool_]) -> Self:
        if is_kept.all():
            return self
        offsets = self.offsets[is_kept]
        return replace(
            self,
            offsets=offsets,
            timestamps=self.timestamps[is_kept],
            keys=self.keys[is_kept],
            values=self.values[is_kept],
            headers=self.headers[np.isin(self.headers[:, 0], offsets)],
        )

    def without(self, rejections: Iterable[Rejection]) -> Self:
        offsets = [each.offset for each in rejections]
        return self.where(~np.isin(self.offsets, offsets)) if offsets else self

    def as_bytes(self, spans: Ints) -> list[bytes]:
        """Return the bytes of spans that are not null."""
        data, starts = self.data, spans[:, 0]
        bounds = zip(starts.tolist(), (starts + spans[:, 1]).tolist(), strict=True)
        return [data[start:end] for start, end in bounds]

    def as_array(self, spans: Ints) -> pa.LargeBinaryArray:
        """Return the bytes of spans, which must be in order of position."""
        # Make an array over all of `data` whose odd items are the spans, and take those.
        bounds = np.zeros(2 * len(spans) + 1, np.int64)
        bounds[1::2], bounds[2::2] = spans[:, 0], spans[:, 0] + np.maximum(spans[:, 1], 0)
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        pieces = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        return pieces.take(pa.array(np.arange(1, len(pieces), 2), mask=spans[:, 1] < 0))

    def header_values(self, name: bytes) -> Ints:
        """Return the span of each record's last header of a name, which is null if it has none."""
        candidates = self.headers[self.headers[:, 2] == len(name)]
        names = self.bytes_at(candidates[:, 1], len(name))
        named = candidates[(names == np.frombuffer(name, np.uint8)).all(axis=1)]
        spans = np.full((len(self), 2), -1)
        spans[np.searchsorted(self.offsets, named[:, 0])] = named[:, 3:]
        return spans

    def bytes_at(self, positions: Ints, count: int) -> NDArray[np.uint8]:
        """Return a matrix with the `count` bytes from each position."""
        indexes = positions[:, None] + np.arange(count)
        return np.frombuffer(self.data, np.uint8).take(indexes, mode="clip")


def place_of(partition: int, offset: int) -> str:
    return f"partition {partition}, offset {offset}"
