"""One client's connection.

Invariants:
- Requests take effect in the order they came, and responses leave in that order. At most one
  request is in a task, and the rest wait for it.
- In `disk` mode, Produce requests go on being appended while earlier ones wait for their sync,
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
from typing import Any, cast

from headrace.units import KIB
from headrace_broker.cluster.node import Node
from headrace_broker.errors import SyncFailed
from headrace_broker.kafka.apis import api_versions, fetch, produce
from headrace_broker.kafka.bounds import Malformed
from headrace_broker.kafka.inbox import Inbox
from headrace_broker.kafka.messages import Body, decode_request
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, ProduceParser

log = logging.getLogger(__name__)

_REQUEST_HEADER = struct.Struct(">hhi").unpack_from
_RESPONSE_HEADER = struct.Struct(">ii").pack
_FLEXIBLE_RESPONSE_HEADER = struct.Struct(">iix").pack
_COPY_BELOW_BYTES = 32 * KIB
_MAX_IOVECS = 1024


class Connection(asyncio.BufferedProtocol):
    def __init__(self, node: Node, tasks: asyncio.TaskGroup, open: set["Connection"]) -> None:
        self._node = node
        self._tasks = tasks
        self._open = open
        self._inbox = Inbox(node.settings.max_request_size)
        self._parser = ProduceParser()
        self._acks_hot = node.settings.durability == "hot"
        self._task: asyncio.Task[None] | None = None
        self._task_only_reads = False
        self._held = 0
        """How many groups of responses are waiting for a sync."""
        self._writable = True
        self._reading = True
        self._ended = False
        """Whether the client has sent its last byte."""
        self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = transport.get_extra_info("peername")
        self._local_host = (transport.get_extra_info("sockname") or ("localhost",))[0]
        self._open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self.close()

    def close(self) -> None:
        self._closed = True
        self._transport.close()
        if self._task and self._task_only_reads:
            self._task.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._inbox.received(nbytes)
        self._serve()

    def eof_received(self) -> bool:
        self._ended = True
        if self._task and self._task_only_reads and not self._inbox:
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
        try:
            waiting = self._serve_frames(acks)
        except Exception as error:
            self._acknowledge(acks)
            self._fail(error)
            return
        self._acknowledge(acks)
        # A Produce that is in a task still has its frame in the buffer.
        if self._task is None or self._task_only_reads:
            self._inbox.give_back()
            self._read(not (waiting and self._inbox))
        else:
            self._read(False)
        if self._ended and not (waiting or self._held):
            self.close()

    def _serve_frames(self, acks: list[bytes]) -> bool:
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
            elif self._held or (acks and not self._acks_hot):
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
            request = decode_request(frame, key, version, self._local_host)
            tagged = request.flexible and api is not api_versions.API
            answer = partial(api.handle, self._node, request)
            self._start(self._respond(answer, correlation_id, tagged), api is fetch.API)
        elif api is api_versions.API:
            body = b"".join(api_versions.refuse_version())
            acks += (_header(len(body), correlation_id, False), body)
        else:
            raise Malformed(f"API {key} version {version} is not served")

    def _start(self, work: Coroutine[Any, Any, None], only_reads: bool) -> None:
        self._task, self._task_only_reads = self._tasks.create_task(work), only_reads
        self._task.add_done_callback(self._task_done)

    def _task_done(self, task: "asyncio.Task[None]") -> None:
        self._task = None
        self._serve()

    async def _finish_produce(
        self, rest: Awaitable[produce.Late], correlation_id: int, version: int
    ) -> None:
        try:
            body, stored = await rest
            if body:
                header = _header(len(body), correlation_id, version >= FLEXIBLE_FROM)
                # A refusal must not wait for a sync: the disk may be why it was refused.
                self._acknowledge([header, body], needs_sync=stored)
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

    def _acknowledge(self, acks: list[bytes], *, needs_sync: bool = True) -> None:
        if not acks or self._closed:
            return
        if self._acks_hot or not (needs_sync or self._held):
            self._transport.write(b"".join(acks))
        else:
            self._held += 1
            self._node.storage.migrator.when_durable(partial(self._release, b"".join(acks)))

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
            log.warning("closing the connection from %s: %s", self._peer, error)
            self.close()
            return
        self.close()
        if isinstance(error, SyncFailed | AssertionError):
            self._tasks.create_task(_stop_the_broker(error))
        else:
            log.error("closing the connection from %s after a bug", self._peer, exc_info=error)


async def _stop_the_broker(error: Exception) -> None:
    raise error


def _header(body_bytes: int, correlation_id: int, tagged: bool) -> bytes:
    if tagged:
        return _FLEXIBLE_RESPONSE_HEADER(body_bytes + 5, correlation_id)
    return _RESPONSE_HEADER(body_bytes + 4, correlation_id)
