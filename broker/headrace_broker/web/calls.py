"""`HttpCall`, the argument of every route handler, with its helpers for parsing and responding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar
from urllib.parse import unquote_to_bytes
from uuid import UUID

import msgspec
from aiohttp import web

from headrace.errors import topic_not_found
from headrace.pages import HEADERS
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.access.quotas import HTTP_CLIENT_ID, TRAINER_CLIENT_ID, WAIT_S, Throttle
from headrace_broker.admin.metrics_history import MetricsHistory
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.service import Feed
from headrace_broker.metadata.topics import INTERNAL, Topic
from headrace_broker.net.connection_quotas import BufferKind, ConnectionState
from headrace_broker.node import Node
from headrace_broker.rate_limits import RateLimit

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_SLICE_BYTES = 1 << 20


class ListQuery(msgspec.Struct, forbid_unknown_fields=True):
    """The query parameters of the routes that report topics and groups."""

    summary: bool = False
    """Whether to return totals in place of each partition's details."""


@dataclass(frozen=True)
class HttpCall:
    """An authenticated request, whose body has been read in full."""

    feed: Feed
    caller: Caller
    request: web.Request
    body: bytes
    state: ConnectionState
    history: MetricsHistory
    host: str

    @property
    def node(self) -> Node:
        return self.feed.node

    @property
    def path(self) -> Mapping[str, str]:
        return self.request.match_info

    @property
    def throttle(self) -> Throttle:
        is_trainer = self.request.path.startswith("/api/v1/feed/")
        client_id = TRAINER_CLIENT_ID if is_trainer else HTTP_CLIENT_ID
        return self.node.client_quotas.throttle(self.caller, client_id)

    async def wait_for(self, limit: RateLimit | None, amount: float = 0) -> None:
        """Wait until a quota has room, and charge it. Raises `ApiError` after `WAIT_S`."""
        if limit and not await limit.admit(amount, timeout_s=WAIT_S):
            cause = "this client is over its quota; try again later, and see `headrace quota list`"
            raise ApiError(Code.THROTTLING_QUOTA_EXCEEDED, cause)

    def topic(self, operation: Op, which: str | UUID) -> Topic:
        """Return a topic by name or id, if the caller may perform `operation` on it.

        Raises `ApiError`. A caller who may not is not told whether the named topic exists.
        """
        topics = self.node.topics
        if isinstance(which, UUID):
            self.caller.require_by_id(operation, (topic := topics.with_id(which)).name)
            return topic
        self.caller.require(operation, Resource.TOPIC, name := which)
        if name not in topics.by_name:
            missing = topic_not_found(name, filter(self.caller.sees, topics.by_name))
            raise ApiError(Code.UNKNOWN_TOPIC_OR_PARTITION, str(missing))
        return topics.by_name[name]

    def visible_topics(self) -> list[Topic]:
        """Return the topics that the caller may see, in order of name, without internal ones."""
        topics = self.node.topics.by_name
        return [topics[name] for name in filter(self.caller.sees, sorted(topics.keys() - INTERNAL))]

    def query(self, kind: type[T]) -> T:
        """Parse the query string into a struct. The fields in `kind.repeated` become lists."""
        # Raise on invalid UTF-8. aiohttp would replace those bytes, so that different record keys
        # would become the same key.
        unquote_to_bytes(self.request.rel_url.raw_query_string).decode()
        given, lists = self.request.query, getattr(kind, "repeated", ())
        values = {name: given.getall(name) if name in lists else given[name] for name in given}
        return msgspec.convert(values, kind, strict=False)

    def unpacked(self, kind: type[T]) -> T:
        """Decode the request's body as msgpack."""
        return msgspec.msgpack.decode(self.body, type=kind)

    async def json(self, message: object, *, status: int = 200) -> web.StreamResponse:
        return await self.send([msgspec.json.encode(message)], "application/json", status)

    async def packed(self, message: object) -> web.StreamResponse:
        """Send a msgpack response."""
        return await self.send([msgspec.msgpack.encode(message)], "application/msgpack")

    async def stream(self, response: web.StreamResponse, chunk: bytes) -> None:
        """Send one chunk of a response whose length is not known in advance."""
        self.state.is_busy = False
        self.state.hold(BufferKind.UNSENT, len(chunk))
        await response.prepare(self.request)
        await response.write(chunk)
        self.state.is_busy = True

    async def send(
        self, parts: Sequence[bytes | memoryview], kind: str, status: int = 200
    ) -> web.StreamResponse:
        """Send a whole response, whose content type is `kind`."""
        response = web.StreamResponse(status=status, headers=HEADERS | {"Content-Type": kind})
        response.content_length = size_bytes = sum(map(len, parts))
        # From here the broker waits for the client, so `max_idle` applies.
        self.state.is_busy = False
        self.state.hold(BufferKind.UNSENT, size_bytes)
        await response.prepare(self.request)
        for part in parts:
            for start in range(0, len(part), _SLICE_BYTES):
                await response.write(memoryview(part)[start : start + _SLICE_BYTES])
        await response.write_eof()
        return response
