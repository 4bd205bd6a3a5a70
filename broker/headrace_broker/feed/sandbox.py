"""Child processes that apply clients' filters and decode their rows.

A client chooses the types, the values and the bytes that pyarrow works on, and so whether pyarrow
crashes, allocates terabytes or runs for hours. Here any of those ends one child process, and that
client's request is refused with an error that streams do not retry.
"""

import asyncio
import errno
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from headrace.units import GIB, format_size
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, Code, warn_seldom
from headrace_broker.tiers.worker import Worker, WorkerDied

T = TypeVar("T")

_WORKERS = max(2, min((os.cpu_count() or 1) // 2, 4))
"""At least two, so that one slow query leaves a worker for the rest."""
_WAITING_READS = 16
_MAX_MEMORY_BYTES = 2 * GIB
_MAX_CPU_S = 60
_IDLE_S = 60
_ENVIRONMENT = {
    # Thread stacks and an allocator's reserved arenas would count against the memory limit.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_FIX = "use fewer or simpler filters, or smaller records"


class Sandbox:
    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_WAITING_READS)
        """For filtered reads, which would otherwise hold the turns of reads that need no worker."""
        self._slots = asyncio.Semaphore(_WORKERS)
        self._idle: list[tuple[float, Worker]] = []
        """Each with when it was last used. The last is reused first, so spare ones age."""

    async def __call__(self, work: Callable[[], T], /) -> T:
        """Return what the work returns. Raises `ApiError`."""
        async with self._slots:
            worker = self._idle.pop()[1] if self._idle else _new_worker()
            try:
                return await worker(partial(_within_limits, work))
            except MemoryError:
                await worker.stop()
                cause = f"needs over {format_size(_MAX_MEMORY_BYTES)} of memory"
            except OSError as error:
                if not isinstance(error, WorkerDied) or error.status == -signal.SIGKILL:
                    raise ApiError(Code.KAFKA_STORAGE_ERROR, f"cannot query: {error}") from error
                is_slow = error.status == -signal.SIGPROF
                cause = f"takes over {_MAX_CPU_S} s" if is_slow else f"fails, since {error}"
            finally:
                self._idle.append((monotonic(), worker))
        warn_seldom(message := f"a step of a stream's query {cause}; {_FIX}")
        raise ApiError(Code.INVALID_REQUEST, message)

    async def run(self) -> None:
        """Stop the workers that go unused, and all of them when cancelled."""
        try:
            while True:
                await asyncio.sleep(_IDLE_S / 4)
                while self._idle and monotonic() - self._idle[0][0] > _IDLE_S:
                    await self._idle.pop(0)[1].stop()
        finally:
            while self._idle:
                await self._idle.pop()[1].stop()


def _new_worker() -> Worker:
    return Worker(niceness=0, environment=_ENVIRONMENT)


def _within_limits(work: Callable[[], T]) -> T:
    """Runs in the child."""
    with suppress(ValueError, OSError):  # The broker's own limit is lower, or macOS has none.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)  # SIGPROF ends the process.
    try:
        return work()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise
