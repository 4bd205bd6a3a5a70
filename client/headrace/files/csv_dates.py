"""Rewrites dates and times from other layouts as ISO 8601, for pyarrow to check and convert."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_YEAR = "(?P<year>(?:1[5-9]|2[0-9])[0-9]{2}|0001|9999)"
"""Years 1500 to 2999, and the placeholders 0001 and 9999. Others are likelier part of a code."""
_DAY = "(?P<day>[0-9]{1,2})"
_MONTH, _NAME = "(?P<month>[0-9]{1,2})", "(?P<month>[A-Za-z]{3,9})[.]?"
_TIME = (
    "(?:(?:T|,? +)(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})"
    "(?::(?P<second>[0-9]{2})(?P<fraction>[.][0-9]+)?)?"
    "(?:[ \u202f]?(?P<half>[AaPp])[Mm])? ?(?P<zone>Z|UTC|GMT|[+-][0-9]{2}:?[0-9]{2})?)?"
)
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: str(number)
    for number, name in enumerate(_NAMES.split(), 1)
    for spelling in (name, name[:3])
} | {"sept": "9"}


class DateLayout(NamedTuple):
    """One way of writing a date, such as day/month/year, optionally followed by a time."""

    date: str
    """A regular expression with the groups `year`, `month` and `day`."""
    order: str | None = None
    """Which comes first, "day" or "month", for a layout that is ambiguous. Otherwise None."""

    def pattern(self, *, timed: bool) -> str:
        return self.date + _TIME * timed

    def to_iso(self, values: pa.Array, *, timed: bool) -> pa.Array:
        found = pc.extract_regex(values, f"^{self.pattern(timed=timed)}$")
        part = dict(zip(found.type.names, found.flatten(), strict=True))
        month = part["month"]
        if _NAME in self.date:
            places = pc.index_in(pc.utf8_lower(month), pa.array(list(_MONTHS)))
            month = pc.coalesce(pa.array(list(_MONTHS.values())).take(places), month)
        date = pc.binary_join_element_wise(part["year"], _padded(month), _padded(part["day"]), "-")
        if not timed:
            return date
        hour = _padded(part["hour"]).cast(pa.int64())
        half = pc.utf8_lower(part["half"])
        is_twelve_hour = pc.not_equal(half, "")
        if pc.any(pc.and_(is_twelve_hour, pc.greater(hour, 12))).as_py():
            raise ValueError("an hour after 12 has AM or PM")
        hour = pc.if_else(pc.and_(is_twelve_hour, pc.equal(hour, 12)), 0, hour)
        hour = pc.add(hour, pc.if_else(pc.equal(half, "p"), 12, 0)).cast(pa.string())
        time = pc.binary_join_element_wise(
            *map(_padded, (hour, part["minute"], part["second"])), ":"
        )
        zone = pc.replace_substring_regex(part["zone"], "UTC|GMT", "Z")
        return pc.binary_join_element_wise(date, " ", time, part["fraction"], zone, "")


def _padded(digits: pa.Array) -> pa.Array:
    return pc.utf8_lpad(digits, 2, "0")


LAYOUTS = [
    DateLayout(f"{_YEAR}[-/]{_MONTH}[-/]{_DAY}"),
    # Two digits are required, so that a version number such as 2024.1.2 is not a date.
    DateLayout(f"{_YEAR}[.](?P<month>[0-9]{{2}})[.](?P<day>[0-9]{{2}})"),
    DateLayout(f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}", "day"),
    DateLayout(f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}", "month"),
    DateLayout(f"{_DAY}[-/ ]{_NAME}(?:[-/ ]|, ){_YEAR}"),
    DateLayout(f"{_NAME} {_DAY},? {_YEAR}"),
]
