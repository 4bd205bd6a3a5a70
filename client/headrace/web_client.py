"""A connection to a broker's HTTP door."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

from headrace.address import Endpoint
from headrace.errors import (
    BrokerUnavailable,
    DataError,
    Error,
    GroupNotEmpty,
    InvalidArgument,
    SnapshotUnavailable,
    TopicNotFound,
)

TIMEOUT_S = 30.0
ERRORS: dict[int, type[Error]] = {
    400: InvalidArgument,
    404: TopicNotFound,
    409: GroupNotEmpty,
    410: SnapshotUnavailable,
    422: DataError,
}


class WebClient:
    """One thread at a time may use it. It connects on use, also after a failure or `close`."""

    def __init__(self, endpoint: Endpoint, *, timeout_s: float = TIMEOUT_S) -> None:
        self.endpoint = endpoint
        self._connection = HTTPConnection(*endpoint, timeout=timeout_s)

    def close(self) -> None:
        self._connection.close()

    def call(self, method: str, *path: str, body: bytes | None = None) -> bytes:
        with self.request(method, *path, body=body) as response:
            return response.read()

    def get_json(self, *path: str) -> Any:
        return json.loads(self.call("GET", *path))

    @contextmanager
    def request(self, method: str, *path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        url = "/api/v1/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        try:
            response = self._send(method, url, body)
            if response.status != 200:
                raise _refusal(response)
            yield response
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
        try:
            self._connection.request(method, url, body)
            return self._connection.getresponse()
        except ConnectionError:
            if not reused:
                raise
            self.close()  # The broker had closed it while it was idle.
            return self._send(method, url, body)


def _refusal(response: HTTPResponse) -> Error:
    text = response.read()
    try:
        cause = json.loads(text)["error"]
    except (ValueError, LookupError, TypeError):
        cause = f"the broker answered {response.status} {response.reason}"
    return ERRORS.get(response.status, BrokerUnavailable)(cause)
