"""Copying a job's output to our own, with its name before each line."""

import os
import re
from contextlib import suppress
from typing import IO

from headrace.units import KIB

_MAX_LINE_BYTES = 64 * KIB
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r(?=.))", re.DOTALL)
"""A bare CR ends a line too, as progress bars use it. One at the very end may be half of CRLF."""


class OutputRelay:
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
        for _ in range(_MAX_LINE_BYTES // KIB):  # A process that could not be killed may write on.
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
