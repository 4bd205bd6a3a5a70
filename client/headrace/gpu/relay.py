"""Copies a job's output to our own, with the job's name before each line."""

import os
import re
from contextlib import suppress
from typing import IO

from headrace.units import KIB

_MAX_LINE_BYTES = 64 * KIB
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r(?=.))", re.DOTALL)
"""One line. A bare CR ends one too, for progress bars, unless it is last and may be half a CRLF."""


class OutputRelay:
    """A copier of one pipe to one of our file descriptors, in whole lines, each with a prefix."""

    def __init__(self, pipe: IO[bytes], target_fd: int, name: str) -> None:
        self.pipe = pipe
        self._target_fd = target_fd
        self._prefix = f"[{name}] ".encode(errors="replace")
        self._rest = b""
        os.set_blocking(pipe.fileno(), False)

    def pump(self) -> bool | None:
        """Copy what is ready. Return True if there was data, False if not, and None at EOF."""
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
        # Bound the draining, since a process that could not be killed may keep writing.
        for _ in range(_MAX_LINE_BYTES // KIB):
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
    with suppress(OSError):  # A closed log reader must not stop the training.
        while data:
            data = data[os.write(fd, data) :]
