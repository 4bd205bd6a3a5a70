"""The HTTP routes. A failure is a JSON object whose `error` names the cause."""

from contextlib import closing, suppress
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from headrace.errors import InvalidArgument, topic_not_found
from headrace.formats import feed as messages
from headrace.names import check_snapshot_name
from headrace_broker.cluster.topics import INTERNAL, Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.delivery import Delivery, http_status
from headrace_broker.feed.service import Feed
from headrace_broker.log.partition import now_ms
from headrace_broker.web.groups import Reset, group_report, reset_group
from headrace_broker.web.reports import broker_report, snapshot_report, topic_report

T = TypeVar("T")

_SNAPSHOT = "/api/v1/topics/{name}/snapshots/{snapshot:[^/]+}"
_GROUP = "/api/v1/groups/{name:[^/]+}"


class _Pinning(msgspec.Struct):
    pinned: bool | None = None


class Routes:
    """It answers from the start, with 503 until it is given a feed."""

    def __init__(self) -> None:
        self.feed: Feed | None = None
        self.app = web.Application(
            middlewares=[self._guard], client_max_size=messages.MAX_REQUEST_BYTES
        )
        self.app.add_routes(
            [
                web.get("/ready", self._ready),
                web.get("/api/v1/broker", self._broker),
                web.get("/api/v1/topics", self._topics),
                web.get("/api/v1/topics/{name}", self._topic),
                web.get("/api/v1/topics/{name}/snapshots", self._snapshots),
                web.put(_SNAPSHOT, self._change_snapshot),
                web.patch(_SNAPSHOT, self._change_snapshot),
                web.delete(_SNAPSHOT, self._change_snapshot),
                web.get("/api/v1/groups", self._groups),
                web.get(_GROUP, self._group),
                web.delete(_GROUP, self._delete_group),
                web.put(f"{_GROUP}/offsets", self._reset_group),
                web.get("/api/v1/feed/schemas/{name}", self._schemas),
                web.post("/api/v1/feed/open", self._open),
                web.post("/api/v1/feed/close", self._close),
                web.post("/api/v1/feed/follow", self._follow),
                web.post("/api/v1/feed/manifest", self._manifest),
                web.post("/api/v1/feed/read", self._read),
            ]
        )

    @property
    def _feed(self) -> Feed:
        if self.feed is None:
            raise Refused(Code.KAFKA_STORAGE_ERROR, "the broker is starting or stopping; try again")
        return self.feed

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refused as refusal:
            return web.json_response({"error": str(refusal)}, status=http_status(refusal))
        except (msgspec.DecodeError, InvalidArgument) as error:
            return web.json_response({"error": f"the request is malformed: {error}"}, status=400)

    def _named(self, name: str) -> Topic:
        topics = self._feed.node.topics.by_name
        if name not in topics:
            raise Refused(Code.UNKNOWN_TOPIC_OR_PARTITION, str(topic_not_found(name, topics)))
        return topics[name]

    async def _ready(self, request: web.Request) -> web.Response:
        return web.json_response({"ready": True, "cluster_id": self._feed.node.cluster_id})

    async def _broker(self, request: web.Request) -> web.Response:
        return web.json_response(broker_report(self._feed.node))

    async def _topics(self, request: web.Request) -> web.Response:
        topics = self._feed.node.topics.by_name
        return web.json_response(
            [topic_report(topics[name]) for name in sorted(topics.keys() - INTERNAL)]
        )

    async def _topic(self, request: web.Request) -> web.Response:
        return web.json_response(topic_report(self._named(request.match_info["name"])))

    async def _snapshots(self, request: web.Request) -> web.Response:
        names = self._feed.snapshots.names(self._named(request.match_info["name"]))
        return web.json_response([snapshot_report(*pair) for pair in names.items()])

    async def _change_snapshot(self, request: web.Request) -> web.Response:
        pinned = msgspec.json.decode(await request.read() or b"{}", type=_Pinning).pinned
        topic, name = self._named(request.match_info["name"]), request.match_info["snapshot"]
        check_snapshot_name(name)
        snapshots = self._feed.snapshots
        if request.method == "DELETE":
            named = await snapshots.drop(topic, name)
        elif request.method == "PUT":
            named = await snapshots.name(topic, name)
        elif pinned is None:
            raise Refused(Code.INVALID_REQUEST, 'say whether it is to be "pinned"')
        if request.method != "DELETE" and pinned is not None:
            named = await snapshots.pin(topic, name, pinned)
        return web.json_response(snapshot_report(name, named))

    async def _groups(self, request: web.Request) -> web.Response:
        node = self._feed.node
        names = sorted(node.groups.coordinator.groups)
        return web.json_response([group_report(node, name) for name in names])

    async def _group(self, request: web.Request) -> web.Response:
        return web.json_response(group_report(self._feed.node, request.match_info["name"]))

    async def _delete_group(self, request: web.Request) -> web.Response:
        await self._feed.node.groups.delete(request.match_info["name"])
        return web.json_response({})

    async def _reset_group(self, request: web.Request) -> web.Response:
        wanted = msgspec.json.decode(await request.read(), type=Reset)
        return web.json_response(
            await reset_group(self._feed.node, request.match_info["name"], wanted)
        )

    async def _schemas(self, request: web.Request) -> web.Response:
        return _packed(await self._feed.manifests.schemas(self._named(request.match_info["name"])))

    async def _open(self, request: web.Request) -> web.Response:
        wanted, feed = await _unpacked(request, messages.Open), self._feed
        topic = self._named(wanted.topic)
        snapshot = await feed.snapshots.open(topic, wanted.token.hex, wanted.name, wanted.snapshot)
        return _packed(
            messages.Opened(
                snapshot, feed.node.settings.stream_hold_time, now_ms(), str(feed.node.feed_socket)
            )
        )

    async def _close(self, request: web.Request) -> web.Response:
        wanted = await _unpacked(request, messages.Open)
        self._feed.snapshots.release(self._named(wanted.topic).id, wanted.token.hex)
        return _packed(None)

    async def _follow(self, request: web.Request) -> web.Response:
        wanted, feed = await _unpacked(request, messages.Follow), self._feed
        return _packed(
            await feed.chains.link(feed.node.topics.with_id(wanted.after.topic_id), wanted)
        )

    async def _manifest(self, request: web.Request) -> web.Response:
        wanted, feed = await _unpacked(request, messages.Survey), self._feed
        topic = feed.node.topics.with_id(wanted.snapshot.topic_id)
        feed.snapshots.check(topic, wanted.snapshot)
        return _packed(await feed.manifests.make(topic, wanted.snapshot, wanted.query))

    async def _read(self, request: web.Request) -> web.StreamResponse:
        read = await _unpacked(request, messages.Read)
        with closing(Delivery()) as delivery:
            await delivery.gather(self._feed.node, read, lease=False)
        parts = delivery.parts()
        response = web.StreamResponse()
        response.content_length = sum(map(len, parts))
        with suppress(ConnectionError):  # The trainer has gone.
            await response.prepare(request)
            for part in parts:
                await response.write(part)
        return response


async def _unpacked(request: web.Request, kind: type[T]) -> T:
    return msgspec.msgpack.decode(await request.read(), type=kind)


def _packed(message: object) -> web.Response:
    return web.Response(body=msgspec.msgpack.encode(message), content_type="application/msgpack")
