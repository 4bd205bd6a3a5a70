"""Parses rows from JSON Lines, an array of objects, or the output of pandas' `to_json`."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TextIO, cast

from headrace.decoding.rows import Row, parse_json
from headrace.errors import DataError
from headrace.files.csv_dialect import not_utf8
from headrace.files.raw import RawFile
from headrace.units import MIB

_CHUNK_CHARACTERS = 4 * MIB
_FRAME_ROWS = 16_384
_SPACE = re.compile(r"[ \t\r\n]*")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT")
_SPLIT_KEYS = {"columns", "index", "data"}
_NOT_LINES = re.compile(r"\[|\{[^\r\n]*+(?<=[{\[,:])[\r\n]")
"""Matches the start of an array, or of an object that continues past its first line."""
_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


class Chunk(NamedTuple):
    """Some rows of a file, and their numbers as lines, objects or rows of it."""

    file: str
    unit: str
    numbers: Sequence[int]
    rows: list[Row]

    def locate(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]} of {self.file}"


def read_chunks(file: RawFile, orient: str | None) -> Iterator[Chunk]:
    """Yield a file's rows in chunks. Raises `DataError`.

    The file is streamed, unless it is one object (such as a DataFrame), which is held in memory.
    """
    with file.open() as source, io.TextIOWrapper(source, "utf-8-sig") as text:
        start = file.head(4096).decode("utf-8-sig", "ignore").lstrip()
        is_lines = not _NOT_LINES.match(re.sub(r"[ \t]", "", start))
        try:
            chunks = _lines(file.name, text) if is_lines else _Values(file.name, text).chunks()
            first = list(islice((chunk for chunk in chunks if chunk.rows), 2))
            if len(first) == 1 and len(first[0].rows) == 1 and not start.startswith("["):
                yield from _document(file.name, first[0].rows[0], orient)
            else:
                yield from chain(first, chunks)
        except UnicodeDecodeError:
            raise not_utf8(file.name) from None


def _lines(name: str, text: TextIO) -> Iterator[Chunk]:
    first = 1
    while lines := text.readlines(_CHUNK_CHARACTERS):
        stripped = (line.removeprefix("\ufeff").strip() for line in lines)
        rows = {n: _parse_line(name, n, line) for n, line in enumerate(stripped, first) if line}
        yield Chunk(name, "line", list(rows), list(rows.values()))
        first += len(lines)


def _parse_line(name: str, number: int, line: str) -> Row:
    try:
        row = parse_json(line)
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise DataError(
            f"line {number} of {name} is not a JSON object; write one object per line, and "
            f"nothing else (it is {line[:60]!r})"
        )
    return row


class _Values:
    """A streaming parser for objects that are not one per line: array items, or pretty-printed."""

    def __init__(self, name: str, text: TextIO) -> None:
        self._name = name
        self._text = text
        self._window = ""
        self._position = 0
        self._earlier_lines = 0
        self._refills = 0
        self._decoder = json.JSONDecoder()

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for _, group in groupby(self._objects(), key=lambda _: self._refills):
            rows = list(group)
            yield Chunk(self._name, "object", range(first, first + len(rows)), rows)
            first += len(rows)

    def _objects(self) -> Iterator[Row]:
        while self._peek():
            if not self._take("["):
                yield self._object()
            elif not self._take("]"):
                yield self._object()
                while self._take(","):
                    yield self._object()
                if not self._take("]"):
                    raise self._refusal("Expecting ',' or ']'", self._position)

    def _object(self) -> Row:
        if self._peek() != "{":
            raise self._refusal("Expecting an object", self._position)
        while True:
            try:
                row, self._position = self._decoder.raw_decode(self._window, self._position)
                return cast(Row, row)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._refill()):
                    raise self._refusal(error.msg.removesuffix(" at"), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(str(error), self._position) from None

    def _peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end of the file."""
        while True:
            self._position += len(_SPACE.match(self._window, self._position)[0])  # type: ignore[index]
            if self._position < len(self._window) or not self._refill():
                return self._window[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _refill(self) -> bool:
        """Read more text into the window, and return False at the end of the file.

        An incomplete object is parsed again from its start, so the unparsed text at least doubles
        each time to keep the total work linear.
        """
        left = self._window[self._position :]
        if more := self._text.read(max(len(left), _CHUNK_CHARACTERS)):
            self._earlier_lines += self._window.count("\n", 0, self._position)
            self._window, self._position = left + more, 0
            self._refills += 1
        return bool(more)

    def _refusal(self, cause: str, position: int) -> DataError:
        line = self._earlier_lines + self._window.count("\n", 0, position) + 1
        found = self._window[position : position + 30]
        return DataError(
            f"line {line} of {self._name} is not valid as JSON objects ({cause}, at "
            f"{repr(found) if found else 'the end'}); mend it"
        )


def _document(name: str, document: Row, orient: str | None) -> Iterator[Chunk]:
    """Yield the rows of a file that is one object: a DataFrame's, or else the object itself."""
    rows, first = iter(_frame_rows(name, document, orient)), 1
    while chunk := list(islice(rows, _FRAME_ROWS)):
        yield Chunk(name, "row", range(first, first + len(chunk)), chunk)
        first += len(chunk)


def _frame_rows(name: str, document: Row, orient: str | None) -> Iterable[Row]:
    """Return a DataFrame's rows, in pandas' table, split, columns or index `orient`.

    Any other object is returned as a single row.
    """
    match document:
        case {"schema": {"fields": list()}, "data": list(rows)} if len(document) == 2:
            if all(isinstance(row, dict) for row in rows):
                return rows
        case {"columns": list(names), "data": list(rows)} if document.keys() <= _SPLIT_KEYS:
            names, labels = list(map(str, names)), document.get("index", [*range(len(rows))])
            is_even = all(isinstance(row, list) and len(row) == len(set(names)) for row in rows)
            if is_even and isinstance(labels, list) and len(labels) == len(rows):
                return _indexed(labels, names, rows)
    parts = list(document.values())
    if not (parts and all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts)):
        return [document]
    outer, inner = list(document), list(parts[0])
    if not orient and _LINES_NAME.search(name) and not (_counts(outer) or _counts(inner)):
        return [document]
    by_outer = [[part[key] for key in inner] for part in parts]
    if (orient or _orient(name, outer, inner, by_outer)) == "index":
        return _indexed(_labels(outer), inner, by_outer)
    return _indexed(_labels(inner), outer, map(list, zip(*by_outer, strict=True)))


def _orient(name: str, outer: list[str], inner: list[str], by_outer: list[list[Any]]) -> str:
    """Return "columns" or "index": what the outer keys are. Raises `DataError` if ambiguous."""
    is_outer_index, is_inner_index = (
        _are_numbers(keys) or all(map(_ISO_TIME.match, keys)) for keys in (outer, inner)
    )
    if not inner or (is_inner_index and not is_outer_index):
        return "columns"
    # Only 0, 1, 2... is surely an index. Other numbers, such as years, could be column names.
    if _counts(outer) and not is_inner_index:
        return "index"
    outer_fits, inner_fits = _have_one_type(by_outer), _have_one_type(zip(*by_outer, strict=True))
    if outer_fits != inner_fits:
        return "columns" if outer_fits else "index"
    raise DataError(
        f"{outer[0]!r} in {name} could name a column or a row; give --orient columns, which is "
        "what pandas writes by default, or --orient index"
    )


def _have_one_type(columns: Iterable[Iterable[Any]]) -> bool:
    return all(len({type(cell) for cell in cells if cell is not None}) < 2 for cells in columns)


def _counts(keys: list[str]) -> bool:
    """Return whether the keys are "0", "1", "2"..., as in pandas' default index."""
    return keys == list(map(str, range(max(len(keys), 1))))


def _labels(keys: list[str]) -> list[Any]:
    return list(map(int, keys)) if _are_numbers(keys) else keys


def _are_numbers(labels: list[str]) -> bool:
    return all(map(_WHOLE_NUMBER.fullmatch, labels))


def _indexed(labels: list[Any], names: list[str], rows: Iterable[list[Any]]) -> Iterator[Row]:
    """Return rows as dicts, with the index as their first column unless it is just 0, 1, 2..."""
    if labels != list(range(len(labels))):
        index = "index"
        while index in names:
            index += "_"
        names = [index, *names]
        rows = ([label, *row] for label, row in zip(labels, rows, strict=True))
    return (dict(zip(names, row, strict=True)) for row in rows)
