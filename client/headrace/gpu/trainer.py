"""One job's processes, and their output."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import IO

from headrace.gpu.jobs import Job
from headrace.units import KIB

_MAX_LINE_BYTES = 64 * KIB
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r(?=.))", re.DOTALL)
"""A bare CR ends a line too, as progress bars use it. One at the very end may be half of CRLF."""
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class Relay:
    """Copies a pipe to one of our own descriptors, a whole line at a time, behind a prefix."""

    def __init__(self, pipe: IO[bytes], target_fd: int, name: str) -> None:
        self.pipe = pipe
        self._target_fd = target_fd
        self._prefix = f"[{name}] ".encode(errors="replace")
        self._rest = b""
        os.set_blocking(pipe.fileno(), False)

    def pump(self) -> bool | None:
        """Say whether anything was there, or return None at the pipe's end."""
        try:
            data = os.read(self.pipe.fileno(), _MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        text, lines, at = self._rest + data, [], 0
        while match := _LINE.match(text, at):
            lines.append(match[0])
            at = match.end()
        self._rest = text[at:]
        self._write(lines)
        if len(self._rest) >= _MAX_LINE_BYTES:
            self._end_line()
        return bool(data) or None

    def close(self) -> None:
        for _ in range(_MAX_LINE_BYTES // KIB):  # A process that has left the group may write on.
            if not self.pump():
                break
        self._end_line()
        self.pipe.close()

    def _end_line(self) -> None:
        self._write([self._rest + b"\n"] if self._rest else [])
        self._rest = b""

    def _write(self, lines: list[bytes]) -> None:
        write_all(self._target_fd, b"".join(self._prefix + line for line in lines))


def write_all(fd: int, data: bytes) -> None:
    with suppress(OSError):  # That nobody reads the logs is no reason to stop training.
        while data:
            data = data[os.write(fd, data) :]


class Trainer:
    """It has a process group of its own, so that a signal reaches its workers, and only once."""

    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        """Raises `OSError` if the command cannot be started."""
        self._process = process = subprocess.Popen(
            job.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=partial(_prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM)) if _prctl else None,
        )
        assert process.stdout
        assert process.stderr
        self.pid = process.pid
        self.relays = [Relay(process.stdout, 1, job.name), Relay(process.stderr, 2, job.name)]

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def exit_code(self) -> int | None:
        """Return its code, as a shell would give it, once it has ended."""
        if (code := self._process.poll()) is None:
            return None
        self.signal(signal.SIGKILL)  # A worker that it left behind would hold on to GPU memory.
        return code if code >= 0 else 128 - code
