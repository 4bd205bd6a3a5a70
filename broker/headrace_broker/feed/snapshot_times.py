"""Applies a stream's `since` and `until` to a named snapshot, which may have bounds of its own."""

from msgspec.structs import replace

from headrace.connection.feed import Snapshot
from headrace.connection.times import EARLIEST, LATEST, NOW, Moment, TimeBounds, TimeRequest
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.holds import NamedSnapshot


def starts_at_end(times: TimeRequest | None, *, follows: bool) -> bool:
    """Say whether a stream wants just the records that arrive later, whatever their timestamps."""
    return follows and times is not None and times.since == NOW


def end_of(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, starts=snapshot.ends, seals=(), times=None)


def within(
    name: str, named: NamedSnapshot, times: TimeRequest | None, *, follows: bool
) -> Snapshot:
    """Return the part of a named snapshot that a stream asks for. Raises `ApiError`.

    A time such as "7d" counts from when the snapshot was taken, so every rank gets the same bound.
    """
    snapshot = named.snapshot
    if times is None:
        return snapshot
    if starts_at_end(times, follows=follows):
        return end_of(snapshot)
    own = snapshot.times or TimeBounds()
    asked = times.fixed(own.now_ms or named.created_ms)
    since_ms = asked.since_ms if times.since else own.since_ms
    until_ms = asked.until_ms if times.until else own.until_ms
    bounds = replace(own, since_ms=since_ms, until_ms=until_ms)
    is_inside = own.since_ms <= since_ms < until_ms <= own.until_ms
    is_moved = _moves(times.since, own.since_ms) or _moves(times.until, own.until_ms)
    if bounds != own and (is_moved or not is_inside):
        raise ApiError(
            Code.INVALID_REQUEST,
            f"snapshot {name!r} has the rows {own}, and this asks for those {asked}; leave out "
            "since and until, or use another name",
        )
    return replace(snapshot, times=bounds)


def _moves(asked: Moment | None, own_ms: int) -> bool:
    """Say whether a fixed time differs from a bound that the name has already.

    Ranks that each compute a time from their own clock would otherwise read different rows.
    """
    has_bound = own_ms not in (EARLIEST, LATEST)
    return has_bound and asked is not None and not asked.is_ago and asked.ms != own_ms
