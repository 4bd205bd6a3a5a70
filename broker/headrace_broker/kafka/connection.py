"""One client's connection.

Invariants:
- Requests take effect in the order they came, and responses leave in that order. At most one
  request is in a task, and the rest wait for it.
- With `disk` durability, Produce requests go on being appended while earlier ones wait for a sync,
  which is what lets one sync serve many. Their responses are held until then.
- The transport is never given a view of a hot block, because it may keep what it cannot send.
"""

import asyncio
import logging
import os
import struct
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

from headrace.units import KIB
from headrace_broker.errors import SyncFailed
from headrace_broker.kafka.apis import api_versions, produce
from headrace_broker.kafka.bounds import Malformed
from headrace_broker.kafka.inbox import Inbox
from headrace_broker.kafka.messages import Body, Peer, decode_request
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, ProduceParser
from headrace_broker.node import Node

log = logging.getLogger(__name__)

_REQUEST_HEADER = struct.Struct(">hhi").unpack_from
_RESPONSE_HEADER = struct.Struct(">ii").pack
_FLEXIBLE_RESPONSE_HEADER = struct.Struct(">iix").pack
_COPY_BELOW_BYTES = 32 * KIB
_MAX_IOVECS = 1024


class Advertised(NamedTuple):
    host: str | None
    """None for the address on which each client arrives."""
    port: int


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, node: Node, tasks: asyncio.TaskGroup, open: set["Connection"], advertised: Advertised
    ) -> None:
        self._node = node
        self._advertised = advertised
        self._tasks = tasks
        self._open = open
        self._inbox = Inbox(node.settings.max_request_size)
        self._parser = ProduceParser()
        self._migrator = node.storage.migrator
        self._task: asyncio.Task[None] | None = None
        self._task_may_park = False
        self._held = 0
        """How many groups of responses are waiting for a sync."""
        self._writable = True
        self._reading = True
        self._ended = False
        """Whether the client has sent its last byte."""
        self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        host = (transport.get_extra_info("peername") or ("",))[0]
        local_host = (transport.get_extra_info("sockname") or ("localhost",))[0]
        advertised = (self._advertised.host or local_host, self._advertised.port)
        self._peer = Peer(f"/{host}", advertised)  # With the slash that Kafka's tools show.
        self._open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self.close()

    def close(self) -> None:
        self._closed = True
        self._transport.close()
        if self._task and self._task_may_park:
            self._task.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._inbox.received(nbytes)
        self._serve()

    def eof_received(self) -> bool:
        self._ended = True
        if self._task and self._task_may_park and not self._inbox:
            self.close()
        else:
            self._serve()
        return True

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        if self._closed:
            return
        acks: list[bytes] = []
        waits = self._migrator.waits  # An append that is not acknowledged hot adds one.
        try:
            waiting = self._serve_frames(acks, waits)
        except Exception as error:
            self._acknowledge(acks, needs_sync=waits != self._migrator.waits)
            self._fail(error)
            return
        self._acknowledge(acks, needs_sync=waits != self._migrator.waits)
        # A Produce that is in a task still has its frame in the buffer.
        if self._task is None or self._task_may_park:
            self._inbox.give_back()
            self._read(not (waiting and self._inbox))
        else:
            self._read(False)
        if self._ended and not (waiting or self._held):
            self.close()

    def _serve_frames(self, acks: list[bytes], waits: int) -> bool:
        """Serve the frames that have arrived, and say whether something holds the rest up."""
        inbox, node = self._inbox, self._node
        while self._task is None and self._writable:
            if (frame := inbox.peek()) is None:
                return False
            key, version, correlation_id = _REQUEST_HEADER(frame)
            if key == produce.KEY and version in produce.VERSIONS:
                inbox.advance()
                body = produce.produce(node, self._parser.parse(frame, version), version)
                if not isinstance(body, bytes):
                    self._start(self._finish_produce(body, correlation_id, version), False)
                elif body:
                    acks += (_header(len(body), correlation_id, version >= FLEXIBLE_FROM), body)
            elif self._held or (acks and waits != self._migrator.waits):
                break
            else:
                inbox.advance()
                self._dispatch(frame, key, version, correlation_id, acks)
        return True

    def _dispatch(
        self, frame: memoryview, key: int, version: int, correlation_id: int, acks: list[bytes]
    ) -> None:
        api = api_versions.SERVED.get(key)
        if api and version in api.versions:
            request = decode_request(frame, api, version, self._peer)
            tagged = request.flexible and api is not api_versions.API
            answer = partial(api.handle, self._node, request)
            self._start(self._respond(answer, correlation_id, tagged), api.may_park)
        elif api is api_versions.API:
            body = b"".join(api_versions.refuse_version())
            acks += (_header(len(body), correlation_id, False), body)
        else:
            raise Malformed(f"API {key} version {version} is not served")

    def _start(self, work: Coroutine[Any, Any, None], may_park: bool) -> None:
        self._task, self._task_may_park = self._tasks.create_task(work), may_park
        self._task.add_done_callback(self._task_done)

    def _task_done(self, task: "asyncio.Task[None]") -> None:
        self._task = None
        self._serve()

    async def _finish_produce(
        self, rest: Awaitable[produce.Late], correlation_id: int, version: int
    ) -> None:
        try:
            body, needs_sync = await rest
            if body:
                header = _header(len(body), correlation_id, version >= FLEXIBLE_FROM)
                self._acknowledge([header, body], needs_sync=needs_sync)
        except Exception as error:
            self._fail(error)

    async def _respond(
        self, answer: "partial[Awaitable[Body]]", correlation_id: int, tagged: bool
    ) -> None:
        try:
            body = await answer()
            size_bytes = sum(map(len, body))
            self._send([_header(size_bytes, correlation_id, tagged), *body], size_bytes)
        except Exception as error:
            self._fail(error)

    def _acknowledge(self, acks: list[bytes], *, needs_sync: bool) -> None:
        if not acks or self._closed:
            return
        if not (needs_sync or self._held):
            self._transport.write(b"".join(acks))
        else:
            self._held += 1
            self._migrator.when_durable(partial(self._release, b"".join(acks)))

    def _release(self, acks: bytes) -> None:
        self._held -= 1
        if not self._closed:
            self._transport.write(acks)
            if not self._held:
                # Not now: the migrator's other callbacks must not be overtaken.
                asyncio.get_running_loop().call_soon(self._serve)

    def _send(self, parts: Body, size_bytes: int) -> None:
        """Send what the socket takes straight from the parts, and leave a copy of the rest."""
        if self._closed or self._transport.is_closing():
            return
        sent = 0
        if size_bytes >= _COPY_BELOW_BYTES and not self._transport.get_write_buffer_size():
            with suppress(OSError):  # The transport will meet the same error, or wait.
                fd = self._transport.get_extra_info("socket").fileno()
                sent = os.writev(fd, parts[:_MAX_IOVECS])
        rest = []
        for part in parts:
            if sent < len(part):
                rest.append(part[sent:])
            sent = max(0, sent - len(part))
        if rest:
            self._transport.write(b"".join(rest))

    def _read(self, wanted: bool) -> None:
        if wanted != self._reading and not self._ended and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Malformed | produce.Unacknowledged):
            log.warning("closing the connection from %s: %s", self._peer.host[1:], error)
            self.close()
            return
        self.close()
        if isinstance(error, SyncFailed | AssertionError):
            self._tasks.create_task(_stop_the_broker(error))
        else:
            log.error(
                "closing the connection from %s after a bug", self._peer.host[1:], exc_info=error
            )


async def _stop_the_broker(error: Exception) -> None:
    raise error


def _header(body_bytes: int, correlation_id: int, tagged: bool) -> bytes:
    if tagged:
        return _FLEXIBLE_RESPONSE_HEADER(body_bytes + 5, correlation_id)
    return _RESPONSE_HEADER(body_bytes + 4, correlation_id)
