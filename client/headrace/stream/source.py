"""Loads a snapshot's manifest (its list of blocks), and determines the stream's schema and
query."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.connection import feed
from headrace.decoding.rows import infer_schema, records_in
from headrace.errors import DataError, InvalidArgument
from headrace.stream.plan import Ints
from headrace.stream.reader import BlockReader, Group
from headrace.stream.remote import FeedClient
from headrace.tables.filters import encode_filters
from headrace.tables.schemas import merge_schemas, read_schema, select_columns

_SAMPLED_PARTITIONS = 8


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
    bad_records: int

    @classmethod
    def of(cls, snapshot: feed.Snapshot, manifest: feed.Manifest) -> "Source":
        starts, ends, rows, sizes = (
            np.frombuffer(b"".join(getattr(blocks, name) for blocks in manifest.partitions), "<i8")
            for name in ("starts", "ends", "rows", "sizes")
        )
        counts = [len(blocks.rows) // rows.itemsize for blocks in manifest.partitions]
        ranges = np.column_stack([np.repeat(np.arange(len(counts)), counts), starts, ends])
        return cls(snapshot, ranges, rows, sizes, manifest.bad_records)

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


class ManifestLoader:
    """The loader of a stream's manifests. The first non-empty one fixes the schema for the rest."""

    def __init__(
        self,
        remote: FeedClient,
        *,
        columns: Sequence[str] | None,
        filters: Any,
        decode: Any,
        schema: pa.Schema | None,
        on_error: str,
    ) -> None:
        if decode not in (None, "json", "msgpack"):
            raise InvalidArgument(f"decode is {decode!r}; use json or msgpack, or None for tables")
        if on_error not in ("raise", "skip"):
            raise InvalidArgument(f"on_error is {on_error!r}; use raise or skip")
        if decode is None and schema is not None:
            raise InvalidArgument("schema is for use with decode; tables have their own")
        if columns is not None and (
            isinstance(columns, str)
            or not hasattr(columns, "__len__")
            or not 0 < len(columns) == len({*columns})
        ):
            raise InvalidArgument(f"columns is {columns!r}; give a list of distinct names, or None")
        if not isinstance(schema, pa.Schema | None):
            raise InvalidArgument(f"schema is a {type(schema).__name__}; give a pyarrow.Schema")
        self.asked = feed.Query(
            filters=encode_filters(filters), decode=decode, skip_bad=on_error == "skip"
        )
        """The query as the user gave it, without a schema."""
        self.query: feed.Query | None = None
        """The full query, or None until the schema is known."""
        self._remote = remote
        self._columns = None if columns is None else tuple(columns)
        self._schema = schema

    def load(self, snapshot: feed.Snapshot, reader: BlockReader) -> Source:
        """Load a snapshot's manifest.

        The broker needs a schema to apply filters. So until the schema is known, this loads an
        unfiltered manifest to find it, and then a second one if the query can leave rows out.
        """
        if self.query is None:
            decode = self.asked.decode
            # Records that are not tables can be skipped at once. JSON and msgpack rows can be
            # judged bad only against a schema.
            skips_non_tables = self.asked.skip_bad and not decode
            manifest = self._remote.manifest(
                snapshot, feed.Query(decode=decode, skip_bad=skips_non_tables)
            )
            plain = Source.of(snapshot, manifest)
            if not len(plain.rows):
                return plain
            if not self.asked.decode:
                schema = merge_schemas(
                    map(read_schema, manifest.schemas), of=f"topic {self._remote.topic!r}"
                )
            else:
                schema = self._schema or self._infer_schema(plain, reader, self.asked.decode)
            self.settle(schema, reader)
            if not (self.asked.filters or self.asked.skip_bad):
                return plain
        return Source.of(snapshot, self._remote.manifest(snapshot, self.query or self.asked))

    def _infer_schema(self, source: Source, reader: BlockReader, codec: str) -> pa.Schema:
        """Infer a schema from the oldest and the newest block of the first few partitions."""
        partitions = source.ranges[:, 0]
        blocks = {
            int(block)
            for partition in np.unique(partitions)[:_SAMPLED_PARTITIONS]
            for block in np.flatnonzero(partitions == partition)[[0, -1]]
        }
        ranges = [source.range(block) for block in sorted(blocks)]
        found = zip(ranges, reader.read_raw(source.snapshot, ranges, self.asked), strict=True)
        records = [
            r for block, data in found for r in records_in(memoryview(data).cast("B"), block)
        ]
        if not len(schema := infer_schema(records, codec)):
            raise DataError(
                f"the record at partition {ranges[0].partition}, offset {ranges[0].start_offset} "
                f"is not a {codec} row, nor are those after it; decode them otherwise, or not "
                "at all if they are tables"
            )
        return schema

    def settle(self, schema: pa.Schema, reader: BlockReader) -> None:
        """Fix the query's schema to the selected and filtered columns, and give it to the
        reader."""
        filtered = [condition.column for each in self.asked.filters for condition in each]
        wanted = self._columns or tuple(schema.names)
        needed = select_columns(
            schema, list(dict.fromkeys([*wanted, *filtered])), of=f"topic {self._remote.topic!r}"
        )
        self.query = replace(
            self.asked, schema=needed.serialize().to_pybytes(), columns=self._columns
        )
        reader.select(self.query)
