"""A sheet of an .xlsx workbook, written out as CSV so that it is read by the same rules."""

import csv
import zipfile
from datetime import timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, did_you_mean, missing_extra
from headrace.files.raw import RawFile

_TIME = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_MIDNIGHT = " 00:00:00"
_DAY_ZERO = "1899-12-31 "
"""The date that a time of day comes with."""


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in archive.namelist()


def sheet_as_csv(file: RawFile, sheet: str | None, scratch: Path, notes: list[str]) -> RawFile:
    """The sheet is held in memory. Raises `DataError` or `MissingExtra`."""
    try:
        import fastexcel
    except ImportError:
        raise missing_extra(f"reading {file.name}", package="fastexcel", extra="excel") from None
    with zipfile.ZipFile(file.path) as archive:
        if damaged := archive.testzip():
            raise DataError(f"{file.name} has a wrong checksum in {damaged}; get an undamaged copy")
    try:
        book = fastexcel.read_excel(file.path.read_bytes())
        columns = _cells(book, _choose(file.name, book, sheet), file.name, notes)
    except fastexcel.FastExcelError as error:
        raise DataError(f"cannot read {file.name}: {str(error).splitlines()[0]}") from error
    with NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as copy:
        writer = csv.writer(copy)
        for batch in pa.table(columns).to_batches(4096):
            writer.writerows(zip(*batch.to_pydict().values(), strict=True))
    return RawFile(file.name, Path(copy.name))


def _load(book: Any, sheet: str, **options: Any) -> Any:
    return book.load_sheet(sheet, **{"header_row": None, "skip_rows": 0} | options)


def _choose(name: str, book: Any, sheet: str | None) -> str:
    names: list[str] = book.sheet_names
    if sheet is None:
        if len(names) > 1:
            names = [each for each in names if _load(book, each, dtypes="string").width] or names[
                :1
            ]
        if len(names) == 1:
            return names[0]
        listed = ", ".join(map(repr, names))
        raise DataError(f"{name} has the sheets {listed}; choose one with --sheet")
    if sheet not in names:
        fix = did_you_mean(sheet, names) or f"its sheets are {', '.join(map(repr, names))}"
        raise DataError(f"{name} has no sheet {sheet!r}; {fix}")
    return sheet


def _cells(book: Any, sheet: str, name: str, notes: list[str]) -> dict[str, pa.Array]:
    """Return every cell as text that loses nothing.

    fastexcel's own text has nine decimals at most, so the numbers are read again as floats. Text
    such as 007 reads as a float too, but only numbers and booleans read as booleans.
    """
    texts, errors = _load(book, sheet, dtypes="string").to_arrow_with_errors()
    if errors:
        notes.append(f"took {len(errors.errors)} error cell(s) of {name}, such as #N/A, for null")
    floats, flags = (_load(book, sheet, dtypes=kind).to_arrow() for kind in ("float", "boolean"))
    columns = {}
    for index, key in enumerate(texts.schema.names):
        text = texts[key]
        is_word = pc.is_in(text, pa.array(["true", "false"]))
        numbers = pc.if_else(pc.and_not(flags[key].is_valid(), is_word), floats[key], None)
        is_whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))
        exact = pc.coalesce(pc.if_else(is_whole, text, numbers.cast(pa.string())), text)
        columns[key] = _with_times(book, sheet, index, exact)
    return columns


def _with_times(book: Any, sheet: str, index: int, text: pa.Array) -> pa.Array:
    """fastexcel gives dates, times of day and durations all as a date and a time."""
    is_time = pc.match_substring_regex(text, _TIME).fill_null(False)
    times = text.filter(is_time)
    if not len(times):
        return text
    if pc.all(pc.starts_with(times, _DAY_ZERO)).as_py():
        return pc.if_else(is_time, pc.utf8_slice_codeunits(text, len(_DAY_ZERO)), text)
    if pc.min(times).as_py() < "1930":
        first = pc.index(is_time, True).as_py()
        sample = _load(book, sheet, use_columns=[index], skip_rows=first, n_rows=1).to_arrow()
        if pa.types.is_duration(sample.schema[0].type):
            spans = _load(book, sheet, use_columns=[index], dtypes="duration").to_arrow().column(0)
            return pc.if_else(is_time, pa.array(map(_hours, spans.to_pylist()), pa.string()), text)
    if pc.all(pc.ends_with(times, _MIDNIGHT)).as_py():
        return pc.if_else(is_time, pc.utf8_slice_codeunits(text, 0, 10), text)
    return text


def _hours(span: timedelta | None) -> str | None:
    """Write a duration as a spreadsheet shows it, such as 36:00:00."""
    if span is None:
        return None
    hours, rest = divmod(abs(span), timedelta(hours=1))
    return f"{'-' * (span < timedelta())}{hours:02}{str(rest)[1:]}"
