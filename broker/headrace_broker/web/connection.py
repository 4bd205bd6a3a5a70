"""Applies the broker's connection limits to HTTP connections."""

import asyncio
from typing import Any

from headrace_broker.net.connection_quotas import BufferKind, ConnectionState, host_of


class HttpConnection(asyncio.Protocol):
    """A wrapper of aiohttp's protocol that reports activity and memory to `ConnectionQuotas`."""

    def __init__(self, inner: asyncio.Protocol, state: ConnectionState) -> None:
        self.state = state
        self.login: asyncio.Task[Any] | None = None
        """The task of a request that is being authenticated, to cancel if the client leaves."""
        self._inner = inner

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.host = host_of(transport)
        self.certificate = transport.get_extra_info("peercert")
        self.state.connection_made(transport)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.state.leave()
        if self.login:
            self.login.cancel()
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        state = self.state
        state.had_activity = True
        state.hold(
            BufferKind.RECEIVED, state.held_bytes[BufferKind.RECEIVED] + len(data), advanced=False
        )
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self.state.had_activity = True
        self.state.hold(BufferKind.UNSENT, self.state.held_bytes[BufferKind.UNSENT])
        self._inner.resume_writing()
