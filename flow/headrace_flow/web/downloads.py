"""Single-use download links, since a browser cannot send the API's token when it saves a file."""

import asyncio
import secrets
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web

from headrace.errors import Error
from headrace.pages import HEADERS
from headrace_flow.contents import Content
from headrace_flow.engine.artifacts import as_one_file
from headrace_flow.errors import NotFound
from headrace_flow.store.store import Store

_LIFE_S = 60
_MAX_OFFERS = 256


class _Offer(NamedTuple):
    content: Content
    name: str
    until: float


class Downloads:
    """The outstanding links. Each expires after `_LIFE_S`, or when `_MAX_OFFERS` newer exist."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offers: dict[str, _Offer] = {}
        self._lock = threading.Lock()

    def offer(self, content: Content, name: str) -> str:
        """Return a relative URL that serves a content once, without the token."""
        ticket = secrets.token_urlsafe(24)
        with self._lock:
            self._offers[ticket] = _Offer(content, name, time.monotonic() + _LIFE_S)
            if len(self._offers) > _MAX_OFFERS:
                del self._offers[next(iter(self._offers))]
        return f"download/{ticket}"

    async def send(self, request: web.Request) -> web.StreamResponse:
        with self._lock:
            offer = self._offers.pop(request.match_info["ticket"], None)
        if offer is None or time.monotonic() > offer.until:
            raise NotFound("this link has been used, or has run out; ask for another")
        name = quote(offer.name + ".tar" * offer.content.is_folder)
        response = web.StreamResponse(headers=HEADERS)
        response.content_type = "application/octet-stream"
        response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
        with await asyncio.to_thread(Store, self._folder) as store:
            chunks = as_one_file(store.blobs, offer.content, offer.name)
            try:
                while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
                    await response.prepare(request)
                    await response.write(chunk)
            except (Error, ConnectionError):
                if not response.prepared:
                    raise
                if request.transport:  # Abort, so that a partial download does not look complete.
                    request.transport.abort()
        return response
