"""Applies a query to a block: reads its bytes, filters its rows and projects its columns.

The broker uses this code to count rows for a manifest and to trim the blocks that it copies. A
trainer uses it on the blocks that it maps whole. Sharing the code keeps their results equal.
"""

from collections.abc import Sequence

import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.blocks import read_decoded
from headrace.decoding.conversion import convert_array, field_of
from headrace.decoding.metadata import metadata_columns, metadata_fields
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, empty_batch
from headrace.tables.failures import as_data_error
from headrace.tables.filters import decode_filters, to_expression
from headrace.tables.paths import find_path
from headrace.tables.schemas import conform, read_schema

_CANNOT_FILTER = "the filters cannot be applied to a table"


class Selection:
    """A `feed.Query`, validated and compiled for use on many blocks.

    A block is first given a *flat* form, with a column for every name that the query uses: the
    query's schema, then its metadata, and then the nested fields that dotted names reach.
    """

    def __init__(self, query: feed.Query) -> None:
        """Raises `InvalidArgument` if the filters do not fit the schema."""
        self.query = query
        self.stored = read_schema(query.schema)
        """The fields that are read from a block."""
        self._names = frozenset(self.stored.names)
        filtered = [condition.column for each in query.filters for condition in each]
        metadata = metadata_fields(query.metadata)
        self._plain = plain = pa.schema([*self.stored, *metadata])
        self._paths = {
            name: path
            for name in (*(query.columns or ()), *filtered)
            if (path := find_path(plain, name)) and path.steps
        }
        nested = [pa.field(name, path.type) for name, path in self._paths.items()]
        self._flat = pa.schema([*plain, *nested], self.stored.metadata)
        self.schema = self.stored
        try:
            if query.columns is not None:
                fields = [self._flat.field(name) for name in query.columns]
                self.schema = pa.schema(fields, self.stored.metadata)
            self.filters = decode_filters(query.filters)
            self._expression = to_expression(self.filters) if self.filters else None
            if self._expression is not None:
                pa.Table.from_batches([empty_batch(self._flat)]).filter(self._expression)
        except InvalidArgument:
            raise
        except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
            cause = str(error).partition("\n")[0]
            types = "".join(f"; {f.name!r} is {f.type}" for f in self._flat if f.name in filtered)
            raise InvalidArgument(
                f"cannot apply the filters ({cause}{types}); compare each column with values of "
                "its type"
            ) from None

    def decode(
        self, data: pa.Buffer, block: feed.BlockRange, record: pa.StructArray | None = None
    ) -> pa.RecordBatch:
        """Return the rows of a table or a decoded block, in flat form. Raises `DataError`.

        If the query wants a table's metadata, `record` has it, as one row of `metadata_of`.
        """
        if self.query.decode:
            values, records = read_decoded(data)
            return self.flatten(values, self._metadata(records, block))
        table = conform(decode_block(data, self._names), self.stored)
        if len(self._flat) == len(self.stored):
            return table
        with as_data_error("a table cannot be given its metadata and nested columns"):
            repeated = None if record is None else record.take(pa.repeat(0, len(table)))
            return self._with_nested(table.columns, self._metadata(repeated, block))

    def flatten(self, values: pa.StructArray, metadata: Sequence[pa.Array]) -> pa.RecordBatch:
        """Return decoded records' rows in flat form, widening their types to the query's."""
        columns = []
        for field in self.stored:
            with as_data_error(f"field {field.name!r} cannot be read as {field.type}"):
                columns.append(convert_array(field_of(values, field.name), field.type))
        return self._with_nested(columns, metadata)

    def _metadata(self, records: pa.StructArray | None, block: feed.BlockRange) -> list[pa.Array]:
        query = self.query
        if records is None:
            return []
        return metadata_columns(
            records, query.metadata, topic=query.topic, partition=block.partition
        )

    def _with_nested(
        self, columns: Sequence[pa.Array], metadata: Sequence[pa.Array]
    ) -> pa.RecordBatch:
        index_of, plain = self._plain.get_field_index, [*columns, *metadata]
        nested = [path.follow(plain[index_of(path.column)]) for path in self._paths.values()]
        return pa.RecordBatch.from_arrays([*plain, *nested], schema=self._flat)

    def count(self, rows: pa.RecordBatch) -> int:
        """Return how many rows pass the filters."""
        if self._expression is not None:
            tested = {name for conjunction in self.filters for name, _, _ in conjunction}
            with as_data_error(_CANNOT_FILTER):
                rows = self._filter(rows.select(list(tested)))
        return len(rows)

    def filter_and_project(
        self, rows: pa.RecordBatch, *, count: int | None = None
    ) -> pa.RecordBatch:
        """Filter rows and project them onto the selected columns.

        `count` is how many rows pass, if known. When all of them do, the filter is not evaluated.
        """
        if self._expression is not None and count != rows.num_rows:
            with as_data_error(_CANNOT_FILTER):
                kept = self._filter(rows).to_batches()
                rows = pa.concat_batches(kept) if kept else rows.slice(0, 0)
        return conform(rows, self.schema)

    def _filter(self, rows: pa.RecordBatch) -> pa.Table:
        return pa.Table.from_batches([rows]).filter(self._expression)
