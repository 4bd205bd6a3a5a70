"""The HTTP routes. A failure is a JSON object whose `error` names the cause."""

from contextlib import closing, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from headrace.errors import topic_not_found
from headrace.formats import feed
from headrace_broker.cluster.node import Node
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.delivery import Delivery, deliver
from headrace_broker.feed.manifest import make_manifest
from headrace_broker.web.reports import broker_report, topic_report

_STATUS = {Code.UNKNOWN_TOPIC_OR_PARTITION: 404, Code.KAFKA_STORAGE_ERROR: 503}


class Routes:
    """It answers from the start, with 503 until it is given a node."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.app = web.Application(
            middlewares=[self._guard], client_max_size=feed.MAX_REQUEST_BYTES
        )
        self.app.add_routes(
            [
                web.get("/ready", self._ready),
                web.get("/api/v1/broker", self._broker),
                web.get("/api/v1/topics", self._topics),
                web.get("/api/v1/topics/{name}", self._topic),
                web.get("/api/v1/feed/manifests/{name}", self._manifest),
                web.post("/api/v1/feed/read", self._read),
            ]
        )

    @property
    def _node(self) -> Node:
        if self.node is None:
            raise Refused(Code.KAFKA_STORAGE_ERROR, "the broker is starting or stopping; try again")
        return self.node

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refused as refusal:
            return web.json_response({"error": str(refusal)}, status=_STATUS.get(refusal.code, 422))
        except msgspec.DecodeError as error:
            return web.json_response({"error": f"the request is malformed: {error}"}, status=400)

    def _named(self, request: web.Request) -> Topic:
        name, topics = request.match_info["name"], self._node.topics.by_name
        if name not in topics:
            raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, str(topic_not_found(name, topics)))
        return topics[name]

    async def _ready(self, request: web.Request) -> web.Response:
        return web.json_response({"ready": True, "cluster_id": self._node.cluster_id})

    async def _broker(self, request: web.Request) -> web.Response:
        return web.json_response(broker_report(self._node))

    async def _topics(self, request: web.Request) -> web.Response:
        topics = self._node.topics.by_name
        return web.json_response([topic_report(topics[name]) for name in sorted(topics)])

    async def _topic(self, request: web.Request) -> web.Response:
        return web.json_response(topic_report(self._named(request)))

    async def _manifest(self, request: web.Request) -> web.Response:
        manifest = await make_manifest(self._node, self._named(request))
        return web.Response(
            body=msgspec.msgpack.encode(manifest), content_type="application/msgpack"
        )

    async def _read(self, request: web.Request) -> web.StreamResponse:
        read = msgspec.msgpack.decode(await request.read(), type=feed.Read)
        with closing(Delivery()) as delivery:
            await deliver(self._node, read, delivery, lease=False)
        parts = delivery.parts()
        response = web.StreamResponse()
        response.content_length = sum(map(len, parts))
        with suppress(ConnectionError):  # The trainer has gone.
            await response.prepare(request)
            for part in parts:
                await response.write(part)
        return response
