"""Serving Headrace's web pages. They have no build step, and load nothing from elsewhere."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

_SHARED = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# With no inline script and no way to assign markup, a user's text cannot become part of a page.
_POLICY = (
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_routes(folder: Path) -> list[web.RouteDef]:
    """Serve a folder's `index.html` at the root, and its files and the shared ones in /static/."""
    files = {f"/static/{path.name}": path for each in (_SHARED, folder) for path in each.iterdir()}
    files["/"] = files.pop("/static/index.html")
    return [web.get(url, _sender(path)) for url, path in files.items() if path.suffix in _TYPES]


def _sender(path: Path) -> Callable[[web.Request], Awaitable[web.Response]]:
    body, kind = path.read_bytes(), _TYPES[path.suffix]

    async def send(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=HEADERS)

    return send
