"""The threads that keep blocking work off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

_WORKERS = 4


class Offload(Protocol):
    """Runs blocking work away from the event loop."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class IoThreads(NamedTuple):
    write: Offload
    """For whatever changes the journal or a live segment's files: one job at a time, in order."""
    work: Offload
    """For the rest: reads, decompression, making blocks, removing dropped segments' files."""


@contextmanager
def start_threads() -> Iterator[IoThreads]:
    with (
        ThreadPoolExecutor(1, "headrace-write") as write,
        ThreadPoolExecutor(_WORKERS, "headrace-work") as work,
    ):
        yield IoThreads(_offload_to(write), _offload_to(work))


def _offload_to(executor: ThreadPoolExecutor) -> Offload:
    def offload(work: Callable[[], T], /) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(executor, work)

    return offload
