"""The time and unique ids: the two inputs that a simulation must supply to repeat a run.

Code on the event loop reads them here. A broker has the system's, and `use_clock` gives the tasks
that start within it another source, as `trio.run(clock=...)` does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from uuid import UUID, uuid4


class Clock(Protocol):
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
"""For a hot path, which keeps the clock's method and so saves a call."""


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
