"""The route from which `headrace backup` downloads an archive."""

import logging

from aiohttp import web

from headrace_broker.admin.backup.cut import cut
from headrace_broker.errors import ApiError, Code
from headrace_broker.web.calls import HttpCall

log = logging.getLogger(__name__)


async def download(call: HttpCall) -> web.StreamResponse:
    """Stream a backup to a super user. A failure midway aborts the connection."""
    if not call.caller.is_super:
        raise ApiError(
            Code.CLUSTER_AUTHORIZATION_FAILED,
            "a backup holds every record and every user's keys; log in as one of super_users",
        )
    response = web.StreamResponse(headers={"Content-Type": "application/x-tar"})
    async with cut(call.node) as chunks:
        log.info("sending a backup to %s", call.request.remote)
        # Let `max_idle` close a client that stops reading, which frees the backup's files.
        call.state.is_busy = False
        await response.prepare(call.request)
        try:
            async for chunk in chunks:
                if not call.caller.is_current:
                    call.state.abort()
                call.state.had_activity = True
                await response.write(chunk)
        except ApiError as error:
            log.error("cannot finish a backup: %s", error)
            call.state.abort()
    return response
