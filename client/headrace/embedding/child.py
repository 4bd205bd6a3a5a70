"""A base class for server processes that are monitored through their logs."""

import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, Any, Self, TypeVar

from headrace.errors import Error
from headrace.process import ProcessTree, kill_with_descendants

T = TypeVar("T")

_POLL_S = 0.01
_STOP_TIMEOUT_S = 60


def _popen(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)


class Child(ABC):
    """A child process that is stopped when its `with` block ends.

    The child inherits no `HEADRACE_*` variable, so its settings come from its command alone.
    """

    name: str
    launch: Callable[..., subprocess.Popen[bytes] | ProcessTree] = _popen

    def __init__(self, command: Sequence[str], log: IO[bytes], **options: object) -> None:
        """Start the process, with its output going to `log`. `options` are passed to `launch`."""
        env = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        self.process = type(self).launch(
            command, stdout=log, stderr=subprocess.STDOUT, env=env, **options
        )

    @property
    @abstractmethod
    def log(self) -> str: ...

    def wait_for(self, condition: Callable[[], T | None], what: str, timeout_s: float = 90) -> T:
        """Poll until `condition` returns something true, and return that.

        Raises `Error`, quoting the log, if the process exits or the time runs out first.
        """
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                last_lines = " ".join(self.log.strip().splitlines()[-3:])
                raise Error(f"{self.name} did not {what}; its log ends: {last_lines}")
            time.sleep(_POLL_S)
        return result

    def stop(self) -> int:
        """Send SIGTERM and return the exit code. If the wait fails, kill the tree and re-raise."""
        self.process.terminate()
        try:
            return self.process.wait(_STOP_TIMEOUT_S)
        except BaseException:
            kill_with_descendants(self.process.pid)
            self.process.wait()
            raise

    def kill(self) -> None:
        """Kill the process as a crash would. Its children survive, unless it is a `ProcessTree`."""
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
