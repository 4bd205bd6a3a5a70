"""Opens S3-compatible storage, for the broker's object tier and for flows. Requires obstore."""

import random
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore.store import S3Store

from headrace.units import KIB, MIB

if TYPE_CHECKING:
    from obstore.store import RetryConfig

MAX_RANGE_BYTES = 8 * MIB
"""The most that one request may download."""
_MIN_BYTES_PER_S = 32 * KIB
"""The slowest transfer that is allowed to finish. Four at once come to 1 Mbit/s."""
_BASE_TIMEOUT = timedelta(seconds=20)
"""The time allowed for a request, on top of the time to transfer its bytes."""
_CONNECT_TIMEOUT = timedelta(seconds=5)
_FEW_RETRIES: "RetryConfig" = {"max_retries": 2, "retry_timeout": _BASE_TIMEOUT}
"""Retries are few, because callers retry too, and a reader should soon learn of an outage."""
_MANY_RETRIES: "RetryConfig" = {
    "max_retries": 24,  # With this backoff, about two minutes of refusals.
    "retry_timeout": timedelta(minutes=10),  # A retry reuses its signature, which lasts for 15.
    "backoff": {
        "init_backoff": timedelta(seconds=0.2),
        "max_backoff": timedelta(seconds=8),
        "base": 4,
    },
}
PATIENCE_S = 120.0
"""How long a request is repeated while the server is busy."""
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.25, 8.0
_BUSY_STATUS = re.compile(r"status code: (408|429|50[0234])")
_MAX_CAUSE_CHARACTERS = 400
_OBJECT = re.compile(r"\S*[0-9a-f]{32}[^\s:]*")
"""Matches an object's key or URL, which is so long that it would crowd the cause out of an
error."""
_SYSTEM_ERROR = re.compile(r'message: "([^"]+)"')


class Keys(NamedTuple):
    """Static S3 credentials."""

    access_key_id: str | None
    secret_access_key: str | None
    token: str | None


def open_bucket(
    url: str,
    *,
    endpoint: str | None,
    region: str | None,
    keys: Keys | None,
    upload_bytes: int = 0,
    multipart: bool = False,
) -> S3Store:
    """Return a client for a bucket, without sending any request.

    With no `keys`, obstore looks for credentials on the host: a pod's role, or instance metadata.

    Uploads need a client of their own, with `upload_bytes` set to the most that one request sends.
    obstore's `read_timeout` starts with the request, so it has to allow for sending all those
    bytes. A client for `multipart` uploads retries for longer, since its caller cannot resend one
    part.
    """
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    # Set the endpoint under both its names, or an environment variable could override it.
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
            "read_timeout": _time_for(upload_bytes),
            "timeout": _time_for(upload_bytes or MAX_RANGE_BYTES),
        },
        retry_config=_MANY_RETRIES if multipart else _FEW_RETRIES,
        **options,
    )


def _time_for(size_bytes: int) -> timedelta:
    return _BASE_TIMEOUT + timedelta(seconds=size_bytes / _MIN_BYTES_PER_S)


def is_throttled(error: Exception) -> bool:
    """Return whether the server asked for a later retry, as with 503 SlowDown."""
    return bool(_BUSY_STATUS.search(str(error)))


def pauses_s(patience_s: float) -> Iterator[float]:
    """Yield how long to wait before each retry: exponential backoff, with jitter."""
    deadline, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while time.monotonic() < deadline:
        yield random.uniform(pause_s / 2, pause_s)
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)


def cause_of(error: Exception, keys: Keys | None) -> str:
    """Summarise an obstore error in one line, with any credentials redacted."""
    summary, _, details = str(error).partition("\n\n")
    causes = [_OBJECT.sub("an object", summary), *_SYSTEM_ERROR.findall(details)]
    text = " ".join(": ".join(causes).split())
    for secret in filter(None, keys or ()):  # A server's error may quote the request.
        text = text.replace(secret, "***")
    return text[:_MAX_CAUSE_CHARACTERS]
