"""Waiting on a socket whose other end may be at work, or may be frozen."""

import io
import socket
from collections.abc import Callable
from functools import partial
from http.client import HTTPResponse
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

Watch = Callable[[], None]
"""Called while nothing arrives. It raises if there is no point in waiting any longer."""

_QUIET_S = 1.0


def watched(connection: socket.socket, watch: Watch | None, receive: Callable[[], T]) -> T:
    """Return what `receive` does, within the socket's timeout."""
    if watch is None:
        return receive()
    timeout_s, began = connection.gettimeout(), monotonic()
    connection.settimeout(_QUIET_S)
    try:
        while True:
            try:
                return receive()
            except TimeoutError:
                if timeout_s is not None and monotonic() - began >= timeout_s:
                    raise
            watch()
    finally:
        connection.settimeout(timeout_s)


class WatchedResponse(HTTPResponse):
    def __init__(self, watch: Watch, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_WatchedFile(sock, watch, self.fp))


class _WatchedFile(io.RawIOBase):
    """A socket's own file cannot be read again after a timeout. It only keeps the socket open."""

    def __init__(self, connection: socket.socket, watch: Watch, file: io.BufferedReader) -> None:
        self._connection = connection
        self._watch = watch
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return watched(self._connection, self._watch, partial(self._connection.recv_into, buffer))

    def close(self) -> None:
        self._file.close()
        super().close()
