"""Waiting on a socket whose other end may be at work or frozen, and ending such waits early."""

import io
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from http.client import HTTPResponse
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

Watch = Callable[[], None]
"""Called while nothing arrives. It raises if there is no point in waiting any longer."""

_QUIET_S = 1.0
_bound: "ContextVar[Cancellation | None]" = ContextVar("cancellation", default=None)


class Cancellation:
    """Ends the waits of the threads that are bound to it, by shutting their sockets down."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self._connections: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.RLock()  # A finalizer may ask for a cancellation at any point.

    def bind(self) -> None:
        """Make this the calling thread's, for good."""
        _bound.set(self)

    def cover(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.add(connection)
        if self.requested.is_set():
            self.request()

    def request(self) -> None:
        self.requested.set()
        with self._lock:
            for connection in self._connections:
                with suppress(OSError):  # An SSLSocket's own method is not safe during a read.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)


def make_cancellable(connection: socket.socket) -> None:
    """Let the calling thread's cancellation, if it has one, shut a new connection down."""
    if cancellation := _bound.get():
        cancellation.cover(connection)


def cancelled() -> threading.Event:
    """Return what is set when the calling thread should give up."""
    cancellation = _bound.get()
    return cancellation.requested if cancellation else threading.Event()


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
