"""One HTTP connection, as the gate sees it. aiohttp's own protocol does the rest."""

import asyncio
from typing import Any

from headrace_broker.net.connection_quotas import Held, Visit, host_of


class Line(asyncio.Protocol):
    def __init__(self, inner: asyncio.Protocol, visit: Visit) -> None:
        self.visit = visit
        self.login: asyncio.Task[Any] | None = None
        """A request that is waiting for its password to be checked."""
        self._inner = inner

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.host = host_of(transport)
        self.certificate = transport.get_extra_info("peercert")
        self.visit.connection_made(transport)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.visit.leave()
        if self.login:
            self.login.cancel()
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        visit = self.visit
        visit.has_stirred = True
        visit.hold(Held.RECEIVED, visit.held_bytes[Held.RECEIVED] + len(data), advanced=False)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self.visit.has_stirred = True
        self.visit.hold(Held.UNSENT, self.visit.held_bytes[Held.UNSENT])
        self._inner.resume_writing()
