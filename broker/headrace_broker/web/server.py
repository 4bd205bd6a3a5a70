"""The HTTP listener."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from headrace_broker.web.routes import Routes

_GRACE_S = 1.0


@asynccontextmanager
async def serve_http(listener: socket.socket) -> AsyncIterator[Routes]:
    routes = Routes()
    runner = web.AppRunner(routes.app, access_log=None, shutdown_timeout=_GRACE_S)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield routes
    finally:
        await runner.cleanup()
