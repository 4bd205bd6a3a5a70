"""The threads that keep blocking work off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

_WORKERS = 4


class Offload(Protocol):
    """A function that runs blocking work away from the event loop."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class IoThreads(NamedTuple):
    """The broker's two thread pools for blocking work."""

    write: Offload
    """The spill thread, which makes all changes to the journal and live segment files, in order."""
    work: Offload
    """Threads for the rest: reads, decompression, creating blocks, deleting dropped segments."""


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
