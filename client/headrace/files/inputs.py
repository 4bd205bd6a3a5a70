"""Reads all the files of one load as a sequence of tables with one schema."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from headrace.errors import DataError, InvalidArgument, did_you_mean
from headrace.files.csv_dialect import CsvOptions
from headrace.files.detection import Detector
from headrace.files.input import Input
from headrace.files.raw import reading
from headrace.records.table_record import MAX_RECORD_BYTES
from headrace.tables.blocks import check_column_count, check_columns, empty_batch, encode_block
from headrace.tables.schemas import conform, merge_schemas, select_columns
from headrace.units import MIB, format_size

_TABLE_BYTES = 16 * MIB
_COLUMN_BYTES = 48
"""The bytes that a one-row block needs for each column's padding, offsets and validity bitmap."""


class Inputs:
    """All the inputs of one load. Call `survey` first, then `tables` to read the rows."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: CsvOptions,
        columns: Sequence[str] | None,
        stack: ExitStack,
    ) -> None:
        self._detector = Detector(options, columns, stack)
        self._files = self._detector.open(paths)
        self._options = options
        self._columns = columns
        self.notes = self._detector.notes
        """Messages for the user about what was detected or left out."""
        self._largest_row = (0, "these files")
        self.rows = 0
        self.schema = pa.schema([])

    def survey(self, advance: Callable[[int], None]) -> None:
        """Validate every file, and set `rows` and `schema`. Raises `DataError`.

        `advance` is called with each count of rows checked, for a progress bar.
        """
        for file in self._files:
            with reading(file.name):
                for rows, row_bytes in file.survey():
                    self.rows += rows
                    self._largest_row = max(self._largest_row, (row_bytes, file.name))
                    if row_bytes > MAX_RECORD_BYTES:
                        self.check_block_size(MAX_RECORD_BYTES)
                    advance(rows)
        surveys = (self._detector.csv_types, self._detector.partition_types)
        for survey in surveys:
            survey.decide()
        schema = merge_schemas(map(_schema_of, self._files), of="these files")
        if not len(schema):
            raise DataError("these files have no rows and no columns; check that they are complete")
        for name in self._options.types.keys() - set(schema.names):
            fix = did_you_mean(name, schema.names) or "check the header"
            raise InvalidArgument(f"--type names {name!r}, which no file has; {fix}")
        if self.rows and self._options.date_format and not any(s.uses_date_format for s in surveys):
            raise InvalidArgument(
                f"--date-format {self._options.date_format!r} fits no CSV column"
                f"{surveys[0].date_format_misfit()}; correct it, or leave it out"
            )
        self.schema = (
            select_columns(schema, self._columns, of="this load") if self._columns else schema
        )

    def check_block_size(self, block_bytes: int) -> None:
        """Raise `DataError` unless every row that has been surveyed fits a block."""
        check_column_count(len(self.schema))
        row_bytes, name = self._largest_row
        empty_bytes = encode_block(empty_batch(self.schema)).size
        needed = row_bytes + empty_bytes + _COLUMN_BYTES * len(self.schema)
        if needed > min(block_bytes, MAX_RECORD_BYTES):
            check_columns(self.schema, row_bytes=row_bytes, max_bytes=block_bytes)
            fix = (
                f"give --block-size {-(-needed // MIB)}MiB"
                if needed <= MAX_RECORD_BYTES
                else f"none holds over {format_size(MAX_RECORD_BYTES)}, so split the row"
            )
            raise DataError(
                f"a row of {name} takes {format_size(needed)}, which is more than a block holds; "
                f"{fix}"
            )

    @cached_property
    def digest(self) -> int:
        """A digest of the files' bytes, options and schema. Valid only after `survey`.

        Two loads have the same digest only if they have the same rows in the same order.
        """
        with reading("these files"):
            contents = self._detector.digest()
        how = (self._options, self.rows, [(field.name, str(field.type)) for field in self.schema])
        return _short_digest(contents + ascii(how).encode())

    @cached_property
    def path_digests(self) -> list[int]:
        return [_short_digest(bytes(path.resolve())) for path in self._detector.paths]

    def tables(self) -> Iterator[pa.Table]:
        """Yield the rows in tables of about 16 MiB. Raises `DataError` if their count changed."""
        group: list[pa.RecordBatch] = []
        group_bytes = rows = 0
        for file in self._files:
            with reading(file.name):
                for batch in file.batches():
                    if group_bytes >= _TABLE_BYTES:
                        yield pa.Table.from_batches(group)
                        group, group_bytes = [], 0
                    group.append(conform(batch, self.schema))
                    group_bytes += batch.nbytes
                    rows += batch.num_rows
        if rows != self.rows:
            raise DataError(
                f"these files had {self.rows:,} rows when they were checked, and have {rows:,} "
                "now; load them once they have stopped changing"
            )
        yield pa.Table.from_batches(group, self.schema)


def _schema_of(file: Input) -> pa.Schema:
    with reading(file.name):
        schema = file.schema()
    for name, count in Counter(schema.names).most_common(1):
        if count > 1:
            raise DataError(f"{file.name} has {count} columns named {name!r}; rename them")
    return schema


def _short_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


@contextmanager
def open_inputs(
    paths: Sequence[Path], options: CsvOptions, columns: Sequence[str] | None = None
) -> Iterator[Inputs]:
    """Open a load's files. Temporary copies of them are deleted on exit."""
    with ExitStack() as stack:
        yield Inputs(paths, options, columns, stack)
