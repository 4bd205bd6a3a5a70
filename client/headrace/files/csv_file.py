"""Reads CSV files for a load, in two passes: one to infer the types, one to convert the values."""

import re
from collections.abc import Iterator, Mapping
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.errors import DataError
from headrace.files.csv_dialect import CsvOptions, detect_dialect, not_utf8
from headrace.files.csv_rows import whole_rows
from headrace.files.csv_totals import is_total
from headrace.files.csv_types import TypeInference
from headrace.files.input import Columns, RowCount, batch_of, tally_batch
from headrace.files.raw import RawFile
from headrace.units import MIB

_SAMPLE_BYTES = MIB
_MIN_SAMPLE_LINES = 8
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)


class CsvFile:
    """An `Input` for a CSV file. Its column types come from the load's shared `TypeInference`."""

    def __init__(
        self,
        file: RawFile,
        options: CsvOptions,
        columns: Columns,
        types: TypeInference,
        notes: list[str],
        numerals: Mapping[int, str] | None = None,
    ) -> None:
        """Detect the file's dialect.

        `numerals` is for a file converted from a spreadsheet. It maps a column's index to a cell
        that looks like a number but was stored as text. Such a column is not inferred as numeric.
        """
        self._numerals = numerals or {}
        self.name = file.name
        self._file = file
        self._dialect = detect_dialect(file.name, _sample(file), options)
        self._names = [name or f"column_{n}" for n, name in enumerate(self._dialect.names)]
        self._unused = {self._names[n] for n, name in enumerate(self._dialect.names) if not name}
        """Unnamed columns with no value so far, such as a trailing delimiter leaves. Not loaded."""
        self._options = options
        self._columns = columns
        self._types = types
        self._notes = notes
        self._empty_rows = 0
        self._has_total: bool | None = False if options.keep_totals else None
        if lines := self._dialect.title_lines:
            notes.append(
                f"took {lines} line(s) above the header of {self.name} for a title (--skip-rows)"
            )
        if self._dialect.has_units:
            notes.append(f"took the row under the header of {self.name} for units (--header)")

    def survey(self) -> Iterator[RowCount]:
        self._types.begin_file(self._names, self._dialect.delimiter, self._options.decimal)
        for place, numeral in self._numerals.items():
            self._types.forbid_numbers(self._names[place], f"{self.name} has {numeral!r} as text")
        for rows in self._rows():
            for name, values in zip(self._names, rows.columns, strict=True):
                if self._types.observe(name, values, self.name):
                    self._unused.discard(name)
            yield tally_batch(rows, self._columns)
        if self._empty_rows:
            self._notes.append(
                f"left out {self._empty_rows} empty row(s) of {self.name} (--keep-empty-rows)"
            )
        if self._has_total:
            self._notes.append(f"left out the row of totals of {self.name} (--keep-totals)")

    def schema(self) -> pa.Schema:
        used = [name for name in self._names if name not in self._unused]
        return pa.schema([(name, self._types.type_of(name)) for name in used])

    def batches(self) -> Iterator[pa.RecordBatch]:
        names = self.schema().names
        for rows in self._rows():
            yield batch_of(rows.num_rows, {n: self._types.convert(n, rows[n]) for n in names})

    def _rows(self) -> Iterator[pa.RecordBatch]:
        """Yield the data rows, without a final row of totals.

        Each batch is held back until the next arrives, so that the last can be checked for totals.
        """
        held = None
        for rows in self._filled_rows():
            if held is not None:
                yield held
            held = rows
        if held is not None:
            if self._has_total is None:
                self._has_total = is_total(held[-1:], self._filled_rows)
            yield held[:-1] if self._has_total else held

    def _filled_rows(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows, dropping and counting the all-empty ones unless --keep-empty-rows."""
        self._empty_rows = 0
        for cells in self._read():
            rows = cells
            if not self._options.keep_empty_rows and all(c.null_count for c in cells.columns):
                rows = cells.filter(reduce(pc.or_, (c.is_valid() for c in cells.columns)))
            self._empty_rows += cells.num_rows - rows.num_rows
            if rows.num_rows:
                yield rows

    def _read(self) -> Iterator[pa.RecordBatch]:
        """Yield all cells as text. An empty, unquoted cell is null."""
        # In a file of one column, a blank line is a missing value and must be kept.
        parse = pyarrow.csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" \t\x1a\0") else "skip",
            ignore_empty_lines=len(self._names) > 1,
        )
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(self._names, pa.string()),
            null_values=["", " "] if self._dialect.spaced else [""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        earlier_rows = 0
        with self._file.open() as source:
            source.read(self._dialect.data_start)
            for text in whole_rows(self.name, source, self._dialect.delimiter):
                read = pyarrow.csv.ReadOptions(
                    column_names=self._names, block_size=len(text) + 1, use_threads=False
                )
                # Copy into pyarrow's memory: its reader thread would need the GIL to release
                # `text`.
                copy = pa.allocate_buffer(len(text))
                memoryview(copy).cast("B")[:] = text
                try:
                    table = pyarrow.csv.read_csv(pa.BufferReader(copy), read, parse, convert)
                except pa.ArrowInvalid as error:
                    if "Empty CSV file" in str(error):
                        continue
                    raise self._explain(str(error), earlier_rows) from error
                earlier_rows += table.num_rows
                for cells in table.to_batches():
                    if self._dialect.spaced:
                        trimmed = [pc.utf8_ltrim(values, " ") for values in cells.columns]
                        cells = pa.record_batch(trimmed, self._names)
                    yield cells

    def _explain(self, error: str, earlier_rows: int) -> DataError:
        if "UTF8" in error:
            return not_utf8(self.name)
        if ragged := _RAGGED.search(error):
            row, expected, found, text = ragged.groups()
            return DataError(
                f"data row {earlier_rows + int(row)} of {self.name} has {found} field(s), not "
                f"{expected}: {text!r}; mend or remove it, or give --delimiter"
            )
        return DataError(f"cannot read {self.name}: {error}")


def _sample(file: RawFile) -> bytes:
    """Return whole lines from the start of a file: 1 MiB, or up to 16 MiB if lines are long."""
    size_bytes = _SAMPLE_BYTES
    while len(sample := file.head(size_bytes)) == size_bytes:
        lines = max(sample.count(b"\n"), sample.count(b"\r"))
        if lines >= _MIN_SAMPLE_LINES or size_bytes >= 16 * _SAMPLE_BYTES:
            return sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1] or sample
        size_bytes *= 4
    return sample
