"""Applies a query to a block: reads its bytes, filters its rows and projects its columns.

The broker uses this code to count rows for a manifest and to trim the blocks that it copies. A
trainer uses it on the blocks that it maps whole. Sharing the code keeps their results equal.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.connection import feed
from headrace.decoding.blocks import read_decoded
from headrace.decoding.conversion import convert_array, field_of
from headrace.decoding.metadata import metadata_columns, metadata_fields
from headrace.decoding.subsets import RowPlaces, Subset, subset_columns
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, decode_run, empty_batch
from headrace.tables.failures import as_data_error
from headrace.tables.filters import decode_filters, to_expression
from headrace.tables.lists import count_tokens, is_variable_list
from headrace.tables.numbers import arrow_of, view_of
from headrace.tables.paths import find_path
from headrace.tables.schemas import conform, read_schema

_CANNOT_FILTER = "the filters cannot be applied to a table"
_IN_SUBSET = pa.field("\0in subset", pa.bool_())
_NUMBER = pa.field("\0number", pa.int64())


class Selection:
    """A `feed.Query`, validated and compiled for use on many blocks.

    A block is first given a *flat* form, with a column for every name that the query uses: the
    query's schema, then its metadata, and then the nested fields that dotted names reach. With a
    split or a sample, a last column says which rows those keep.
    """

    def __init__(self, query: feed.Query) -> None:
        """Raises `InvalidArgument` if the query does not fit its schema."""
        self.query = query
        self.stored = read_schema(query.schema)
        """The fields that are read from a block."""
        self._names = frozenset(self.stored.names)
        filtered = [condition.column for each in query.filters for condition in each]
        used = (*(query.columns or ()), *filtered, *subset_columns(query.split, query.sample))
        self._deciding = {*filtered, *([_IN_SUBSET.name] if query.split or query.sample else [])}
        """The flat columns that say whether a row is kept."""
        metadata = metadata_fields(query.metadata)
        self._plain = plain = pa.schema([*self.stored, *metadata])
        self._paths = {
            name: path for name in used if (path := find_path(plain, name)) and path.steps
        }
        nested = [pa.field(name, path.type) for name, path in self._paths.items()]
        self._flat = pa.schema([*plain, *nested], self.stored.metadata)
        self.schema = self.stored
        try:
            if query.columns is not None:
                fields = [self._flat.field(name) for name in query.columns]
                self.schema = pa.schema(fields, self.stored.metadata)
            self._subset = Subset(query, self._flat) if query.split or query.sample else None
            if query.tokens:
                _check_tokens(self.schema.field(query.tokens.column))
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
            places = RowPlaces(block.partition, view_of(records.field("offset")))
            return self.flatten(values, self._metadata(records, block), places)
        table = conform(decode_block(data, self._names), self.stored)
        return self._flat_tables(table, [len(table)], block, record)

    def decode_run(
        self, values: Sequence[bytes], block: feed.BlockRange, records: pa.StructArray | None
    ) -> pa.RecordBatch:
        """As `decode`, for the tables at all of a block's offsets. See `blocks.decode_run`."""
        return self._flat_tables(*decode_run(values, self.stored), block, records)

    def _flat_tables(
        self,
        tables: pa.RecordBatch,
        rows: Sequence[int],
        block: feed.BlockRange,
        records: pa.StructArray | None,
    ) -> pa.RecordBatch:
        if len(self._flat) == len(self.stored) and not self._subset:
            return tables
        numbers = np.arange(len(rows))
        places = RowPlaces(block.partition, block.start_offset + numbers, np.array(rows))
        with as_data_error("a table cannot be given its metadata and nested columns"):
            repeated = None if records is None else records.take(np.repeat(numbers, rows))
            return self._with_derived(tables.columns, self._metadata(repeated, block), places)

    def flatten(
        self, values: pa.StructArray, metadata: Sequence[pa.Array], places: RowPlaces
    ) -> pa.RecordBatch:
        """Return decoded records' rows in flat form, widening their types to the query's."""
        columns = []
        for field in self.stored:
            with as_data_error(f"field {field.name!r} cannot be read as {field.type}"):
                columns.append(convert_array(field_of(values, field.name), field.type))
        return self._with_derived(columns, metadata, places)

    def _metadata(self, records: pa.StructArray | None, block: feed.BlockRange) -> list[pa.Array]:
        query = self.query
        if records is None:
            return []
        return metadata_columns(
            records, query.metadata, topic=query.topic, partition=block.partition
        )

    def _with_derived(
        self, columns: Sequence[pa.Array], metadata: Sequence[pa.Array], places: RowPlaces
    ) -> pa.RecordBatch:
        index_of, plain = self._plain.get_field_index, [*columns, *metadata]
        nested = [path.follow(plain[index_of(path.column)]) for path in self._paths.values()]
        flat = pa.RecordBatch.from_arrays([*plain, *nested], schema=self._flat)
        if self._subset is None:
            return flat
        with as_data_error("the split or the sample cannot be applied to a table"):
            bits = np.packbits(self._subset.keeps(flat, places), bitorder="little")
        kept = pa.Array.from_buffers(pa.bool_(), len(flat), [None, pa.py_buffer(bits)])
        return flat.append_column(_IN_SUBSET, kept)

    def count(self, rows: pa.RecordBatch) -> int:
        """Return what a manifest lists for flat rows: how many the query keeps, or their tokens."""
        tokens = self.query.tokens
        if not (self.filters or tokens):
            return int(rows[_IN_SUBSET.name].true_count if self._subset else rows.num_rows)
        names = self._deciding | {tokens.column} if tokens else self._deciding
        return self.size_of(self._filter(rows.select(list(names))))

    def kept_numbers(self, rows: pa.RecordBatch) -> NDArray[np.int64]:
        """Return the numbers of the flat rows that the query keeps."""
        numbered = rows.append_column(_NUMBER, arrow_of(np.arange(rows.num_rows)))
        return view_of(self._filter(numbered.select([*self._deciding, _NUMBER.name]))[_NUMBER.name])

    def size_of(self, kept: pa.RecordBatch) -> int:
        """As `count`, for rows that have been filtered."""
        if tokens := self.query.tokens:
            return int(count_tokens(kept[tokens.column], has_eos=tokens.has_eos).sum())
        return int(kept.num_rows)

    def filter_and_project(
        self, rows: pa.RecordBatch, *, count: int | None = None
    ) -> pa.RecordBatch:
        """Filter flat rows and project them onto the selected columns.

        `count` is their `count`, if known. When all rows pass, the filter is not evaluated.
        """
        if self.query.drops_rows and (count != rows.num_rows or self.query.tokens):
            rows = self._filter(rows)
        return conform(rows, self.schema)

    def _filter(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        with as_data_error(_CANNOT_FILTER):
            if self._subset:
                rows = rows.filter(rows[_IN_SUBSET.name])
            if self._expression is None:
                return rows
            kept = pa.Table.from_batches([rows]).filter(self._expression).to_batches()
            if len(kept) == 1:
                return kept[0]
            return pa.concat_batches(kept) if kept else rows.slice(0, 0)


def _check_tokens(field: pa.Field) -> None:
    kind = field.type
    is_list = is_variable_list(kind) or pa.types.is_fixed_size_list(kind)
    if not (is_list and (pa.types.is_integer(kind.value_type) or kind.value_type == pa.null())):
        raise InvalidArgument(f"pack needs lists of whole numbers, and {field.name!r} is {kind}")
