"""A query at work: from a block's bytes to the rows and columns that are wanted.

The broker counts and cuts with this, and a trainer does the same to what it was given whole, so
the two always agree.
"""

import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.rows import decode_rows, records_in
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, no_rows
from headrace.tables.failures import as_data_error
from headrace.tables.filters import decode_filters, to_expression
from headrace.tables.schemas import conform, read_schema

_CANNOT_FILTER = "the filters cannot be applied to a table"


class Selection:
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
                pa.Table.from_batches([no_rows(self._read)]).filter(self._expression)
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
        """Return all of a block's good rows. Raises `DataError`."""
        if (codec := self._query.decode) is None:
            return conform(decode_block(data, self._names), self._read)
        records = records_in(memoryview(data).cast("B"), block)
        return decode_rows(
            records, codec, self._read, partition=block.partition, skip_bad=self._query.skip_bad
        )

    def count(self, rows: pa.RecordBatch) -> int:
        if self._expression is not None:
            tested = {name for conjunction in self.filters for name, _, _ in conjunction}
            with as_data_error(_CANNOT_FILTER):
                rows = self._filter(rows.select(list(tested)))
        return len(rows)

    def cut(self, rows: pa.RecordBatch, *, count: int | None = None) -> pa.RecordBatch:
        """`count` is how many of the rows pass, if that is known."""
        if self._expression is not None and count != rows.num_rows:
            with as_data_error(_CANNOT_FILTER):
                kept = self._filter(rows).to_batches()
                rows = pa.concat_batches(kept) if kept else rows.slice(0, 0)
        return conform(rows, self.schema)

    def _filter(self, rows: pa.RecordBatch) -> pa.Table:
        return pa.Table.from_batches([rows]).filter(self._expression)
