"""The HTTP listener, whose connections count against the same limits as Kafka's."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from headrace_broker.net.connection_quotas import ConnectionQuotas, ConnectionState, attach
from headrace_broker.net.tls import Tls
from headrace_broker.web import metrics
from headrace_broker.web.connection import HttpConnection
from headrace_broker.web.http_app import HttpApp

_GRACE_S = 1.0


def _is_ours(record: logging.LogRecord) -> bool:
    """Filter out logs of clients' errors. aiohttp quotes a malformed request, with its password."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


log = logging.getLogger(__name__)
log.addFilter(_is_ours)


@asynccontextmanager
async def serve_http(
    listener: socket.socket, http_app: HttpApp, quotas: ConnectionQuotas, tls: Tls
) -> AsyncIterator[None]:
    """Serve HTTP until the context exits."""
    http_app.app[metrics.TLS] = tls
    runner = web.AppRunner(
        http_app.app, access_log=None, logger=log, auto_decompress=False, shutdown_timeout=_GRACE_S
    )
    await runner.setup()

    async def serve(connection: socket.socket, state: ConnectionState) -> None:
        await attach(
            connection, state, HttpConnection(cast(web.Server, runner.server)(), state), tls.http
        )

    try:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(quotas.accept(listener, serve))
            yield
            accepting.cancel()
    finally:
        await runner.cleanup()
