"""Explains to the user why a CSV column that looks like numbers or dates is loaded as text."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = "^[-+]?[0-9,]*[.]?[0-9,]*[0-9]$"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?!\d)"
    r"|(\d{1,2}[ /-][A-Za-z]{3,9}\.?,?[ /-]|[A-Za-z]{3,9}\.? \d{1,2},? )\d{2,4}(?!\d)"
)
_AMOUNT = re.compile(r"-?[$€£¥] ?[\d.,]+|-?[\d.,]+ ?[%$€£¥]")
_CODE = r"^([0-9]+E|[0-9]{2,}e)[0-9]+$"


def looks_like_date(value: str) -> bool:
    return bool(_DATE.match(value))


class CodeColumnHint:
    """A detector of columns that parse as floats but probably hold codes, such as 7E2.

    `cause` is set from outside when there is another reason to keep the column as text.
    """

    def __init__(self) -> None:
        self.cause: str | None = None
        self._code: str | None = None
        self._has_reals = False

    def observe(self, values: pa.Array) -> None:
        if not self._has_reals:
            self._has_reals = pc.any(pc.match_substring_regex(values, "[^0-9eE]")).as_py()
            codes = values.filter(pc.match_substring_regex(values, _CODE))
            self._code = codes[0].as_py() if len(codes) else self._code

    def explain(self) -> str | None:
        """Return the reason to keep the column as text, or None if there is none."""
        # A program writes a float's exponent with a sign, after a decimal point, or as in 1e16. A
        # column with none of those forms is more likely to hold codes.
        is_code = self._code and not self._has_reals
        return self.cause or (f"{self._code!r} may be a code" if is_code else None)


class TextColumnHint:
    """A tally of a column's numeric and other values, kept to explain why it stays text."""

    def __init__(self) -> None:
        self._numbers = 0
        self._others = 0
        self._first_other = ""

    def observe(self, values: pa.Array) -> None:
        others = values.filter(pc.invert(pc.match_substring_regex(values, _NUMBER)))
        if len(others) and not self._others:
            self._first_other = others[0].as_py()
        self._numbers += len(values) - len(others)
        self._others += len(others)

    def explain(self, name: str) -> str | None:
        """Return a note for the user if the column looks like dates, amounts or mostly numbers."""
        value = self._first_other
        if looks_like_date(value):
            return f"column {name!r} stays text, since {value!r} is no ISO date (--date-format)"
        if _AMOUNT.fullmatch(value) or 0 < self._others < self._numbers:
            return f"column {name!r} stays text, since {value!r} is no number (--null, --type)"
        return None
