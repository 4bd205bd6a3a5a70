"""`since` and `until`: as users give them, as a snapshot fixes them, and as they apply to records.

A time such as "7d" is sent as it is, and the broker fixes it against its own clock when it takes
the snapshot. Every rank and every resumed run then gets the same bounds with that snapshot.
"""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any

import msgspec

from headrace.errors import InvalidArgument
from headrace.units import parse_duration_ms

When = datetime | date | timedelta | str
"""A moment, a duration ago, or the text of either: "2026-01-31T12:00Z", "7d" or "now"."""

EARLIEST, LATEST = -(2**63), 2**63 - 1
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_Int64 = Annotated[int, msgspec.Meta(ge=EARLIEST, le=LATEST)]


class Moment(msgspec.Struct, frozen=True):
    """Milliseconds since the Unix epoch or, with `is_ago`, before the snapshot is taken."""

    ms: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
    is_ago: bool = False

    def at(self, now_ms: int) -> int:
        return now_ms - self.ms if self.is_ago else self.ms

    def __str__(self) -> str:
        return f"{self.ms}ms" if self.is_ago else format_time(self.ms)


NOW = Moment(0, is_ago=True)


class TimeRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A user's `since` and `until`."""

    since: Moment | None = None
    until: Moment | None = None

    def fixed(self, now_ms: int) -> "TimeBounds":
        """Return the bounds as they are at a time. Raises `InvalidArgument` if they cross."""
        since_ms = self.since.at(now_ms) if self.since else EARLIEST
        until_ms = self.until.at(now_ms) if self.until else LATEST
        if since_ms > until_ms:
            raise InvalidArgument(
                f"since is {format_time(since_ms)}, which is after until, {format_time(until_ms)}; "
                "swap them"
            )
        is_relative = any(each and each.is_ago for each in (self.since, self.until))
        return TimeBounds(since_ms, until_ms, now_ms if is_relative else 0)


class TimeWindow(msgspec.Struct, frozen=True, array_like=True):
    """The timestamps that are wanted in one partition: `since_ms <= t < until_ms`."""

    since_ms: int = EARLIEST
    until_ms: int = LATEST
    since_end_offset: int = LATEST
    """From this offset on, `since_ms` does not apply."""

    def keeps(self, offset: Any, timestamp: Any) -> Any:
        """Say whether a record is wanted. This also works on NumPy arrays, record by record."""
        is_recent = (timestamp >= self.since_ms) | (offset >= self.since_end_offset)
        return is_recent & (timestamp < self.until_ms)


ALWAYS = TimeWindow()


class TimeBounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record timestamps that a snapshot covers."""

    since_ms: _Int64 = EARLIEST
    until_ms: _Int64 = LATEST
    now_ms: _Int64 = 0
    """The time against which "7d" and the like were fixed, or 0 if neither bound was such."""
    since_ends: Annotated[tuple[_Int64, ...], msgspec.Meta(max_length=100_000)] = ()
    """If not empty, `since_ms` applies only before these offsets, one for each partition.

    A following stream that goes on after a snapshot with an `until` reads that snapshot's later
    rows, and then every new record, however late it is."""

    def window(self, partition: int) -> TimeWindow:
        if not self.since_ends:
            return TimeWindow(self.since_ms, self.until_ms)
        end_offset = self.since_ends[partition] if partition < len(self.since_ends) else 0
        return TimeWindow(self.since_ms, self.until_ms, end_offset)

    def __str__(self) -> str:
        since = f"since {format_time(self.since_ms)}" if self.since_ms != EARLIEST else ""
        until = f"until {format_time(self.until_ms)}" if self.until_ms != LATEST else ""
        return " and ".join(filter(None, (since, until)))


def time_request(since: When | None, until: When | None) -> TimeRequest | None:
    """Validate a user's `since` and `until`. Raises `InvalidArgument`."""
    if since is None and until is None:
        return None
    return TimeRequest(_moment("since", since), _moment("until", until))


def _moment(name: str, given: object) -> Moment | None:
    if given is None:
        return None
    value = _parse(given) if isinstance(given, str) else given
    if isinstance(value, timedelta) and value >= timedelta(0):
        return Moment(value // _MILLISECOND, is_ago=True)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        with suppress(ValueError, OverflowError):
            # Round up, which keeps `since <= t < until` exact for whole milliseconds.
            return Moment(
                -((_EPOCH - (moment if moment.tzinfo else moment.astimezone())) // _MILLISECOND)
            )
    raise InvalidArgument(
        f'{name} is {given!r}; give a time such as "2026-01-31T12:00Z", a duration ago such as '
        '"7d", or "now"'
    )


def _parse(text: str) -> datetime | timedelta | None:
    if (text := text.strip()).lower() == "now":
        return timedelta(0)
    with suppress(ValueError, OverflowError):
        return parse_duration_ms(text) * _MILLISECOND
    with suppress(ValueError):
        # ISO 8601's basic form would make a date of a number of seconds such as 1701011200.
        return None if text.isdigit() else datetime.fromisoformat(text)
    return None


def format_time(time_ms: int) -> str:
    try:
        return (_EPOCH + time_ms * _MILLISECOND).isoformat(timespec="milliseconds")[:-6] + "Z"
    except OverflowError:
        return f"{time_ms} ms"
