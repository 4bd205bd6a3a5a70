"""Which HTTP requests change something, and how each reads in the audit log."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from headrace_broker.access.quotas import user_of
from headrace_broker.errors import ApiError
from headrace_broker.feed.statuses import http_status
from headrace_broker.web.calls import HttpCall

_NOT_CHANGES = re.compile(
    r"/api/v1/(feed/.*|topics/\{name\}/records)|/registry/(compatibility/.*|subjects/\{subject\})"
)
"""The routes at which a POST only reads, or is a client's ordinary work."""
_BACKUP = "/api/v1/backup"
_KINDS = {"topics": "topic", "groups": "group"}
_MAX_BODY_BYTES = 8192


@contextmanager
def auditing(call: HttpCall) -> Iterator[None]:
    """Record the request that is served within, if it is a change that the caller may make."""
    method, resource = call.request.method, call.request.match_info.route.resource
    route = resource.canonical if resource else ""
    is_change = method != "GET" and not (method != "DELETE" and _NOT_CHANGES.fullmatch(route))
    if not ((is_change or route == _BACKUP) and call.node.audit.path):
        yield
        return
    body = _body_of(call)
    details = {**call.path, **body} | (
        {"query": call.request.rel_url.raw_query_string} if call.request.query else {}
    )
    entry = (user_of(call.caller), call.host, f"{method} {route}", _resource(route, details))
    try:
        yield
    except ConnectionError:  # The change was made, and only its response failed.
        call.node.audit.change(*entry, details)
        raise
    except Exception as error:
        if not (isinstance(error, ApiError) and http_status(error) == 403):  # That is a refusal.
            call.node.audit.change(*entry, details, error=str(error) or type(error).__name__)
        raise
    call.node.audit.change(*entry, details)


def _body_of(call: HttpCall) -> dict[str, Any]:
    if not call.body:
        return {}
    try:
        return {"body": msgspec.json.decode(call.body[:_MAX_BODY_BYTES])}
    except (ValueError, RecursionError):
        return {"body": call.body[:_MAX_BODY_BYTES].decode(errors="replace")}


def _resource(route: str, details: dict[str, Any]) -> str:
    if route.startswith("/registry/"):
        return f"subject:{details['subject']}" if "subject" in details else "registry"
    section, body = route.split("/")[3], details.get("body")
    name = details.get("name") or (body.get("name") if isinstance(body, dict) else None)
    return f"{_KINDS[section]}:{name}" if section in _KINDS else section
