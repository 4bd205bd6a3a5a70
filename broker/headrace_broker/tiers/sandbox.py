"""Child processes that apply clients' filters, decode their rows and parse their schemas.

A client chooses the types, values and bytes that a library works on, so it can make pyarrow crash,
allocate terabytes or run for hours. In the sandbox, any of those ends only one child process, and
the client's request fails with an error that clients do not retry.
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

WORKERS = max(2, min((os.cpu_count() or 1) // 2, 8))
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


class WorkerCrashed(ApiError):
    """A child process died of its work, or ran out of memory."""


class Sandbox:
    """A small pool of child processes that run picklable calls under memory and CPU limits."""

    def __init__(
        self,
        *,
        task: str = "a step of a stream's query",
        fix: str = _FIX,
        max_cpu_s: int = _MAX_CPU_S,
    ) -> None:
        """`task` and `fix` word the error for a call that exceeds a limit."""
        self._task, self._fix, self._max_cpu_s = task, fix, max_cpu_s
        self.turns = asyncio.Semaphore(_WAITING_READS)
        """Limits concurrent filtered reads. If they shared `ConnectionQuotas.turns`, they would
        hold up reads that need no worker."""
        self._slots = asyncio.Semaphore(WORKERS)
        self._idle: list[tuple[float, Worker]] = []
        """Idle workers, each with its time of last use. The newest is reused first, so that surplus
        workers time out."""

    async def __call__(self, work: Callable[[], T], /) -> T:
        """Run `work` in a child process, and return its result. Raises `ApiError`."""
        async with self._slots:
            worker = self._idle.pop()[1] if self._idle else _new_worker()
            try:
                return await worker(partial(_within_limits, work, self._max_cpu_s))
            except MemoryError:
                await worker.stop()
                is_slow, cause = False, f"needs over {format_size(_MAX_MEMORY_BYTES)} of memory"
            except OSError as error:
                if not isinstance(error, WorkerDied) or error.status == -signal.SIGKILL:
                    raise ApiError(Code.KAFKA_STORAGE_ERROR, f"cannot query: {error}") from error
                is_slow = error.status == -signal.SIGPROF
                cause = f"takes over {self._max_cpu_s} s" if is_slow else f"fails, since {error}"
            finally:
                self._idle.append((monotonic(), worker))
        warn_seldom(message := f"{self._task} {cause}; {self._fix}")
        raise (ApiError if is_slow else WorkerCrashed)(Code.INVALID_REQUEST, message)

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


def _within_limits(work: Callable[[], T], max_cpu_s: int) -> T:
    """Set the memory and CPU limits, and run `work`. This is called in the child process."""
    # Setting the limit fails if the inherited one is lower, and on macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # SIGPROF ends the process.
    try:
        return work()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise
