"""The HTTP listener, whose connections count against the same limits as Kafka's."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from headrace_broker.net.connection_quotas import Gate, Visit, attach
from headrace_broker.net.tls import Tls
from headrace_broker.web import metrics
from headrace_broker.web.connection import Line
from headrace_broker.web.http_app import Door

_GRACE_S = 1.0


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request by quoting it, with any password that it holds."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


log = logging.getLogger(__name__)
log.addFilter(_is_ours)


@asynccontextmanager
async def serve_http(
    listener: socket.socket, door: Door, gate: Gate, tls: Tls
) -> AsyncIterator[None]:
    door.app[metrics.TLS] = tls
    runner = web.AppRunner(
        door.app, access_log=None, logger=log, auto_decompress=False, shutdown_timeout=_GRACE_S
    )
    await runner.setup()

    async def serve(connection: socket.socket, visit: Visit) -> None:
        await attach(connection, visit, Line(cast(web.Server, runner.server)(), visit), tls.http)

    try:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(gate.accept(listener, serve))
            yield
            accepting.cancel()
    finally:
        await runner.cleanup()
