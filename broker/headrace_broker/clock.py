"""The source of time and unique ids, which a simulation replaces to make a run repeatable.

Code on the event loop reads both from here. The default is the system's. `use_clock` substitutes
another source for the tasks that start within it, as `trio.run(clock=...)` does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from uuid import UUID, uuid4


class Clock(Protocol):
    """A source of monotonic time, wall-clock time and unique ids."""

    def monotonic(self) -> float: ...

    def time_ns(self) -> int: ...

    def new_id(self) -> UUID: ...


class _SystemClock:
    monotonic = staticmethod(time.monotonic)
    time_ns = staticmethod(time.time_ns)
    new_id = staticmethod(uuid4)


_SYSTEM = _SystemClock()
_current = ContextVar[Clock]("clock", default=_SYSTEM)
current_clock = _current.get
"""Return the clock in use. A hot path can keep one of its bound methods, and so save a call."""


def monotonic() -> float:
    return current_clock().monotonic()


def now_ms() -> int:
    return current_clock().time_ns() // 1_000_000


def new_id() -> UUID:
    return current_clock().new_id()


@contextmanager
def use_clock(clock: Clock) -> Iterator[None]:
    token = _current.set(clock)
    try:
        yield
    finally:
        _current.reset(token)
