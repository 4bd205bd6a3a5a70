"""The types of CSV columns, from every value in every file of a load.

A column gets the first reading that fits all its values, and otherwise stays text. Nothing that
would lose information fits: not an id with leading zeros, nor an integer too long for 64 bits.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, InvalidArgument
from headrace.files.csv_dialect import CsvOptions
from headrace.files.csv_doubts import Doubt

_USUAL_NULLS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N")
_SPACES = " \t\u00a0\u202f"


class _Reading(NamedTuple):
    type: pa.DataType
    pattern: str
    prepare: Callable[[pa.Array], pa.Array] = lambda values: values
    decimal: str | None = None
    """The decimal mark that it assumes, if it assumes one."""

    def convert(self, values: pa.Array) -> pa.Array:
        return self.prepare(values).cast(self.type)

    def fits(self, values: pa.Array) -> bool:
        if not pc.all(pc.match_substring_regex(values, f"^(?:{self.pattern})$")).as_py():
            return False
        try:
            self.convert(values)
        except ValueError:
            return False
        return True


def _unsigned(values: pa.Array) -> pa.Array:
    return pc.utf8_ltrim(values, "+")


def _numbers(decimal: str) -> list[_Reading]:
    group = "," if decimal == "." else "."
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}\u00a0\u202f'][0-9]{{3}})+"
    mantissa = f"(?:0|[1-9][0-9]*|{grouped})?[{decimal}][0-9]+|(?:0|[1-9][0-9]{{0,14}})[{decimal}]?"
    real = f"(?:{mantissa}|{grouped})(?:[eE][+-]?[0-9]+)?|(?i:nan|inf|infinity)"

    def prepare(values: pa.Array) -> pa.Array:
        values = pc.replace_substring_regex(values, f"[{group}\u00a0\u202f']|^\\+", "")
        return pc.replace_substring(values, ",", ".") if decimal == "," else values

    return [
        _Reading(pa.int64(), f"-?(?:0|[1-9][0-9]*|{grouped})", prepare, decimal),
        _Reading(
            pa.float64(), f"-?(?:{real})|[+](?:{grouped}|[0-9]*)[{decimal}][0-9]+", prepare, decimal
        ),
    ]


def _dates(format: str) -> _Reading:
    timed = re.search("%[HIMSTR]", format)
    kind = pa.timestamp("s", "UTC" if "%z" in format else None) if timed else pa.date32()

    def parse(values: pa.Array) -> pa.Array:
        # Not pyarrow's strptime, which turns 31 February into a day in March.
        distinct = values.dictionary_encode()
        times = [datetime.strptime(text, format) for text in distinct.dictionary.to_pylist()]
        return pa.array(times if timed else [time.date() for time in times], kind).take(
            distinct.indices
        )

    return _Reading(kind, ".*", parse)


_DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# No plus sign here: a column of whole numbers that have one is telephone numbers.
_INTEGER = _Reading(pa.int64(), "-?(?:0|[1-9][0-9]*)")
_READINGS = [
    _INTEGER,
    *_numbers("."),
    *_numbers(","),
    _Reading(pa.bool_(), "(?i:true|false)"),
    _Reading(pa.date32(), _DAY),
    *(
        _Reading(pa.timestamp(unit, zone), f"{_DAY}.*")
        for zone in (None, "UTC")
        for unit in ("s", "us", "ns")
    ),
]


@dataclass
class _Column:
    readings: list[_Reading]
    """Those that fit every value so far, best first."""
    example: str | None = None
    null_tokens: set[str] = field(default_factory=set)
    has_comma: bool = False
    doubt: Doubt = field(default_factory=Doubt)


class TypeSurvey:
    def __init__(self, options: CsvOptions, notes: list[str]) -> None:
        self._notes = notes
        self._decimal = options.decimal
        self._readings = [r for r in _READINGS if r.decimal in (None, options.decimal or r.decimal)]
        if options.date_format:
            self._readings.insert(0, _dates(options.date_format))
        self._given_nulls = options.nulls
        self._nulls = pa.array(["", *(_USUAL_NULLS if options.nulls is None else options.nulls)])
        self._given_types = {name: named_type(name, text) for name, text in options.types.items()}
        self._columns: dict[str, _Column] = {}
        self._delimiters: set[str] = set()
        self._chosen: dict[str, _Reading | None] = {}
        self._text_nulls = pa.array([], pa.string())

    def begin_file(self, names: Sequence[str], delimiter: str) -> None:
        self._delimiters.add(delimiter)
        for name in names:
            self._columns.setdefault(name, _Column(self._candidates(name)))

    def _candidates(self, name: str) -> list[_Reading]:
        if (kind := self._given_types.get(name)) is None:
            return self._readings
        if pa.types.is_string(kind):
            return []
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if numeric and self._decimal:
            return [_Reading(kind, "(?s:.*)", _numbers(self._decimal)[0].prepare)]
        return [_Reading(kind, "(?s:.*)", _unsigned)]

    def observe(self, name: str, cells: pa.Array, file: str) -> bool:
        """Narrow a column's readings by some of its cells, and say whether any had a value."""
        column = self._columns[name]
        values = _tidied(cells.unique().drop_null())
        absent = pc.is_in(values, self._nulls)
        column.null_tokens.update(values.filter(absent).to_pylist())
        values = values.filter(pc.invert(absent))
        column.doubt.observe(values)
        if len(values) and column.readings:
            column.readings = self._narrow(name, column, values, file)
            marked = values.filter(pc.match_substring_regex(values, "[.,]"))
            column.has_comma |= bool(pc.any(pc.match_substring(marked, ",")).as_py())
            column.example = marked[0].as_py() if len(marked) else column.example
        if len(values) and column.example is None:
            column.example = values[0].as_py()
        return len(values) > 0

    def _narrow(self, name: str, column: _Column, values: pa.Array, file: str) -> list[_Reading]:
        left = [r for r in column.readings if r.fits(values[:8]) and r.fits(values)]
        if not left and name in self._given_types:
            [reading] = column.readings
            while len(values) > 1:
                half = len(values) // 2
                values = values[half:] if reading.fits(values[:half]) else values[:half]
            raise DataError(
                f"column {name!r} of {file} has {values[0].as_py()!r}, which is not "
                f"{reading.type}; mend it, name it with --null, or change --type"
            )
        return left

    def decide(self) -> None:
        """Choose each column's type. Raises `DataError` if its numbers can be read two ways."""
        marks = [{r.decimal for r in column.readings} for column in self._columns.values()]
        evident = {mark for found in marks if len(found) == 1 for mark in found if mark}
        for name, column in self._columns.items():
            self._chosen[name] = self._choose(name, column, evident)
            settled = self._chosen[name] or name in self._given_types
            if not settled and (doubt := column.doubt.explain(name)):
                self._notes.append(doubt)
        tokens = set(self._given_nulls or ())
        if self._given_nulls is None:
            # NA is also Namibia, so in text it is null only if the numbers beside it use it too.
            typed = [c for name, c in self._columns.items() if self._chosen[name]]
            tokens = {token for column in typed for token in column.null_tokens if token}
            for name, column in self._columns.items():
                if not self._chosen[name] and (used := sorted(tokens & column.null_tokens)):
                    self._notes.append(
                        f"took {used[0]!r} in text column {name!r} for null (--null)"
                    )
        self._text_nulls = pa.array(sorted(tokens), pa.string())

    def _choose(self, name: str, column: _Column, evident: set[str]) -> _Reading | None:
        readings = column.readings
        if not readings or (column.example is None and name not in self._given_types):
            return None
        if readings[0].decimal is None or len({r.decimal for r in readings}) == 1:
            return readings[0]
        if not any(mark in (column.example or "") for mark in ".,"):
            return readings[0]  # No value has a mark, so both ways read the same.
        if len(evident) == 1:
            [mark] = evident
        elif not (column.has_comma or ";" in self._delimiters):
            mark = "."
        else:
            raise DataError(
                f"{column.example!r} in column {name!r} could have decimals or thousands; "
                "give the decimal mark, as --decimal . or --decimal ,"
            )
        return next(reading for reading in readings if reading.decimal == mark)

    def type_of(self, name: str) -> pa.DataType:
        if reading := self._chosen[name]:
            return reading.type
        column = self._columns[name]
        words = column.null_tokens - {"", *self._text_nulls.to_pylist()}
        # With no value at all, it has no type yet, and so agrees with any that a later load finds.
        untyped = column.example is None and not words and name not in self._given_types
        return pa.null() if untyped else pa.string()

    def convert(self, name: str, cells: pa.Array) -> pa.Array:
        if reading := self._chosen[name]:
            return reading.convert(_nulled(_tidied(cells), self._nulls))
        if self.type_of(name) == pa.null():
            return pa.nulls(len(cells))
        return _nulled(cells, self._text_nulls)


def _tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim(cells, _SPACES), "\N{MINUS SIGN}", "-")


def _nulled(values: pa.Array, tokens: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(values, tokens), pa.scalar(None, pa.string()), values)


def named_type(column: str, text: str) -> pa.DataType:
    try:
        kind = pa.type_for_alias(text)
        pa.array([], pa.string()).cast(kind)
    except (ValueError, pa.ArrowException):
        raise InvalidArgument(
            f"--type {column}={text} names no type that text converts to; "
            "use one such as string, int32, float32, bool, date32 or timestamp[ms]"
        ) from None
    return kind
