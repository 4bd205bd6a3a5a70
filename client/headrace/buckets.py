"""Reaching S3-compatible storage, for the object tier and for flows. It needs obstore."""

import re
from datetime import timedelta
from typing import Any, NamedTuple

from obstore.store import S3Store

_TIMEOUT = timedelta(seconds=60)
_SILENCE = timedelta(seconds=20)
_CONNECT_TIMEOUT = timedelta(seconds=5)
_RETRIES = 2
"""Few, because whoever asked tries again, and a reader should hear of an outage."""
_MAX_CAUSE_CHARACTERS = 400
_OBJECT = re.compile(r"\S*[0-9a-f]{32}[^\s:]*")
"""A key or a URL with one, which would leave no room for the cause."""
_SYSTEM_ERROR = re.compile(r'message: "([^"]+)"')


class Keys(NamedTuple):
    access_key_id: str | None
    secret_access_key: str | None
    token: str | None


def open_bucket(
    url: str, *, endpoint: str | None, region: str | None, keys: Keys | None
) -> S3Store:
    """This sends nothing. With no keys obstore asks the host: for a pod's role, or for metadata."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    # Under both its names, or a variable could overrule the endpoint.
    place = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "region": region}
    options: dict[str, Any] = {name: value for name, value in place.items() if value}
    if keys:
        options["credential_provider"] = lambda: {**keys._asdict(), "expires_at": None}
    return S3Store(
        bucket,
        prefix=prefix or None,
        client_options={
            "allow_http": (endpoint or "").startswith("http:"),
            "connect_timeout": _CONNECT_TIMEOUT,
            "read_timeout": _SILENCE,
            "timeout": _TIMEOUT,
        },
        retry_config={"max_retries": _RETRIES, "retry_timeout": _SILENCE},
        **options,
    )


def cause_of(error: Exception, keys: Keys | None) -> str:
    """Return one of obstore's errors as a line with no secret in it."""
    summary, _, details = str(error).partition("\n\n")
    causes = [_OBJECT.sub("an object", summary), *_SYSTEM_ERROR.findall(details)]
    text = " ".join(": ".join(causes).split())
    for secret in filter(None, keys or ()):  # A server's complaint may quote the request.
        text = text.replace(secret, "***")
    return text[:_MAX_CAUSE_CHARACTERS]
