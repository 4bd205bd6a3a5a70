"""Applies a query to a block: decodes its bytes, filters its rows and projects its columns.

The broker uses this code to count rows for a manifest and to trim the tables that it copies. A
trainer uses it on the blocks that it receives whole. Sharing the code keeps their results equal.
"""

import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.rows import decode_rows, records_in
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, empty_batch
from headrace.tables.failures import as_data_error
from headrace.tables.filters import decode_filters, to_expression
from headrace.tables.schemas import conform, read_schema

_CANNOT_FILTER = "the filters cannot be applied to a table"


class Selection:
    """A `feed.Query`, validated and compiled for use on many blocks."""

    def __init__(self, query: feed.Query) -> None:
        """Raises `InvalidArgument` if the filters do not fit the schema."""
        self._query = query
        self._read = self.schema = read_schema(query.schema)
        self._names = frozenset(self._read.names)
        try:
            if query.columns is not None:
                fields = [self._read.field(name) for name in query.columns]
                self.schema = pa.schema(fields, self._read.metadata)
            self.filters = decode_filters(query.filters)
            self._expression = to_expression(self.filters) if self.filters else None
            if self._expression is not None:
                pa.Table.from_batches([empty_batch(self._read)]).filter(self._expression)
        except InvalidArgument:
            raise
        except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
            cause = str(error).partition("\n")[0]
            filtered = {condition.column for each in query.filters for condition in each}
            types = "".join(f"; {f.name!r} is {f.type}" for f in self._read if f.name in filtered)
            raise InvalidArgument(
                f"cannot apply the filters ({cause}{types}); compare each column with values of "
                "its type"
            ) from None

    def decode(self, data: pa.Buffer, block: feed.BlockRange) -> pa.RecordBatch:
        """Return a block's rows, unfiltered except for skipped bad records. Raises `DataError`."""
        if (codec := self._query.decode) is None:
            return conform(decode_block(data, self._names), self._read)
        records = records_in(memoryview(data).cast("B"), block)
        return decode_rows(
            records, codec, self._read, partition=block.partition, skip_bad=self._query.skip_bad
        )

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
