"""A child process, for work that would hold the GIL too long or could crash the broker.

Work and its outcome travel pickled, over the child's standard input and output. A thread does that
I/O, and pickle's protocol 5 lets it write large buffers without copying them first. So nothing
that the work refers to may change until it returns.
"""

import asyncio
import fcntl
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Self, TypeVar

from headrace.units import MIB

T = TypeVar("T")

_PROTOCOL = 5


class WorkerDied(OSError):
    """The child process ended before it returned a result."""

    def __init__(self, status: int) -> None:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(f"the worker process has died ({cause})")
        self.status = status


class Worker:
    """A child process that runs one job at a time. It starts on first use, and after it dies."""

    def __init__(self, *, niceness: int = 10, environment: Mapping[str, str] | None = None) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(niceness)]
        self._environment = {**os.environ, **(environment or {})}
        self._process: subprocess.Popen[bytes] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            await asyncio.to_thread(_reap, process)

    async def __call__(self, work: Callable[[], T], /) -> T:
        """Return what the work returns, or raise what it raises. Raises `WorkerDied`."""
        if self._process is None or self._process.poll() is not None:
            await self.stop()
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
            )
            _widen(self._process.stdin, self._process.stdout)
        try:
            outcome = await asyncio.to_thread(_exchange, self._process, work)
        except BaseException:
            # After a cancellation the next job would be given this job's outcome.
            await self.stop()
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _widen(*pipes: IO[bytes] | None) -> None:
    """Enlarge pipes from the default 64 KiB, since each fill costs two context switches."""
    if sys.platform == "linux":
        for pipe in filter(None, pipes):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)


def _exchange(process: "subprocess.Popen[bytes]", work: Callable[[], T]) -> T | Exception:
    assert process.stdin
    assert process.stdout
    try:
        pickle.dump(work, process.stdin, _PROTOCOL)
        process.stdin.flush()
        outcome: T | Exception = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        process.kill()
        raise WorkerDied(process.wait()) from None
    return outcome


def _reap(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.wait()


def _serve(niceness: int) -> None:
    # A terminal and systemd signal the whole group. The broker decides when its workers stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.nice(niceness)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(_outcome(pickle.load(sys.stdin.buffer)), sys.stdout.buffer, _PROTOCOL)
            sys.stdout.buffer.flush()


def _outcome(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception as error:
        return error


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
