"""Two ways to end a blocking socket read before its timeout.

A `Watch` probes the broker each second that no data arrives, to tell a busy broker from a frozen
one. A `Cancellation` lets another thread interrupt the read, as when a stream is closed.
"""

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
"""A liveness probe, called while no data arrives. It raises to abandon the wait."""

_QUIET_S = 1.0
_bound: "ContextVar[Cancellation | None]" = ContextVar("cancellation", default=None)


class Cancellation:
    """A cancellation token that interrupts its threads' reads by shutting down their sockets."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self._connections: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.RLock()  # Re-entrant, because a finalizer may cancel at any point.

    def bind(self) -> None:
        """Attach the calling thread to this token for the rest of the thread's life."""
        _bound.set(self)

    def cover(self, connection: socket.socket) -> None:
        """Register a socket to be shut down on cancellation, at once if that has happened
        already."""
        with self._lock:
            self._connections.add(connection)
        if self.requested.is_set():
            self.request()

    def request(self) -> None:
        self.requested.set()
        with self._lock:
            for connection in self._connections:
                with suppress(OSError):  # `SSLSocket.shutdown` is not safe during a read.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)


def make_cancellable(connection: socket.socket) -> None:
    """Register a new connection with the calling thread's `Cancellation`, if it has one."""
    if cancellation := _bound.get():
        cancellation.cover(connection)


def cancelled() -> threading.Event:
    """Return the event that is set when the calling thread is cancelled."""
    cancellation = _bound.get()
    return cancellation.requested if cancellation else threading.Event()


def watched(connection: socket.socket, watch: Watch | None, receive: Callable[[], T]) -> T:
    """Return `receive()`, calling `watch` after each quiet second, up to the socket's timeout."""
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
    """An HTTP response whose reads call a `Watch` while they wait."""

    def __init__(self, watch: Watch, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_WatchedFile(sock, watch, self.fp))


class _WatchedFile(io.RawIOBase):
    """A raw file that reads from a socket through `watched`.

    The file from `socket.makefile` cannot be read again after a timeout, so it is kept only to hold
    the socket open.
    """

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
