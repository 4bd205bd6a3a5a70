"""A CSV file as input. It is read twice: once for its types, and once for its values."""

import re
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.errors import DataError
from headrace.files.csv_dialect import CsvOptions, detect_dialect, not_utf8
from headrace.files.csv_types import TypeSurvey
from headrace.files.raw import RawFile
from headrace.units import MIB, format_size

_CHUNK_BYTES = 4 * MIB
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)


class CsvFile:
    def __init__(
        self, file: RawFile, options: CsvOptions, types: TypeSurvey, notes: list[str]
    ) -> None:
        sample = file.head(MIB)
        if len(sample) == MIB:
            sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1] or sample
        self.name = file.name
        self._file = file
        self._dialect = detect_dialect(file.name, sample, options)
        self._has_rows = len(sample) > self._dialect.data_start or len(file.head(MIB)) > len(sample)
        self._names = [name or f"column_{n}" for n, name in enumerate(self._dialect.names)]
        self._unused = {self._names[n] for n, name in enumerate(self._dialect.names) if not name}
        """Columns with no name and, so far, no value: what a trailing delimiter leaves."""
        self._keep_empty_rows = options.keep_empty_rows
        self._types = types
        self._notes = notes
        if lines := self._dialect.title_lines:
            notes.append(
                f"took {lines} line(s) above the header of {self.name} for a title (--skip-rows)"
            )

    def survey(self) -> Iterator[int]:
        self._types.begin_file(self._names, self._dialect.delimiter)
        empty_rows, last_cell = 0, None
        for cells in self._read():
            last_cell = cells.columns[-1][-1].as_py() if cells.num_rows else last_cell
            rows = self._without_empty_rows(cells)
            empty_rows += cells.num_rows - rows.num_rows
            for name, values in zip(self._names, rows.columns, strict=True):
                if self._types.observe(name, values, self.name):
                    self._unused.discard(name)
            yield rows.num_rows
        # The parser lets the end of the file close a quote, and with it swallow any number of rows.
        if re.search("[\r\n]", last_cell or "") and not self._file.tail().rstrip().endswith(b'"'):
            raise self._unclosed_quote()
        if empty_rows:
            self._notes.append(
                f"left out {empty_rows} empty row(s) of {self.name} (--keep-empty-rows)"
            )

    def schema(self) -> pa.Schema:
        used = [name for name in self._names if name not in self._unused]
        return pa.schema([(name, self._types.type_of(name)) for name in used])

    def batches(self) -> Iterator[pa.RecordBatch]:
        schema = self.schema()
        for rows in map(self._without_empty_rows, self._read()):
            cells = {name: rows[name] for name in schema.names}
            if self._dialect.spaced:
                cells = {name: pc.utf8_ltrim(values, " ") for name, values in cells.items()}
            arrays = [self._types.convert(name, values) for name, values in cells.items()]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _without_empty_rows(self, cells: pa.RecordBatch) -> pa.RecordBatch:
        if self._keep_empty_rows or not all(column.null_count for column in cells.columns):
            return cells
        return cells.filter(reduce(pc.or_, (column.is_valid() for column in cells.columns)))

    def _read(self) -> Iterator[pa.RecordBatch]:
        """Yield the cells as text. One that is empty and unquoted is null."""
        if not self._has_rows:
            return
        read = pyarrow.csv.ReadOptions(
            column_names=self._names, block_size=_CHUNK_BYTES, use_threads=False
        )
        # With one column, a blank line is how a missing value is written.
        parse = pyarrow.csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" \t\x1a") else "skip",
            ignore_empty_lines=len(self._names) > 1,
        )
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(self._names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        source = self._file.open()
        source.read(self._dialect.data_start)
        try:
            yield from pyarrow.csv.open_csv(source, read, parse, convert)
        except pa.ArrowInvalid as error:
            if "Empty CSV file" not in str(error):
                raise self._explain(str(error)) from error

    def _explain(self, error: str) -> DataError:
        if "UTF8" in error:
            return not_utf8(self.name)
        if "straddl" in error:
            return self._unclosed_quote()
        if ragged := _RAGGED.search(error):
            row, expected, found, text = ragged.groups()
            return DataError(
                f"data row {row} of {self.name} has {found} field(s), not {expected}: {text!r}; "
                "mend or remove it, or give --delimiter"
            )
        return DataError(f"cannot read {self.name}: {error}")

    def _unclosed_quote(self) -> DataError:
        return DataError(
            f"{self.name} has a quote that is never closed, or a row of more than "
            f"{format_size(_CHUNK_BYTES)}; mend it, or convert the file to Parquet"
        )
