"""A child process for long Python work, which in a thread would keep the GIL from the event loop.

Work and its outcome travel pickled, over the child's standard input and output.
"""

import asyncio
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

T = TypeVar("T")

_LENGTH_BYTES = 8
_NICENESS = 10


class Worker:
    """It starts on first use, and is killed at the end of its `async with` block."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def __call__(self, work: Callable[[], T], /) -> T:
        """Return what the work returns, or raise what it raises."""
        if self._process is None:
            pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
            self._process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                "-m",
                __name__,
                **pipes,  # type: ignore[arg-type]
            )
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        try:
            requests.write(pickle.dumps(work))
            size_bytes = int.from_bytes(await answers.readexactly(_LENGTH_BYTES))
            outcome: T | Exception = pickle.loads(await answers.readexactly(size_bytes))
        except (asyncio.IncompleteReadError, RuntimeError):
            await self.__aexit__()
            raise OSError("the worker process has died") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The broker decides what Ctrl-C means.
    os.nice(_NICENESS)
    with suppress(EOFError, BrokenPipeError):
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                outcome = pickle.dumps(work())
            except Exception as error:
                outcome = pickle.dumps(error)
            sys.stdout.buffer.write(len(outcome).to_bytes(_LENGTH_BYTES) + outcome)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
