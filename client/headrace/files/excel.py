"""Converts one sheet of an .xlsx workbook to CSV, so that the CSV reader's rules apply to it."""

import csv
import io
import posixpath
import re
import zipfile
from datetime import timedelta
from functools import reduce
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, did_you_mean, importing_extra
from headrace.files.csv_dialect import CsvOptions
from headrace.files.raw import RawFile

_TIME = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_MIDNIGHT = " 00:00:00"
_DAY_ZERO = "1899-12-31 "
"""The date that fastexcel gives to a cell that has only a time of day."""
_NUMERAL = r"^\PL*\pN\PL*([eE]\PL+)?$"
_FORMULA_OR_MERGE = re.compile(rb"[<:](?:f|mergeCell)[\s/>]")
_RANGE = re.compile(r"([A-Z]{1,3})([1-9][0-9]{0,6}):[A-Z]+([1-9][0-9]{0,6})")


class Sheet(NamedTuple):
    """A sheet that has been written to a temporary CSV file."""

    csv: RawFile
    numerals: dict[int, str]
    """By column index, an example of a cell that is stored as text but could parse as a number."""


class MergedRange(NamedTuple):
    """A range of merged cells: its first column and its rows, counted from 0, end exclusive."""

    column: int
    start_row: int
    end_row: int


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in archive.namelist()


def read_sheet(file: RawFile, options: CsvOptions, scratch: Path, notes: list[str]) -> Sheet:
    """Convert the chosen sheet, holding all of it in memory. Raises `DataError`, `MissingExtra`."""
    with importing_extra(f"reading {file.name}", extra="excel", fastexcel="fastexcel"):
        import fastexcel
    with zipfile.ZipFile(file.path) as archive:
        if damaged := archive.testzip():
            raise DataError(f"{file.name} has a wrong checksum in {damaged}; get an undamaged copy")
        try:
            book = fastexcel.read_excel(file.path.read_bytes())
            sheet = _choose(file.name, book, options.sheet)
            merges = _inspect_sheet(file.name, archive, sheet)
            columns, are_text = _cells(book, sheet, file.name, notes)
        except fastexcel.FastExcelError as error:
            raise DataError(f"cannot read {file.name}: {str(error).splitlines()[0]}") from error
    data_row = _first_data_row(list(columns.values()), options)
    numerals = {}
    for place, (cells, is_text) in enumerate(zip(columns.values(), are_text, strict=True)):
        texts = cells[data_row:].filter(is_text[data_row:]).unique()
        found = texts.filter(pc.match_substring_regex(texts, _NUMERAL)).to_pylist()
        if numeral := next((text for text in found if text not in (options.nulls or ())), None):
            numerals[place] = numeral
    if merges and columns:
        _fill_down(columns, [merge for merge in merges if merge.start_row >= data_row])
        notes.append(
            f"took each of {len(merges)} merged cell(s) of {file.name} to be in its first column, "
            "and in every row of data that it spans"
        )
    with NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as copy:
        writer = csv.writer(copy)
        for batch in pa.table({str(n): cells for n, cells in columns.items()}).to_batches(4096):
            writer.writerows(zip(*batch.to_pydict().values(), strict=True))
    return Sheet(RawFile(file.name, Path(copy.name)), numerals)


def _first_data_row(columns: list[pa.Array], options: CsvOptions) -> int:
    """Return the index of the row after the header.

    Titles use only the first column, so the header is the first row with a cell in any other.
    """
    skipped = options.skip_rows or 0
    if options.header is False:
        return skipped
    firsts = (pc.index(c.is_valid(), True, start=skipped).as_py() for c in columns[1:] or columns)
    return 1 + int(min((row for row in firsts if row >= 0), default=skipped))


def _fill_down(columns: dict[int, pa.Array], merges: list[MergedRange]) -> None:
    """Copy each merged cell's value into the rows that it spans, except wholly empty rows."""
    has_cells = np.any([cells.is_valid() for cells in columns.values()], axis=0)
    rows = np.arange(len(has_cells))
    sources = {column: rows.copy() for column in columns.keys() & {m.column for m in merges}}
    for merge in merges:
        if merge.column in sources:
            sources[merge.column][merge.start_row : merge.end_row] = merge.start_row
    for column, source in sources.items():
        cells = columns[column]
        columns[column] = pc.coalesce(cells, cells.take(np.where(has_cells, source, rows)))


def _load(book: Any, sheet: str, **options: Any) -> Any:
    return book.load_sheet(sheet, **{"header_row": None, "skip_rows": 0} | options)


def _choose(name: str, book: Any, sheet: str | None) -> str:
    """Return the sheet that --sheet names, or else the only one that is not empty."""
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


def _cells(
    book: Any, sheet: str, name: str, notes: list[str]
) -> tuple[dict[int, pa.Array], list[pa.Array]]:
    """Return each column as lossless text, by index from A, and masks of the non-numeric cells.

    fastexcel's text has at most nine decimals, so numbers are read again as floats. Text such as
    007 also reads as a float, so a third read, as booleans, finds the true numbers: only numbers
    and booleans convert to that type.
    """
    loaded = _load(book, sheet, dtypes="string")
    places = [column.absolute_index for column in loaded.selected_columns]
    texts, errors = loaded.to_arrow_with_errors()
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
        columns[places[index]] = _with_times(book, sheet, index, exact)
    return columns, [flag.is_null() for flag in flags.columns]


def _with_times(book: Any, sheet: str, index: int, text: pa.Array) -> pa.Array:
    """Restore a column's dates, times of day or durations. fastexcel gives all as datetimes."""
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
    """Format a duration as a spreadsheet shows it, such as 36:00:00."""
    if span is None:
        return None
    hours, rest = divmod(abs(span), timedelta(hours=1))
    return f"{'-' * (span < timedelta())}{hours:02}{str(rest)[1:]}"


def _inspect_sheet(name: str, archive: zipfile.ZipFile, sheet: str) -> list[MergedRange]:
    """Return a sheet's merged ranges. Raises `DataError` if a formula was never calculated.

    fastexcel reports neither, so this function reads the sheet's XML.
    """
    try:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        xml = archive.read(_part(archive, book, sheet))
        # Parsing is slow, and most sheets have no formulas or merged cells.
        if not _FORMULA_OR_MERGE.search(xml):
            return []
        is_stale = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.findall("{*}calcPr"))
        merges = []
        for _, element in ElementTree.iterparse(io.BytesIO(xml)):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and _is_uncalculated(element, is_stale=is_stale):
                raise DataError(
                    f"the formula in cell {element.get('r', '?')} of {name} was never calculated; "
                    "recalculate and save the file in a spreadsheet program, or write values"
                )
            if tag == "mergeCell" and (found := _RANGE.fullmatch(element.get("ref", ""))):
                column = reduce(lambda n, letter: 26 * n + ord(letter) - ord("@"), found[1], 0)
                merges.append(MergedRange(column - 1, int(found[2]) - 1, int(found[3])))
            elif tag == "row":
                element.clear()
        return merges
    except (ElementTree.ParseError, KeyError) as error:
        raise DataError(f"cannot read {name}: {error}; save it again as .xlsx") from error


def _part(archive: zipfile.ZipFile, book: ElementTree.Element, sheet: str) -> str:
    """Return the name of the zip member that holds a sheet's XML."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    entry = {each.get("name"): each for each in book.iterfind("{*}sheets/{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.items()}["id"]
    return posixpath.normpath(posixpath.join("/xl", targets[link])).lstrip("/")


def _is_uncalculated(cell: ElementTree.Element, *, is_stale: bool) -> bool:
    """Return whether a cell is a formula with no stored result.

    openpyxl omits the result. XlsxWriter stores 0 and flags the workbook for recalculation, which
    is `is_stale`.
    """
    if cell.find("{*}f") is None or cell.get("t") == "inlineStr":
        return False
    result = cell.findtext("{*}v")
    if not result:
        return result is None or cell.get("t") != "str"
    return is_stale and result == "0" and cell.get("t", "n") == "n"
