"""Detects a CSV file's encoding, delimiter, title lines and header from its first lines.

An ambiguous file is rejected with an error that names the option to give. Nothing is guessed. A
row's *width* is its number of fields.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from headrace.errors import DataError, InvalidArgument

_DELIMITERS = "\t;|,"
"""In order of preference. If another delimiter splits the rows as evenly, commas are data."""
_SAMPLE_ROWS = 200
_EVEN = 0.9
"""The fraction of rows that must have the most common width for them to count as a table."""
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)?")
_UNIT = re.compile(r"[(\[].*[)\]]|[^0-9\s]\S{0,3}(/\S{1,4})?")
_NULL_WORDS = re.compile(r"\W*|n/?a|nan|#n/a|null|none|\\n|-?inf(inity)?", re.IGNORECASE)
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True, kw_only=True)
class CsvOptions:
    """The parsing options of `headrace load`. None means detect it from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    header: bool | None = None
    nulls: Sequence[str] | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    keep_empty_rows: bool = False
    keep_totals: bool = False
    sheet: str | None = None
    orient: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and not re.fullmatch(r"[\t -!#-~]", self.delimiter):
            raise InvalidArgument(f"--delimiter {self.delimiter!r} must be one character, or tab")
        if self.decimal not in (None, ".", ","):
            raise InvalidArgument(f"--decimal {self.decimal!r} must be a point or a comma")
        if self.orient not in (None, "columns", "index"):
            raise InvalidArgument(f"--orient {self.orient!r} must be columns or index")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InvalidArgument(
                f"--encoding {self.encoding!r} is unknown; use one such as cp1252 or utf-16"
            ) from None


class Dialect(NamedTuple):
    """The detected layout of a CSV file."""

    delimiter: str
    names: list[str]
    """The column names, one per field. A field that the header leaves blank has an empty name."""
    data_start: int
    """The byte position of the first data row."""
    title_lines: int
    spaced: bool
    """Whether a space follows each delimiter."""
    has_units: bool
    """Whether a row of units under the header has been skipped."""


class _Row(NamedTuple):
    cells: list[str]
    start_line: int
    end_line: int


def detect_encoding(start: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 encoding that a file's first bytes show, or None for UTF-8."""
    for bom, encoding in _BOMS.items():
        if start.startswith(bom):
            return encoding
    if len(start) >= 4 and start.count(0) * 2 >= len(start) > start.count(0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def not_utf8(name: str) -> DataError:
    return DataError(
        f"{name} is not UTF-8 text; give its encoding, such as --encoding cp1252 for a file from "
        "Windows in a Western language"
    )


def detect_dialect(name: str, sample: bytes, options: CsvOptions) -> Dialect:
    """Detect a file's layout from `sample`, which is whole UTF-8 lines from its start.

    Raises `DataError` if the file is not CSV, or its layout is ambiguous.
    """
    text = sample.decode("utf-8-sig", "surrogateescape")
    # NUL alone does not prove a file binary, since fixed-width exports pad values with it. Reject
    # NUL only in the first line, or together with invalid UTF-8.
    if "\0" in text and re.search("\\A[^\r\n]*\0|[\udc80-\udcff]", text):
        raise DataError(
            f"{name} has NUL bytes, so it is not text; see `headrace load --help` for the formats"
        )
    if text.lstrip().startswith(("<?xml", "<!DOCTYPE")):
        raise DataError(f"{name} is XML or HTML; convert it to CSV or Parquet")
    lines = io.StringIO(text, newline="").readlines()
    skipped, delimiter = options.skip_rows or 0, options.delimiter
    if not skipped and lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        skipped, delimiter = 1, delimiter or hint[1]
    delimiter = delimiter or max(_DELIMITERS, key=lambda d: _evenness(_split(lines, skipped, d)))
    rows = _split(lines, skipped, delimiter)
    if not rows:
        raise DataError(f"{name} has no rows, not even a header")
    width = _usual_width(rows)
    if not options.delimiter:
        plain = _split(lines, skipped, ",")
        may_have_title = not skipped and options.skip_rows is None and options.header is not False
        if width == 1 or (may_have_title and _is_one_column(name, rows, plain, delimiter)):
            delimiter, rows, width = ",", plain, 1
    titles = 0
    if options.skip_rows is None and options.header is not False:
        titles = next((n for n, row in enumerate(rows) if not _is_title(row, width)), 0)
        titles += _is_group_header(rows[titles:])
    first = rows[titles]
    if options.header is False:
        names, data_line = [f"column_{n}" for n in range(len(first.cells))], first.start_line
    else:
        names, data_line = _names(name, first, width, options), first.end_line
    is_detected = options.skip_rows is None and options.header is None
    if has_units := is_detected and _is_units(rows[titles + 1 :]):
        data_line = rows[titles + 1].end_line
    data_start = len("".join(lines[:data_line]).encode("utf-8", "surrogateescape"))
    data_start += len(codecs.BOM_UTF8) * sample.startswith(codecs.BOM_UTF8)
    spaced = width > 1 and all(cell.startswith(" ") for cell in first.cells[1:])
    title_lines = first.start_line if titles else 0
    return Dialect(delimiter, names, data_start, title_lines, spaced, has_units)


def _split(lines: list[str], skipped: int, delimiter: str) -> list[_Row]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[skipped:], delimiter=delimiter)
    rows, line = [], skipped
    for cells in islice(reader, _SAMPLE_ROWS):
        if any(map(str.strip, cells)):
            rows.append(_Row(cells, line, skipped + reader.line_num))
        line = skipped + reader.line_num
    return rows


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _evenness(rows: list[_Row]) -> float:
    """Return the fraction of rows that have the most common width, or 0 if that width is 1."""
    width = _usual_width(rows) if rows else 1
    return sum(len(row.cells) == width for row in rows) / len(rows) if width > 1 else 0


def _is_one_column(name: str, rows: list[_Row], plain: list[_Row], delimiter: str) -> bool:
    """Return whether a first line with no delimiter is a one-column header, and not a title.

    `plain` is the same rows split at commas. Raises `DataError` if the line could be either.
    """
    if len(rows[0].cells) > 1 or any(len(row.cells) > 1 for row in plain):
        return False
    start = next(n for n, row in enumerate(rows) if len(row.cells) > 1)
    header, *body = table = rows[start:]
    has_names = _number_columns(body) - _number_columns([header])
    if rows[0].cells[0].startswith("#") or (has_names and _evenness(table) >= _EVEN):
        return False
    is_prose = delimiter == ";" and all(c.startswith(" ") for row in table for c in row.cells[1:])
    if is_prose or _evenness(table) < _EVEN:
        return True
    # A blank line above the table shows that the first line is a title.
    if header.start_line > rows[start - 1].end_line:
        return False
    raise DataError(
        f"line 1 of {name} has no {delimiter!r}, and the rows below it have; give --delimiter , if "
        f"it is the header of one column, or --skip-rows {header.start_line} if it is a title"
    )


def _is_title(row: _Row, width: int) -> bool:
    if len(row.cells) != width:
        return len(row.cells) == 1 or row.cells[0].startswith("#")
    # A spreadsheet pads a title to the table's width with empty cells.
    return width > 2 and not any(map(str.strip, row.cells[1:]))


def _number_columns(rows: list[_Row]) -> set[int]:
    """Return the indices of the columns whose non-empty cells in these rows are all numbers."""
    columns = zip(*(row.cells for row in rows), strict=False)
    filled = ([cell.strip() for cell in cells if cell.strip()] for cells in columns)
    return {n for n, cells in enumerate(filled) if cells and all(map(_NUMBER.fullmatch, cells))}


def _is_group_header(rows: list[_Row]) -> bool:
    """Return whether the first row only labels groups of columns, as merged cells do."""
    if len(rows) < 3 or len(rows[0].cells) != len(rows[1].cells):
        return False
    groups, names = ([cell.strip() for cell in row.cells] for row in rows[:2])
    if not (groups[0] or names[0]):
        names = names[1:]  # pandas leaves its index unnamed.
    are_names = not any(_NUMBER.fullmatch(n) or _NULL_WORDS.fullmatch(n) for n in names)
    is_sparse = 2 * groups.count("") >= len(groups) > 2
    return is_sparse and are_names and bool(_number_columns(rows[2:]))


def _is_units(rows: list[_Row]) -> bool:
    """Return whether the first row holds only units, such as kg, above columns of numbers."""
    if len(rows) < 3:
        return False
    units = {n: cell.strip() for n, cell in enumerate(rows[0].cells) if cell.strip()}
    return (
        1 < len(units) < len(rows[0].cells)
        and not (len(words := set(units.values())) == 1 and min(words).isalpha())  # Such as TBD.
        and units.keys() <= _number_columns(rows[1:])
        and all(map(_UNIT.fullmatch, units.values()))
        and any(re.search("[$€£¥%]", u) or not _NULL_WORDS.fullmatch(u) for u in units.values())
    )


def _names(name: str, row: _Row, width: int, options: CsvOptions) -> list[str]:
    """Return the column names in a header row. Raises `DataError` if it is not a valid header."""
    names = [cell.strip() for cell in row.cells]
    where = f"line {row.start_line + 1} of {name}"
    if any("\udc80" <= character <= "\udcff" for character in "".join(names)):
        raise not_utf8(name)
    if len(names) != width:
        raise DataError(
            f"{where} should be the header, but has {len(names)} field(s) where most rows have "
            f"{width}; mend it, or give --skip-rows or --delimiter"
        )
    if options.header is None and 2 * sum(bool(_NUMBER.fullmatch(n)) for n in names) > len(names):
        raise DataError(f"{where} is mostly numbers; say which it is with --header or --no-header")
    for repeated, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise DataError(f"{where} names {repeated!r} twice; rename one, or give --no-header")
    return names
