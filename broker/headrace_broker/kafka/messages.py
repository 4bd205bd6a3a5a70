"""Requests and responses in any version, through kio.

kio has a class per message and version. Handlers stay free of both: they read a request's
attributes, and answer with plain dicts from which each version takes the fields that it has.
"""

import dataclasses
import io
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import cache
from math import inf
from typing import Any, NamedTuple

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader, entity_writer
from kio.serial.errors import SerialError

from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.bounds import BoundedReader, Malformed, Schema, checked, nested_schema
from headrace_broker.kafka.login import Login
from headrace_broker.net.connection_quotas import ConnectionState
from headrace_broker.node import Node

Fields = Mapping[str, Any]
Body = list[bytes | memoryview]
"""A response without its header. Views in it are sent or copied before the loop runs again."""

CLIENT_ID_AT = 8
_MAX_CLIENT_ID = _MAX_MESSAGE = 1000


@dataclasses.dataclass
class ClientSession:
    """What lasts from one of a connection's requests to the next."""

    address: str
    listener: int
    """Which of the broker's it came to."""
    advertised: tuple[str, int]
    """The address by which this client is to know the broker."""
    state: ConnectionState
    caller: Caller | None
    """None until it has logged in."""
    login: Login | None = None
    has_begun_login: bool = False
    dismissal: str | None = None
    """Why the connection is to close after this answer."""
    is_librdkafka: bool = False
    """Going by the software that its ApiVersions request named."""
    refused_write_at: float = -inf
    """When a batch of this connection's was last refused for a cause that passes."""
    starved: dict[int, int] = dataclasses.field(default_factory=dict)
    """By `id`, the turns of the partitions that the last Fetch had no room for."""

    @property
    def host(self) -> str:
        return f"/{self.address}"  # With the slash that Kafka's tools show.


class Request(NamedTuple):
    key: int
    version: int
    flexible: bool
    client_id: str
    body: Any
    peer: ClientSession

    @property
    def caller(self) -> Caller:
        assert self.peer.caller is not None
        return self.peer.caller

    def respond(self, **fields: Any) -> Body:
        return [encode_response(self.key, self.version, fields)]


class Api(NamedTuple):
    key: int
    versions: range
    handle: Callable[[Node, Request], Awaitable[Body]]
    may_park: bool = False
    """Whether it may wait long. It is then cancelled if its connection closes."""
    parse: Callable[[memoryview, int], Any] | None = None
    """In place of kio."""
    allows_unauthenticated: bool = False
    """Whether it is served before a login."""


def decode_request(frame: memoryview, api: Api, version: int, peer: ClientSession) -> Request:
    """Raises `Malformed`."""
    schema = _request_schema(api.key, version)
    header = BoundedReader(frame, CLIENT_ID_AT)
    client_id = str(header.take(header.length(2)), "utf-8", "replace")[:_MAX_CLIENT_ID]
    if schema.__flexible__:
        header.skip_tags()
    data = frame[header.position :]
    try:
        body = (
            api.parse(data, version)
            if api.parse
            else entity_reader(schema)(checked(schema, data), 0)[0]
        )
    except (SerialError, ValueError, OverflowError) as error:
        raise Malformed(f"a field is invalid: {error}") from None
    return Request(api.key, version, schema.__flexible__, client_id, body, peer)


def in_ms(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)


def failure(refusal: ApiError) -> dict[str, Any]:
    return {"error_code": refusal.code, "error_message": str(refusal)[:_MAX_MESSAGE]}


def outcome(refusal: ApiError | None) -> dict[str, Any]:
    return failure(refusal) if refusal else {"error_code": Code.NONE, "error_message": None}


def encode_response(key: int, version: int, fields: Fields) -> bytes:
    return encode(_response_schema(key, version), {"throttle_time": timedelta(), **fields})


def encode(schema: Schema, fields: Fields) -> bytes:
    buffer = io.BytesIO()
    entity_writer(schema)(buffer, _build(schema, fields))
    return buffer.getvalue()


@cache
def _request_schema(key: int, version: int) -> Schema:
    return load_request_schema(key, version)


@cache
def _response_schema(key: int, version: int) -> Schema:
    return load_response_schema(key, version)


@cache
def _layout(schema: Schema) -> dict[str, Schema | None]:
    return {field.name: nested_schema(field.type) for field in dataclasses.fields(schema)}


def _build(schema: Schema, fields: Fields) -> Any:
    values = {}
    for name, nested in _layout(schema).items():
        if name not in fields:
            continue
        value = fields[name]
        if nested and value is not None:
            one = isinstance(value, Mapping)
            value = _build(nested, value) if one else tuple(_build(nested, each) for each in value)
        values[name] = value
    return schema(**values)
