"""Infers the types of CSV columns from every value in every file of a load.

A *reading* is one way to parse a column's text, such as "float with a decimal comma" or "date with
the day first". Each column starts with all readings, in order of preference, and each batch of
values eliminates those that do not fit. The column gets the first reading that is left, or stays
text if none is. An id with leading zeros, an integer too long for 64 bits and a code such as 7E2
all stay text, since converting them would lose information.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError, InvalidArgument
from headrace.files.csv_dates import LAYOUTS
from headrace.files.csv_dialect import CsvOptions
from headrace.files.csv_hints import CodeColumnHint, TextColumnHint, looks_like_date
from headrace.tables.schemas import type_named

_USUAL_NULLS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N")
_SPACES = " \t\u00a0\u202f"


class _Reading(NamedTuple):
    """One way to parse a column: a pattern for its text, a rewrite of that text, and a type."""

    type: pa.DataType
    pattern: str
    prepare: Callable[[pa.Array], pa.Array] = lambda values: values
    decimal: str | None = None
    """The decimal mark that this reading assumes, if any."""
    order: str | None = None
    """Which of "day" and "month" this reading assumes to come first, if either."""
    is_layout: bool = False
    """Whether this reading is for dates in one of `LAYOUTS`, rather than in ISO 8601."""
    is_accounting: bool = False
    """Whether this reading takes (1.50) and 1.50- as negative numbers."""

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


def _without_currency(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values, "^(-?)[$€£¥] ?|[ \u00a0]?[$€£¥]$", r"\1")


def _numbers(decimal: str) -> list[_Reading]:
    """Return the integer, float and accounting readings for one decimal mark."""
    group = "," if decimal == "." else "."
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}\u00a0\u202f'][0-9]{{3}})+"
    # In a float column a whole number may have at most 15 digits, which a float holds exactly.
    whole = f"0|[1-9][0-9]{{0,14}}|{grouped.removesuffix('+')}{{1,4}}"
    mantissa = f"(?:0|[1-9][0-9]*|{grouped})?[{decimal}][0-9]+|(?:{whole})[{decimal}]?"
    real = f"(?:{mantissa})(?:[eE][+-]?[0-9]+)?|(?i:nan|inf|infinity)"
    signed = f"-?(?:{real})|[+](?:{grouped}|[0-9]*)[{decimal}][0-9]+"

    def prepare(values: pa.Array) -> pa.Array:
        values = pc.replace_substring_regex(values, f"[{group}\u00a0\u202f']|^\\+", "")
        return pc.replace_substring(values, ",", ".") if decimal == "," else values

    def prepare_real(values: pa.Array) -> pa.Array:
        numbers = prepare(values).cast(pa.float64())
        extreme = values.filter(pc.or_(pc.is_inf(numbers), pc.equal(numbers, 0)))
        if pc.any(pc.match_substring_regex(extreme, "^[^eE]*[1-9]")).as_py():
            raise ValueError("a number is beyond the range of a float")
        return numbers

    def prepare_amount(values: pa.Array) -> pa.Array:
        return prepare_real(pc.replace_substring_regex(values, r"^\(?([^()]+)[)-]$", r"-\1"))

    amount = f"{signed}|[(](?:{mantissa})[)]|(?:{mantissa})-"
    return [
        _Reading(pa.int64(), f"-?(?:0|[1-9][0-9]*|{grouped})", prepare, decimal),
        _Reading(pa.float64(), signed, prepare_real, decimal),
        _Reading(pa.float64(), amount, prepare_amount, decimal, is_accounting=True),
    ]


def as_floats(cells: pa.Array, decimal: str) -> pa.Array:
    """Parse cells as floats. Raises `ValueError` unless each is a number or a usual null token."""
    values = _nulled(_tidied(cells), pa.array(["", *_USUAL_NULLS]))
    return _numbers(decimal)[-1].convert(values)


def _dates(format: str) -> _Reading:
    """Return the reading for --date-format."""
    try:
        with suppress(ValueError):
            datetime.strptime("", format)
    except re.error:
        raise InvalidArgument(f"--date-format {format!r} has a field twice; correct it") from None
    timed = re.search("%[HIMSTRXcfz]", format)
    unit, zone = "us" if "%f" in format else "s", "UTC" if "%z" in format else None
    kind = pa.timestamp(unit, zone) if timed else pa.date32()

    def parse(values: pa.Array) -> pa.Array:
        # Use Python's strptime, because pyarrow's turns 31 February into a day in March.
        distinct = values.dictionary_encode()
        times = [datetime.strptime(text, format) for text in distinct.dictionary.to_pylist()]
        return pa.array(times if timed else [time.date() for time in times], kind).take(
            distinct.indices
        )

    return _Reading(kind, ".*", parse)


_DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIMESTAMPS = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")]
# No plus sign is allowed: whole numbers that start with one are usually telephone numbers.
_INTEGER = _Reading(pa.int64(), "-?(?:0|[1-9][0-9]*)")
_SHORT_INTEGER = _Reading(pa.int64(), "-?(?:0|[1-9][0-9]{0,14})")
_READINGS = [
    _INTEGER,
    *_numbers("."),
    *_numbers(","),
    _Reading(pa.bool_(), "(?i:true|false)"),
    _Reading(pa.date32(), _DAY),
    *(_Reading(kind, f"{_DAY}.*") for kind in _TIMESTAMPS),
    *(
        _Reading(
            kind,
            layout.pattern(timed=timed),
            partial(layout.to_iso, timed=timed),
            order=layout.order,
            is_layout=True,
        )
        for kind in (pa.date32(), *_TIMESTAMPS)
        for timed in [kind != pa.date32()]
        for layout in LAYOUTS
    ),
]


@dataclass
class _Column:
    """What has been learnt about one column from its values so far."""

    readings: list[_Reading]
    """The readings that fit every value so far, best first."""
    example: str | None = None
    null_tokens: set[str] = field(default_factory=set)
    has_comma: bool = False
    misfit_date: str | None = None
    """A value that looks like a date but does not fit --date-format."""
    is_two_dates: bool = False
    """Whether some value gives different dates when read day first and month first."""
    text_hint: TextColumnHint = field(default_factory=TextColumnHint)
    codes: CodeColumnHint = field(default_factory=CodeColumnHint)


class TypeInference:
    """The inferred column types for all the CSV files of a load. Columns are matched by name.

    Call `begin_file` and `observe` for every file, then `decide` once. `type_of` and `convert` work
    only after that. Decisions that the user should know about are appended to `notes`.
    """

    def __init__(self, options: CsvOptions, notes: list[str]) -> None:
        self._notes = notes
        self._decimal = options.decimal
        self._readings = [r for r in _READINGS if r.decimal in (None, options.decimal or r.decimal)]
        self._given_dates = _dates(options.date_format) if options.date_format else None
        if self._given_dates:
            self._readings.insert(0, self._given_dates)
        self._given_nulls = options.nulls
        self._nulls = pa.array(["", *(_USUAL_NULLS if options.nulls is None else options.nulls)])
        self._given_types = {name: named_type(name, text) for name, text in options.types.items()}
        self._columns: dict[str, _Column] = {}
        self._delimiters: set[str] = set()
        self._chosen: dict[str, _Reading | None] = {}
        self._text_nulls = pa.array([], pa.string())

    def begin_file(self, names: Sequence[str], delimiter: str, decimal: str | None = None) -> None:
        """Register a file's columns. `decimal` is the file's decimal mark, if that is known."""
        self._delimiters.add(delimiter)
        for name in names:
            column = self._columns.setdefault(name, _Column(self._candidates(name)))
            if decimal:
                column.readings = [r for r in column.readings if r.decimal in (None, decimal)]

    def forbid_numbers(self, name: str, cause: str) -> None:
        """Keep a column from being inferred as numeric, because of `cause`. --type overrides."""
        self._columns[name].codes.cause = cause

    @property
    def uses_date_format(self) -> bool:
        return any(map(self._is_given_format, self._chosen.values()))

    def _is_given_format(self, reading: _Reading | None) -> bool:
        return bool(reading and self._given_dates and reading.prepare is self._given_dates.prepare)

    def date_format_misfit(self) -> str:
        """Return a clause that quotes a date which --date-format does not fit, if there is one."""
        misfits = ((name, column.misfit_date) for name, column in self._columns.items())
        return next((f" ({name!r} has {date!r})" for name, date in misfits if date), "")

    def _candidates(self, name: str) -> list[_Reading]:
        if (kind := self._given_types.get(name)) is None:
            return self._readings
        if pa.types.is_string(kind):
            return []
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if numeric:
            prepare = _numbers(self._decimal)[0].prepare if self._decimal else _unsigned
            return [_Reading(kind, "(?s:.*)", lambda values: prepare(_without_currency(values)))]
        plain = _Reading(kind, "(?s:.*)", _unsigned)
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            dates = [r for r in self._readings if _can_widen(r.type, kind)]
            return [plain, *(reading._replace(type=kind) for reading in dates)]
        return [plain]

    def observe(self, name: str, cells: pa.Array, file: str) -> bool:
        """Drop the readings that do not fit these cells, and return whether any had a value."""
        column = self._columns[name]
        values = _tidied(cells.unique().drop_null())
        absent = pc.is_in(values, self._nulls)
        column.null_tokens.update(values.filter(absent).to_pylist())
        values = values.filter(pc.invert(absent))
        column.text_hint.observe(values)
        if len(values) and column.readings:
            before, column.readings = column.readings, self._narrow(name, column, values, file)
            if self._is_given_format(given := before[0]) and given not in column.readings:
                misfit = _misfit(given, values)
                column.misfit_date = misfit if looks_like_date(misfit) else None
            if not column.is_two_dates and (ways := _both_orders(column.readings)):
                column.is_two_dates = ways[0].convert(values) != ways[1].convert(values)
            if column.readings and column.readings[0].type == pa.float64():
                column.codes.observe(values)
            marked = values.filter(pc.match_substring_regex(values, "[.,]"))
            column.has_comma |= bool(pc.any(pc.match_substring(marked, ",")).as_py())
            column.example = marked[0].as_py() if len(marked) else column.example
        if len(values) and column.example is None:
            column.example = values[0].as_py()
        return len(values) > 0

    def _narrow(self, name: str, column: _Column, values: pa.Array, file: str) -> list[_Reading]:
        if column.readings[0] is _INTEGER and _SHORT_INTEGER.fits(values):
            # Every numeric reading fits short integers, so none needs to be tried.
            return [r for r in column.readings if r is _INTEGER or r.decimal]
        # Try the date layouts only on what looks like a date: their patterns are slow to compile.
        is_date = looks_like_date(values[0].as_py())
        tried = [r for r in column.readings if is_date or not r.is_layout]
        left = [r for r in tried if r.fits(values[:8]) and r.fits(values)]
        if not left and name in self._given_types:
            reading = column.readings[0]
            raise DataError(
                f"column {name!r} of {file} has {_misfit(reading, values)!r}, which is not "
                f"{reading.type}; mend it, name it with --null, or change --type"
            )
        return left

    def decide(self) -> None:
        """Choose each column's type. Raises `DataError` if a column is ambiguous."""
        for name, column in self._columns.items():
            is_number = any(r.type in (pa.int64(), pa.float64()) for r in column.readings)
            if is_number and name not in self._given_types and (cause := column.codes.explain()):
                column.readings = [r for r in column.readings if self._is_given_format(r)]
                if not column.readings:
                    column.text_hint = TextColumnHint()
                    self._notes.append(f"column {name!r} stays text, since {cause} (--type)")
        marks = [{r.decimal for r in column.readings} for column in self._columns.values()]
        evident = {mark for found in marks if len(found) == 1 for mark in found if mark}
        for name, column in self._columns.items():
            self._chosen[name] = self._choose(name, column, evident)
            settled = self._chosen[name] or name in self._given_types
            if not settled and (text_hint := column.text_hint.explain(name)):
                self._notes.append(text_hint)
        tokens = set(self._given_nulls or ())
        if self._given_nulls is None:
            # NA is also Namibia's country code. So a token counts as null in a text column only if
            # a typed column uses it too.
            typed = [c for name, c in self._columns.items() if self._chosen[name]]
            tokens = {token for column in typed for token in column.null_tokens if token}
            for name, column in self._columns.items():
                if not self._chosen[name] and (used := sorted(tokens & column.null_tokens)):
                    self._notes.append(
                        f"took {used[0]!r} in text column {name!r} for null (--null)"
                    )
        self._text_nulls = pa.array(sorted(tokens), pa.string())

    def _choose(self, name: str, column: _Column, evident: set[str]) -> _Reading | None:
        """Return a column's reading, or None to leave it as text.

        `evident` has the decimal marks that the load's unambiguous columns use.
        """
        readings = column.readings
        if not readings or (column.example is None and name not in self._given_types):
            return None
        if readings[0].order and column.is_two_dates and _both_orders(readings):
            if name in self._given_types:
                raise DataError(
                    f"{column.example!r} in column {name!r} could have the day or the month "
                    "first; give --date-format, such as %d/%m/%Y"
                )
            return None
        has_mark = any(mark in (column.example or "") for mark in ".,")
        if readings[0].is_accounting and not has_mark:
            # Without decimals, (1) and 3- are as likely to be a footnote and a grade.
            return None
        if readings[0].decimal is None or len({r.decimal for r in readings}) == 1:
            return readings[0]
        if not has_mark:
            return readings[0]  # With no point or comma, both decimal marks read the same.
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
        # A column with no values gets the null type, which is compatible with whatever type a later
        # load finds.
        untyped = column.example is None and not words and name not in self._given_types
        return pa.null() if untyped else pa.string()

    def convert(self, name: str, cells: pa.Array) -> pa.Array:
        if reading := self._chosen[name]:
            return reading.convert(_nulled(_tidied(cells), self._nulls))
        if self.type_of(name) == pa.null():
            return pa.nulls(len(cells))
        return _nulled(cells, self._text_nulls)


def _can_widen(found: pa.DataType, given: pa.DataType) -> bool:
    """Return whether dates or times of type `found` keep their time and zone as type `given`."""
    if pa.types.is_timestamp(found):
        return pa.types.is_timestamp(given) and (found.tz is None) == (given.tz is None)
    return pa.types.is_date(found) and getattr(given, "tz", None) is None


def _both_orders(readings: list[_Reading]) -> list[_Reading]:
    """Return the best day-first and month-first readings, or [] unless both are left."""
    best = {reading.order: reading for reading in reversed(readings) if reading.order}
    return list(best.values()) if len(best) == 2 else []


def _misfit(reading: _Reading, values: pa.Array) -> str:
    """Find by bisection a value that does not fit `reading`. There must be one."""
    while len(values) > 1:
        half = len(values) // 2
        values = values[half:] if reading.fits(values[:half]) else values[:half]
    return str(values[0].as_py())


def _tidied(cells: pa.Array) -> pa.Array:
    """Trim spaces, and turn full-width characters and the Unicode minus sign into ASCII."""
    values = pc.utf8_trim(cells, _SPACES)
    if pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        return values
    is_fullwidth = pc.match_substring_regex(values, "^[ -~]*[\uff01-\uff5e][ -~\uff01-\uff5e]*$")
    if pc.any(is_fullwidth).as_py():
        values = pc.if_else(is_fullwidth, pc.utf8_normalize(values, "NFKC"), values)
    return pc.replace_substring(values, "\N{MINUS SIGN}", "-")


def _nulled(values: pa.Array, tokens: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(values, tokens), pa.scalar(None, pa.string()), values)


def named_type(column: str, text: str) -> pa.DataType:
    """Parse the type in `--type COLUMN=TYPE`. Raises `InvalidArgument`."""
    try:
        kind = type_named(text)
        pa.array([], pa.string()).cast(kind)
    except (ValueError, pa.ArrowException):
        raise InvalidArgument(
            f"--type {column}={text} names no type that text converts to; "
            "use one such as string, int32, float32, bool, date32 or timestamp[ms, tz=UTC]"
        ) from None
    return kind
