"""A client for a broker's HTTP API, which turns error statuses into Headrace's exceptions."""

import json
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ssl import SSLEOFError
from typing import Any, cast
from urllib.parse import quote, urlencode

from headrace.connection.address import Endpoint
from headrace.connection.credentials import Credentials, tls_context
from headrace.connection.waiting import Watch, WatchedResponse, make_cancellable
from headrace.errors import (
    AccessDenied,
    BrokerUnavailable,
    DataError,
    Error,
    GroupNotEmpty,
    InvalidArgument,
    SnapshotUnavailable,
    TopicNotFound,
)

TIMEOUT_S = 30.0
CONNECT_TIMEOUT_S = 4.0
_MAX_URL_BYTES = 8190
"""The broker's limit, which is aiohttp's."""
ERRORS: dict[int, type[Error]] = {
    400: InvalidArgument,
    401: AccessDenied,
    403: AccessDenied,
    404: TopicNotFound,
    409: GroupNotEmpty,
    410: SnapshotUnavailable,
    413: InvalidArgument,
    422: DataError,
}


class ClusterUnsettled(BrokerUnavailable):
    """A temporary failure, as during a failover, which the broker marked with `Retry-After`."""


class WebClient:
    """A keep-alive connection to one broker's HTTP listener. One thread at a time may use it.

    The connection is opened on demand, including after a failure or `close`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        credentials: Credentials,
        *,
        timeout_s: float = TIMEOUT_S,
        watch: Watch | None = None,
    ) -> None:
        """`watch` is a liveness probe to call during long waits.

        A caller that passes one has other brokers to try, so the connect timeout is short.
        """
        self.endpoint = endpoint
        self._timeout_s = timeout_s
        connect_s = min(timeout_s, CONNECT_TIMEOUT_S) if watch else timeout_s
        self._connection = (
            HTTPSConnection(*endpoint, timeout=connect_s, context=context)
            if (context := tls_context(credentials, endpoint.host))
            else HTTPConnection(*endpoint, timeout=connect_s)
        )
        if watch:
            self._connection.response_class = cast(Any, partial(WatchedResponse, watch))
        self._credentials = credentials
        self._headers = {}
        if credentials.user:
            pair = f"{credentials.user}:{credentials.password}".encode()
            self._headers["Authorization"] = f"Basic {b64encode(pair).decode()}"

    def close(self) -> None:
        self._connection.close()

    def call(self, method: str, *path: str, body: bytes | None = None) -> bytes:
        with self.request(method, *path, body=body) as response:
            return response.read()

    def get_json(self, *path: str, **query: object) -> Any:
        with self.request("GET", *path, query=query) as response:
            return json.loads(response.read())

    @contextmanager
    def request(
        self,
        method: str,
        *path: str,
        body: bytes | None = None,
        query: Mapping[str, object] | None = None,
    ) -> Iterator[HTTPResponse]:
        """Send a request under `/api/v1/`, and yield the response. Any status but 200 raises."""
        url = "/api/v1/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        url += f"?{urlencode(query)}" if query else ""
        if len(url) > _MAX_URL_BYTES:
            raise InvalidArgument(
                f"{max(path, key=len)!r} is too long for the broker's HTTP API; use a shorter name"
            )
        with self.exchange(method, url, body) as response:
            if response.status != 200:
                raise _refusal(response)
            yield response

    @contextmanager
    def exchange(self, method: str, url: str, body: bytes | None) -> Iterator[HTTPResponse]:
        """Send a request to any path, and yield the response, whatever its status."""
        try:
            yield self._send(method, url, body)
        except (OSError, HTTPException) as error:
            self.close()
            if isinstance(error, Error):
                raise
            raise BrokerUnavailable(
                f"the broker's HTTP port, {self.endpoint}, does not answer ({error}); "
                "check that the broker is running and that this port can be reached too"
            ) from error

    def _send(self, method: str, url: str, body: bytes | None) -> HTTPResponse:
        reused = self._connection.sock is not None
        if self._credentials.has_token:
            self._headers["Authorization"] = f"Bearer {self._credentials.current_token()}"
        try:
            if not reused:
                self._connection.connect()
                make_cancellable(self._connection.sock)
                self._connection.sock.settimeout(self._timeout_s)
                # The broker accepts any IP address as `Host`, but only the names that it knows.
                peer = Endpoint(*self._connection.sock.getpeername()[:2])
                self._headers["Host"] = str(peer)
            self._connection.request(method, url, body, self._headers)
            return self._connection.getresponse()
        except (ConnectionError, SSLEOFError) as error:
            if not reused or isinstance(error, Error):
                raise
            self.close()  # The broker closed the idle connection, so retry once on a new one.
            return self._send(method, url, body)


def _refusal(response: HTTPResponse) -> Error:
    text = response.read()
    try:
        cause = json.loads(text)["error"]
    except (ValueError, LookupError, TypeError):
        cause = f"the broker answered {response.status} {response.reason}"
    otherwise = ClusterUnsettled if response.getheader("Retry-After") else BrokerUnavailable
    return ERRORS.get(response.status, otherwise)(cause)
