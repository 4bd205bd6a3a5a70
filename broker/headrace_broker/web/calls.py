"""What a route is given, and how it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar
from uuid import UUID

import msgspec
from aiohttp import web

from headrace.errors import topic_not_found
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.service import Feed
from headrace_broker.net.gate import Held, Visit
from headrace_broker.node import Node

T = TypeVar("T")

_SLICE_BYTES = 1 << 20


@dataclass(frozen=True)
class Call:
    """A whole request, from someone who has logged in."""

    feed: Feed
    caller: Caller
    request: web.Request
    body: bytes
    visit: Visit

    @property
    def node(self) -> Node:
        return self.feed.node

    @property
    def path(self) -> Mapping[str, str]:
        return self.request.match_info

    def topic(self, operation: Op, which: str | UUID) -> Topic:
        """Return a topic that the caller has this right on. Without it, none is said to exist."""
        topics = self.node.topics
        if isinstance(which, UUID):
            self.caller.require_by_id(operation, (topic := topics.with_id(which)).name)
            return topic
        self.caller.require(operation, Resource.TOPIC, name := which)
        if name not in topics.by_name:
            missing = topic_not_found(name, filter(self.caller.sees, topics.by_name))
            raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, str(missing))
        return topics.by_name[name]

    def unpacked(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self.body, type=kind)

    async def json(self, message: object) -> web.StreamResponse:
        return await self.send([msgspec.json.encode(message)], "application/json")

    async def packed(self, message: object) -> web.StreamResponse:
        return await self.send([msgspec.msgpack.encode(message)], "application/msgpack")

    async def send(self, parts: Sequence[bytes | memoryview], kind: str) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": kind})
        response.content_length = size_bytes = sum(map(len, parts))
        self.visit.is_busy = False  # It is now the broker that waits.
        self.visit.hold(Held.UNSENT, size_bytes)
        await response.prepare(self.request)
        for part in parts:
            for start in range(0, len(part), _SLICE_BYTES):
                await response.write(memoryview(part)[start : start + _SLICE_BYTES])
        await response.write_eof()
        return response
