"""Decodes requests and encodes responses of any version, with the kio library.

kio has a class for each message and version, which handlers never name. A handler reads the
request's attributes and responds with plain dicts, from which each version takes the fields that it
has.
"""

import dataclasses
import io
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from functools import cache
from math import inf
from typing import Any, NamedTuple

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader, entity_writer
from kio.serial.errors import SerialError

from headrace_broker.access.callers import Caller
from headrace_broker.access.quotas import UNTHROTTLED, Throttle
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.bounds import BoundedReader, Malformed, Schema, checked, nested_schema
from headrace_broker.kafka.fetch_session import FetchSession
from headrace_broker.kafka.login import Login
from headrace_broker.net.connection_quotas import ConnectionState
from headrace_broker.node import Node
from headrace_broker.tiers.slab import Slab

Fields = Mapping[str, Any]
Body = list[bytes | memoryview]
"""A response without its header. Its memoryviews may point into hot blocks, so they must be sent or
copied before the event loop runs again."""

CLIENT_ID_AT = 8
"""The position of the client id in a request frame."""
_MAX_CLIENT_ID = _MAX_MESSAGE = 1000


@dataclasses.dataclass
class ClientSession:
    """The state of a connection that handlers share from one request to the next."""

    address: str
    listener: int
    """The index of the listener that the client connected to."""
    advertised: tuple[str, int]
    """This broker's address, as advertised to this client."""
    state: ConnectionState
    fetch_session: FetchSession
    caller: Caller | None
    """The authenticated user, or None until the client has authenticated."""
    login: Login | None = None
    has_begun_login: bool = False
    dismissal: str | None = None
    """A handler sets this to a reason, to have the connection closed after its response."""
    is_librdkafka: bool = False
    """Whether the client's ApiVersions request named librdkafka or one of its bindings."""
    refused_write_at: float = -inf
    """When a batch last failed with NOT_LEADER_OR_FOLLOWER or NOT_ENOUGH_REPLICAS."""
    slabs: Sequence[Slab] = ()
    """A handler sets this to the slabs that the views in its response point into."""

    @property
    def host(self) -> str:
        return f"/{self.address}"  # With the slash that Kafka's tools show.


class Request(NamedTuple):
    """A decoded request, with the session that it came from."""

    key: int
    version: int
    flexible: bool
    client_id: str
    body: Any
    peer: ClientSession
    throttle: Throttle = UNTHROTTLED
    throttle_s: float = 0.0
    """The time for which the connection will be muted after the response."""
    on_response: Callable[[Fields], None] | None = None

    @property
    def caller(self) -> Caller:
        assert self.peer.caller is not None
        return self.peer.caller

    def respond(self, **fields: Any) -> Body:
        if self.on_response:
            self.on_response(fields)
        if self.throttle_s:
            fields["throttle_time"] = timedelta(milliseconds=throttle_ms(self.throttle_s))
        return [encode_response(self.key, self.version, fields)]


class Api(NamedTuple):
    """One Kafka API that the broker serves: its key, its versions and its handler."""

    key: int
    versions: range
    handle: Callable[[Node, Request], Awaitable[Body]]
    may_park: bool = False
    """Whether the handler may wait for long. Such a handler is cancelled if its connection
    closes."""
    parse: Callable[[memoryview, int], Any] | None = None
    """A parser for the request's body, to use in place of kio."""
    allows_unauthenticated: bool = False
    """Whether the API is served before the client has authenticated."""


def decode_request(frame: memoryview, api: Api, version: int, peer: ClientSession) -> Request:
    """Decode a frame's header and body. Raises `Malformed`."""
    schema = _request_schema(api.key, version)
    client_id = read_client_id(header := BoundedReader(frame, CLIENT_ID_AT))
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


def read_client_id(header: BoundedReader) -> str:
    return str(header.take(header.length(2)), "utf-8", "replace")[:_MAX_CLIENT_ID]


def throttle_ms(delay_s: float) -> int:
    return min(round(1000 * delay_s), 2**31 - 1)


def in_ms(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)


def failure(refusal: ApiError) -> dict[str, Any]:
    """Return a response's `error_code` and `error_message` fields for an error."""
    return {"error_code": refusal.code, "error_message": str(refusal)[:_MAX_MESSAGE]}


def outcome(refusal: ApiError | None) -> dict[str, Any]:
    """As `failure`, but None gives the fields for success."""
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
