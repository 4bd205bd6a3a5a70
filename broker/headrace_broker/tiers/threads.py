"""The threads that keep blocking work off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

from headrace.cgroups import usable_cores

T = TypeVar("T")

_WORKERS = 4
_MIN_CORES_TO_SEND = 4
"""Sending from threads halves the event loop's time for a large Fetch, and costs a quarter more CPU
in all. On two cores that gains nothing."""


class Offload(Protocol):
    """A function that runs blocking work away from the event loop."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class IoThreads(NamedTuple):
    """The broker's thread pools for blocking work."""

    write: Offload
    """The spill thread, which makes all changes to the journal and live segment files, in order."""
    work: Offload
    """Threads for the rest: reads, decompression, creating slabs, deleting dropped segments."""
    send: Offload | None = None
    """Threads that copy large responses into sockets, if the host has cores to spare for them."""


@contextmanager
def start_threads() -> Iterator[IoThreads]:
    with (
        ThreadPoolExecutor(1, "headrace-write") as write,
        ThreadPoolExecutor(_WORKERS, "headrace-work") as work,
        ThreadPoolExecutor(_WORKERS, "headrace-send") as send,
    ):
        has_spare_cores = usable_cores() >= _MIN_CORES_TO_SEND
        yield IoThreads(
            _offload_to(write), _offload_to(work), _offload_to(send) if has_spare_cores else None
        )


def _offload_to(executor: ThreadPoolExecutor) -> Offload:
    def offload(work: Callable[[], T], /) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(executor, work)

    return offload
