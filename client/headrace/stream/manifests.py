"""Loads a snapshot's manifest, finding out first what its rows' schema is.

The broker needs a schema to apply filters, and a schema comes from all of the snapshot's records.
So a load has up to two requests. The first, the *survey*, has no schema, and its manifest reports:

- for tables, each distinct schema;
- for JSON and msgpack, the shapes of the rows, which the broker has decoded in their own types;
- for Avro and Protobuf, the ids of the writers' schemas, which the trainer then fetches.

The second has the full query. It is left out if it could only give the survey's row counts again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from headrace.connection import feed
from headrace.decoding.blocks import VALUE_TYPES
from headrace.decoding.inference import all_fit, reaches_into_map
from headrace.decoding.registered import schema_decoder
from headrace.decoding.selection import Selection
from headrace.decoding.shapes import Shape, merge_shapes
from headrace.decoding.writers import SchemaDecoder
from headrace.errors import ColumnNotFound, DataError, Error
from headrace.stream.choice import RowChoice
from headrace.stream.functions import FunctionRows
from headrace.stream.layouts import LayoutTracker
from headrace.stream.reader import BlockReader
from headrace.stream.remote import FeedClient
from headrace.stream.source import Layout, Source
from headrace.stream.writer_schemas import WriterSchemas
from headrace.tables.lists import count_tokens
from headrace.tables.numbers import view_of
from headrace.tables.paths import find_path
from headrace.tables.schemas import merge_schemas, read_schema

_SAMPLED_OFFSETS = 1000

_Survey = tuple[feed.Decoding | None, feed.Manifest | None]
"""How to decode a snapshot, and the manifest that this gives without filters, if that is known."""


class ManifestLoader:
    """The loader of one stream's manifests."""

    def __init__(self, remote: FeedClient, reader: BlockReader, choice: RowChoice) -> None:
        self.choice = choice
        self.schema = pa.schema([])
        """The schema of a batch, which is empty until the layout is settled."""
        self.max_run_bytes = feed.MAX_RUN_BYTES
        self._remote = remote
        self._reader = reader
        self._tracker = LayoutTracker(remote.topic, choice)
        self._writers = WriterSchemas(remote, choice)
        self._selection: Selection | None = None

    @property
    def layout(self) -> Layout | None:
        return self._tracker.layout

    def start_over(self, layout: Layout | None) -> None:
        """Adopt a saved layout, or with None have the next snapshot settle one."""
        self._tracker.layout = None
        if layout:
            self._tracker.settle(*layout)

    def layout_after(self, earlier: Layout | None) -> Layout | None:
        """Return the layout of a stream that this one goes on after, if it serves, or else ours."""
        choice = self.choice
        if earlier is None or choice.schema is not None:
            return self.layout
        names = [*(choice.wanted or choice.filtered), *choice.types]
        if not all(find_path(earlier.schema, name) or choice.is_metadata(name) for name in names):
            return self.layout
        return earlier._replace(schema=self._tracker.with_types(earlier.schema))

    def load(self, snapshot: feed.Snapshot, *, is_increment: bool = False) -> Source:
        """Load a snapshot's manifest. With `is_increment`, the layout may widen to fit its rows."""
        choice, request = self.choice, feed.ManifestRequest(snapshot, feed.Query())
        request.max_run_bytes = self.max_run_bytes
        if choice.function:
            return self._load_for_function(snapshot, is_increment)
        decoding, plain = self._survey(request, is_increment)
        if self.layout is None and plain and any(snapshot.ends):
            # With no row to go by, as with `since="now"`, use the topic's latest records.
            with suppress(DataError, ColumnNotFound):
                self._survey(replace(request, latest_offsets=_SAMPLED_OFFSETS), False)
        if plain and self.layout is None:
            return Source.of(snapshot, plain)
        selection = self._select(decoding)
        if plain is None or (selection.query.needs_counting and not _is_empty(plain)):
            plain = self._remote.manifest(replace(request, query=selection.query))
            if selection.query.is_beyond_filters and not plain.knows_subsets:
                raise Error("the broker is too old for split, sample and pack; upgrade it")
        return Source.of(snapshot, plain, selection)

    def row_offsets(self, snapshot: feed.Snapshot, layout: Layout | None) -> dict[int, list[int]]:
        """Read a snapshot in some layout, and return its rows' offsets by partition.

        With `pack`, each token has an entry, which also holds its place in its document.
        """
        metadata: tuple[feed.Metadata, ...] = (
            *(e for e in self.choice.metadata if e != "offset"),
            "offset",
        )
        choice = dataclasses.replace(self.choice, metadata=metadata)
        loader, offsets = ManifestLoader(self._remote, self._reader, choice), defaultdict(list)
        loader.start_over(layout)
        for number, rows in self._reader.read_all(source := loader.load(snapshot)):
            partition, found = source.range(number).partition, view_of(rows["_offset"])
            if tokens := choice.tokens:
                counts = count_tokens(rows[tokens.column], has_eos=tokens.has_eos)
                firsts = (found - snapshot.starts[partition] << 32) - (counts.cumsum() - counts)
                found = np.repeat(firsts, counts) + np.arange(counts.sum())
            offsets[partition].extend(found.tolist())
        return offsets

    def _select(self, decoding: feed.Decoding | None) -> Selection:
        assert self.layout is not None
        choice = self.choice
        is_whole = choice.columns is None and self._tracker.columns == tuple(
            self.layout.schema.names
        )
        query = feed.Query(
            self.layout.schema.serialize().to_pybytes(),
            None if is_whole else self._tracker.columns,
            choice.filters,
            decoding,
            choice.skip_bad,
            choice.metadata,
            self._remote.topic,
            choice.split,
            choice.sample,
            choice.tokens,
        )
        if self._selection is None or self._selection.query != query:
            self._selection = Selection(query)
            self.schema = self._selection.schema
        return self._selection

    def _survey(self, request: feed.ManifestRequest, is_increment: bool) -> _Survey:
        """Settle or widen the layout, if the snapshot has rows."""
        if (format := self.choice.format) is None:
            return None, self._survey_tables(request)
        decoding = feed.Decoding(format, with_headers="headers" in self.choice.metadata)
        if format in ("json", "msgpack"):
            return self._survey_objects(request, decoding, is_increment)
        if format in ("avro", "protobuf"):
            return self._survey_writers(request, decoding, is_increment)
        if self.layout is None:
            self._tracker.settle(
                self._tracker.with_types(pa.schema({"value": VALUE_TYPES[format]}))
            )
        return decoding, None

    def _ask(self, request: feed.ManifestRequest, decoding: feed.Decoding | None) -> feed.Manifest:
        skip_bad = self.choice.skip_bad or bool(request.latest_offsets)
        query = feed.Query(decode=decoding, skip_bad=skip_bad)
        return self._remote.manifest(replace(request, query=query))

    def _survey_tables(self, request: feed.ManifestRequest) -> feed.Manifest | None:
        if self.layout is not None:
            return None
        manifest = self._ask(request, None)
        if schemas := list(map(read_schema, manifest.schemas)):
            self._tracker.settle(merge_schemas(schemas, of=f"topic {self._remote.topic!r}"))
        return manifest

    def _survey_objects(
        self, request: feed.ManifestRequest, decoding: feed.Decoding, is_increment: bool
    ) -> _Survey:
        choice, tracker = self.choice, self._tracker
        if choice.schema is not None:
            if self.layout is None:
                tracker.settle(choice.schema)
            return self._strict(decoding), None
        shape = _shape_of(manifest := self._ask(request, decoding))
        if choice.wanted and (_is_too_wide(manifest) or reaches_into_map(shape, choice.wanted)):
            decoding = replace(decoding, fields=tuple(dict.fromkeys(choice.wanted)))
            shape = _shape_of(manifest := self._ask(request, decoding))
        if not shape.kinds:
            return decoding, manifest
        if self.layout is None:
            tracker.infer(shape)
        elif is_increment:
            tracker.widen(shape)
        assert self.layout is not None
        if all_fit(shape, pa.struct(self.layout.schema)) and not _is_too_wide(manifest):
            return decoding, manifest
        return self._strict(decoding), None

    def _strict(self, decoding: feed.Decoding) -> feed.Decoding:
        """Return the decoding that checks each record against the layout."""
        assert self.layout is not None
        schema = self.layout.schema.serialize().to_pybytes()
        return replace(
            decoding, schema=schema, coerced=tuple(sorted(self.choice.types)), fields=None
        )

    def _survey_writers(
        self, request: feed.ManifestRequest, decoding: feed.Decoding, is_increment: bool
    ) -> _Survey:
        manifest = self._ask(request, decoding)
        assert manifest.report is not None
        if not manifest.report.writers:
            return decoding, manifest
        found = self._writers.oldest_first(manifest.report.writers, needs_one=self.layout is None)
        if self.layout is None:
            decoder = self._decoder(found)
            self._tracker.settle(self._tracker.with_types(decoder.schema), tuple(found))
        for id in found if is_increment else ():
            self._admit(id)
        assert self.layout is not None
        ids = dict.fromkeys([*self.layout.versions, *found])
        writers = tuple(map(self._writers.get, ids))
        return replace(decoding, writers=writers, versions=len(self.layout.versions)), None

    def _decoder(self, ids: Sequence[feed.WriterId]) -> SchemaDecoder:
        assert self.choice.format is not None
        return schema_decoder(self.choice.format, tuple(map(self._writers.get, ids)))

    def _admit(self, id: feed.WriterId) -> None:
        """Report a schema that a following stream meets, and widen the layout if it must."""
        assert self.layout is not None
        tracker, versions = self._tracker, self.layout.versions
        if id in versions:
            return
        try:
            unknown = self._decoder(versions).unknown_fields(self._writers.get(id))
        except DataError as misfit:
            try:
                tracker.promote(self._decoder([*versions, id]).schema, (*versions, id))
            except DataError:  # The broker rejects the records of such a writer.
                tracker.report_version(id, f"cannot read: {misfit}")
                return
            unknown = []
        tracker.report_version(id, "reads into its own columns; any that it lacks get defaults")
        if self.choice.schema is None:
            tracker.report_new(unknown)

    def _load_for_function(self, snapshot: feed.Snapshot, is_increment: bool) -> Source:
        rows = FunctionRows(self._remote, self._reader, self.choice, snapshot)
        if self.layout is None and self.choice.schema is not None:
            self._tracker.settle(self.choice.schema)
        elif self.choice.schema is None and (self.layout is None or is_increment):
            shape, array_types = rows.survey()
            if self.layout is not None:
                self._tracker.widen(shape)
            elif shape.kinds:
                self._tracker.infer(shape, array_types)
        if self.layout is None:
            return rows.unread()
        return rows.selected(self._select(feed.Decoding("bytes")))


def _is_empty(manifest: feed.Manifest) -> bool:
    return not any(blocks.rows for blocks in manifest.partitions)


def _shape_of(manifest: feed.Manifest) -> Shape:
    assert manifest.report is not None
    return merge_shapes(map(Shape.decode, manifest.report.shapes))


def _is_too_wide(manifest: feed.Manifest) -> bool:
    return manifest.report is not None and manifest.report.is_too_wide
