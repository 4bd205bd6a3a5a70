"""Reads a snapshot whose records a user's function decodes.

The broker sends each block's values as bytes, and cannot know their rows. So the trainer reads the
whole snapshot before its first batch if it must infer a schema, or count tokens or the
rows that a query and `on_error="skip"` leave. Otherwise it reads nothing ahead.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.blocks import VALUE_TYPES, describe_rejection
from headrace.decoding.conversion import convert_rows
from headrace.decoding.functions import apply_function, take_array_types
from headrace.decoding.metadata import column_name
from headrace.decoding.rows import Parsed
from headrace.decoding.selection import Selection
from headrace.decoding.shapes import Shape, merge_shapes, observe_rows
from headrace.decoding.subsets import RowPlaces
from headrace.errors import DataError
from headrace.stream.choice import RowChoice
from headrace.stream.reader import BlockReader
from headrace.stream.remote import FeedClient
from headrace.stream.source import Source
from headrace.tables.numbers import view_of


class FunctionRows:
    """One snapshot's records as bytes, and the passes over them that precede the first batch."""

    def __init__(
        self, remote: FeedClient, reader: BlockReader, choice: RowChoice, snapshot: feed.Snapshot
    ) -> None:
        self._reader = reader
        self._choice = choice
        self._skipped = Counter[str]()
        metadata: tuple[feed.Metadata, ...] = tuple(dict.fromkeys((*choice.metadata, "offset")))
        query = feed.Query(
            pa.schema({"value": VALUE_TYPES["bytes"]}).serialize().to_pybytes(),
            ("value", *map(column_name, metadata)),
            decode=feed.Decoding("bytes", with_headers="headers" in metadata),
            metadata=metadata,
            topic=remote.topic,
        )
        manifest = remote.manifest(feed.ManifestRequest(snapshot, query))
        self.source = Source.of(snapshot, manifest, Selection(query))

    def _blocks(self) -> Iterator[tuple[int, pa.RecordBatch, feed.BlockRange]]:
        for number, block in self._reader.read_all(self.source):
            yield number, block, self.source.range(number)

    def survey(self) -> tuple[Shape, dict[str, pa.DataType]]:
        """Return the shape of all the rows, and the types of the fields that are NumPy arrays."""
        shape, array_types = Shape(), dict[str, pa.DataType]()
        for _, block, where in self._blocks():
            parsed = _parse(self._choice, block, where)
            seen = observe_rows(take_array_types(parsed.rows, array_types), parsed.place)
            self._skipped += _count_rejections(self._choice, parsed)
            shape = merge_shapes([shape, seen])
        return shape, array_types

    def unread(self) -> Source:
        """Return the source of a snapshot in which the survey found no row."""
        return _counted(self.source, np.zeros_like(self.source.rows), self._skipped, 0)

    def selected(self, selection: Selection) -> Source:
        """Return the source whose blocks are decoded, and then filtered and projected."""
        finish = _Finish(self._choice, selection)
        source = replace(self.source, finish=finish)
        if not (selection.query.needs_counting or self._choice.skip_bad):
            return source
        rows, skipped, decoded_rows = np.zeros_like(source.rows), Counter[str](), 0
        for number, block, where in self._blocks():
            flat, rejected = finish.decode(block, where)
            rows[number], decoded_rows = selection.count(flat), decoded_rows + len(flat)
            skipped += rejected
        return _counted(source, rows, skipped, decoded_rows)


@dataclass(frozen=True)
class _Finish:
    """A `Finish`, which can be pickled if the user's function can."""

    choice: RowChoice
    selection: Selection

    def __call__(self, block: pa.RecordBatch, where: feed.BlockRange) -> pa.RecordBatch:
        return self.selection.filter_and_project(self.decode(block, where)[0])

    def decode(
        self, block: pa.RecordBatch, where: feed.BlockRange
    ) -> tuple[pa.RecordBatch, Counter[str]]:
        """Return a block's rows in flat form, and how many records were skipped."""
        parsed, choice = _parse(self.choice, block, where), self.choice
        values, misfits = convert_rows(parsed.rows, self.selection.stored, coerced=choice.types)
        parsed = parsed.without(misfits)
        if skipped := _count_rejections(choice, parsed):
            block = block.take(np.searchsorted(block["_offset"].to_numpy(), parsed.offsets))
        metadata = [block[name] for name in choice.metadata_columns]
        places = RowPlaces(where.partition, view_of(block["_offset"]))
        return self.selection.flatten(values, metadata, places), skipped


def _parse(choice: RowChoice, block: pa.RecordBatch, where: feed.BlockRange) -> Parsed:
    assert choice.function is not None
    return apply_function(choice.function, block, where.partition)


def _count_rejections(choice: RowChoice, parsed: Parsed) -> Counter[str]:
    if parsed.rejections and not choice.skip_bad:
        cause = describe_rejection(min(parsed.rejections), parsed.partition, "a row")
        raise DataError(f'{cause}; mend the function, or pass on_error="skip"')
    return Counter(each.cause for each in parsed.rejections)


def _counted(source: Source, rows: np.ndarray, skipped: Counter[str], decoded_rows: int) -> Source:
    sizes = source.sizes * rows // np.maximum(source.rows, 1)
    is_all_skipped = bool(skipped and not decoded_rows)
    return replace(source, rows=rows, sizes=sizes, skipped=skipped, is_all_skipped=is_all_skipped)
