"""One Kafka client's connection: reads requests, dispatches them, and orders the responses.

Produce is the hot path. It is served inside the read callback, and gets a task only if it must wait
or fails. Every other request runs in a task.

Invariants:
- Requests take effect in the order of their arrival, and responses leave in that order. At most one
  request is in a task, and later ones wait for it.
- Produce requests are pipelined. Later ones are appended while earlier responses wait for an fsync
  (with `disk` durability) or for followers, so that one fsync serves many. A request of any other
  API waits until those responses have been sent.
- A connection that produces while the disk is behind is *paced*: its requests are answered at once,
  but the next ones are not served until the pause that `tiers/throttle.py` sets has passed.
- A connection that passes a quota is *muted* in the same way, for the time that its response gave.
- Until a connection has authenticated, it is served only ApiVersions and SASL, in small frames.
"""

import asyncio
import logging
import struct
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Final, cast

from headrace.units import KIB
from headrace_broker.errors import ApiError, SyncFailed, warn_seldom
from headrace_broker.kafka.apis import api_versions, produce, sasl_authenticate, sasl_handshake
from headrace_broker.kafka.bounds import MAX_ELEMENTS, Malformed
from headrace_broker.kafka.fetch_session import FetchSession
from headrace_broker.kafka.inbox import Inbox
from headrace_broker.kafka.messages import Body, ClientSession, decode_request
from headrace_broker.kafka.outbox import Outbox
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, ProduceParser
from headrace_broker.kafka.replies import PendingResponse, ProduceResponses, Reply
from headrace_broker.kafka.throttling import ConnectionThrottle
from headrace_broker.metadata.records import Listener
from headrace_broker.net.connection_quotas import BufferKind, ConnectionState, host_of
from headrace_broker.node import Node
from headrace_broker.tiers.slab import Slab
from headrace_broker.tiers.threads import Offload

log = logging.getLogger(__name__)

_REQUEST_HEADER: Final = struct.Struct(">hhi").unpack_from
_RESPONSE_HEADER: Final = struct.Struct(">ii").pack
_FLEXIBLE_RESPONSE_HEADER: Final = struct.Struct(">iix").pack
_MIN_REQUEST_BYTES: Final = 10
_MAX_UNAUTHENTICATED_FRAME_BYTES: Final = 16 * KIB
_MAX_QUEUED_REPLIES: Final = 1024
_THREAD_FROM_BYTES: Final = 512 * KIB
"""A smaller response is sent in less time than handing it to a thread takes."""
_MIN_PAUSE_S: Final = 0.002
"""Timers are too coarse for a shorter pause, so such pauses are left to add up."""
_TURN_S: Final = 0.001
"""After this much service a connection yields to the others. libuv would otherwise read from one
busy socket up to 32 times in a row."""
_MAX_OBJECTS_BYTES: Final = 100 * MAX_ELEMENTS
"""Roughly the most memory that a decoded request takes as Python objects, beyond its bytes."""


class KafkaConnection(asyncio.BufferedProtocol):
    """The asyncio protocol of one connection to a Kafka listener."""

    def __init__(
        self,
        node: Node,
        tasks: asyncio.TaskGroup,
        open: set["KafkaConnection"],
        listener: int,
        advertised: Listener,
        state: ConnectionState,
        fetch_session: FetchSession,
    ) -> None:
        self._state = state
        self._fetch_session = fetch_session
        self._is_auth_on = node.access.is_on
        self._is_encrypted = node.settings.tls_cert is not None
        self._node = node
        self._listener = listener
        self._advertised = advertised
        self._tasks = tasks
        self._open = open
        self._inbox = Inbox(node.settings.max_request_size)
        self._parser = ProduceParser()
        self._migrator = node.storage.migrator
        self._backlog = node.storage.backlog
        self._client_quotas = node.client_quotas
        self._throttle = ConnectionThrottle(node.client_quotas)
        self._is_muted = False
        self._unmuting: asyncio.TimerHandle | None = None
        self._is_paced = False
        self._may_pace = True
        """False for acks=0 over TLS. Such a client may close before it is served, and uvloop's TLS
        then discards what a paused connection has not read."""
        self._served_s = 0.0
        """The time spent on this connection's requests since its last pause."""
        self._task: asyncio.Task[None] | None = None
        self._task_may_park = False
        """Whether the task may wait for long, and so is cancelled on close (`Api.may_park`)."""
        self._task_has_frame = False
        """Whether the task is a Produce, whose batches are still in the inbox's buffer."""
        self._held = 0
        """How many groups of Produce responses are waiting for an fsync."""
        self._received_bytes = 0
        """The inbox's memory use, as last reported to `ConnectionQuotas`."""
        self._reading = True
        self._ended = False
        """Whether the client has sent its last byte."""
        self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._outbox = Outbox(self._transport, self._state, encrypted=self._is_encrypted)
        self._replies = ProduceResponses(
            self._transport, self._node.meters.produce_s, on_sent=self._go_on_after_replies
        )
        self._state.connection_made(transport)
        self._open.add(self)
        host, port = self._advertised.host, self._advertised.port
        advertised = (host or host_of(transport, "sockname") or "localhost", port)
        address = host_of(transport)
        caller = self._node.access.on_arrival(address, transport.get_extra_info("peercert"))
        self._peer = ClientSession(
            address, self._listener, advertised, self._state, self._fetch_session, caller
        )
        if caller and not self._node.admit(self._state, caller):
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self._state.leave()
        self.close()

    def close(self) -> None:
        self._closed = True
        self._transport.close()
        self._replies.abandon()
        self._fetch_session.close()
        self._forget_muting()
        self._migrator.on_failure.discard(self.close)
        if self._task and self._task_may_park:
            self._task.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        # TLS may decrypt nothing into the buffer, and then skips `buffer_updated`. `_serve` must
        # still run, to return the buffer.
        if self._is_encrypted:
            asyncio.get_running_loop().call_soon(self._serve)
        return self._inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._state.had_activity = True
        self._inbox.received(nbytes)
        began = perf_counter()
        self._serve()
        self._served_s += perf_counter() - began
        if self._served_s >= _TURN_S:
            self._pace(0.0)

    def eof_received(self) -> bool:
        self._ended = True
        if self._task and self._task_may_park and not self._inbox:
            self.close()
        else:
            self._serve()
        return not self._is_encrypted  # TLS transports do not support half-close.

    def pause_writing(self) -> None:
        self._outbox.pause()

    def resume_writing(self) -> None:
        self._outbox.resume()
        asyncio.get_running_loop().call_soon(self._go_on_writing)

    def _go_on_writing(self) -> None:
        self._outbox.feed()
        self._serve()

    def _serve(self) -> None:
        """Serve the buffered requests, send their responses, and pause or resume reading."""
        if self._closed:
            return
        acks: list[Reply] = []
        began = perf_counter()
        # An append that must be synced before it is acknowledged increments this counter.
        waits = self._backlog.waits
        try:
            waiting = self._serve_frames(acks, waits)
        except Exception as error:
            self._acknowledge(acks, began, needs_sync=waits != self._backlog.waits)
            self._fail(error)
            return
        self._acknowledge(acks, began, needs_sync=waits != self._backlog.waits)
        held_bytes = self._inbox.settle(is_in_use=self._task_has_frame)
        if waiting or not self._reading:
            may_go_on = self._task is None or self._task_may_park
            self._read(may_go_on and not (waiting and self._inbox))
        if held_bytes or self._received_bytes:
            self._received_bytes = held_bytes
            self._state.hold(BufferKind.RECEIVED, held_bytes, bool(acks) or not held_bytes)
        if self._ended and not (waiting or self._held or self._replies.queue):
            self.close()

    def _serve_frames(self, acks: list[Reply], waits: int) -> bool:
        """Serve buffered requests. Return True if blocked, or False if more bytes are needed.

        Responses that need no task are added to `acks`, so that they can leave in one write.
        """
        inbox, peer = self._inbox, self._peer
        queue, has_pending = self._replies.queue, False
        while (
            self._task is None and self._outbox.is_clear and not (self._is_paced or self._is_muted)
        ):
            if len(queue) >= _MAX_QUEUED_REPLIES:
                break
            if self._is_auth_on:
                self._check_login()
            if (frame := inbox.peek()) is None:
                return False
            if peer.login and peer.login.is_bare:
                inbox.advance()
                self._start(self._answer_token(bytes(frame)), True)
                break
            if len(frame) < _MIN_REQUEST_BYTES:
                raise Malformed("a request is shorter than its header")
            key, version, correlation_id = _REQUEST_HEADER(frame)
            if self._is_auth_on and key != sasl_handshake.API.key:
                self._check_expiry()
            has_rates = self._client_quotas.has_rates
            if (
                has_rates
                and peer.caller
                and self._mute(self._throttle.begin(frame, key, peer.caller))
            ):
                break
            if key == produce.KEY and version in produce.VERSIONS and peer.caller:
                inbox.advance()
                body = self._produce(frame, version, has_rates)
                if isinstance(body, bytes):
                    if body:
                        acks += (_header(len(body), correlation_id, version >= FLEXIBLE_FROM), body)
                elif isinstance(body, PendingResponse):
                    acks += _framed(body, correlation_id, version)
                    has_pending = True
                else:
                    self._start(
                        self._finish_produce(body, correlation_id, version, perf_counter()), False
                    )
                    self._task_has_frame = True
            elif self._held or queue or has_pending or (acks and waits != self._backlog.waits):
                break
            else:
                inbox.advance()
                self._dispatch(frame, key, version, correlation_id, acks)
        return True

    def _produce(
        self, frame: memoryview, version: int, has_rates: bool
    ) -> Reply | Coroutine[Any, Any, produce.DelayedResponse]:
        """Append a request's batches, and pause the connection if the disk or a quota needs it."""
        began = perf_counter() if has_rates else 0.0
        caller = self._peer.caller if self._is_auth_on else None
        request = self._parser.parse(frame, version)
        self._may_pace = not self._is_encrypted or request[0] != 0
        if has_rates:
            request = self._throttle.charge_produce(request, version, len(frame))
        body = produce.produce(self._node, request, version, caller, self._peer)
        if has_rates:
            self._throttle.charge_time(perf_counter() - began)
            self._mute(self._throttle.take_delay_s())
        if (pause_s := self._backlog.pause_s(len(frame))) >= _MIN_PAUSE_S:
            self._pace(pause_s)
        return body

    def _mute(self, delay_s: float) -> bool:
        """Serve no request for a while, and say whether that is long enough to bother."""
        if delay_s >= _MIN_PAUSE_S:
            self._is_muted = True
            self._unmuting = asyncio.get_running_loop().call_later(delay_s, self._unmute)
            self._client_quotas.muted.add(self._unmute)
        return self._is_muted

    def _forget_muting(self) -> None:
        if self._unmuting:
            self._unmuting.cancel()
            self._client_quotas.muted.discard(self._unmute)

    def _unmute(self) -> None:
        self._forget_muting()
        self._is_muted, self._state.had_activity = False, True
        self._serve()

    def _pace(self, pause_s: float) -> None:
        if self._may_pace and not self._is_paced:
            self._is_paced, self._served_s = True, 0.0
            asyncio.get_running_loop().call_later(pause_s, self._end_pause)

    def _end_pause(self) -> None:
        self._is_paced, self._state.had_activity = False, True
        self._serve()

    def _check_login(self) -> None:
        """Reject a user whose credentials have changed, and set the limit on a frame's size."""
        if (caller := self._peer.caller) and not caller.is_current:
            raise self._refuse(f"user {caller.name!r} has been removed, or has a new password")
        limit = self._node.settings.max_request_size if caller else _MAX_UNAUTHENTICATED_FRAME_BYTES
        self._inbox.max_frame_bytes = limit

    def _check_expiry(self) -> None:
        if (caller := self._peer.caller) and caller.has_expired:
            raise self._refuse(f"the token of user {caller.name!r} has expired")

    def _refuse(self, cause: str) -> Malformed:
        """Record that a connection is closed for want of a valid login, and return the error."""
        user = caller.name if (caller := self._peer.caller) else ""
        self._node.audit.refusal(user, self._peer.address, "connect", "listener:kafka", cause)
        return Malformed(cause)

    def _dispatch(
        self, frame: memoryview, key: int, version: int, correlation_id: int, acks: list[Reply]
    ) -> None:
        api = api_versions.SERVED.get(key)
        if not (self._peer.caller or (api and api.allows_unauthenticated)):
            raise self._refuse("it has not logged in, and this broker has auth on")
        if api and version in api.versions:
            request = decode_request(frame, api, version, self._peer)
            tagged = request.flexible and api is not api_versions.API
            answer: Callable[[], Awaitable[Body]] = partial(api.handle, self._node, request)
            if self._client_quotas.has_rates and not api.allows_unauthenticated:
                answer = partial(self._throttle.handle, api, self._node, request)
            self._start(self._respond(answer, correlation_id, tagged), api.may_park)
            self._state.hold(
                BufferKind.WORKING, len(frame) + min(8 * len(frame), _MAX_OBJECTS_BYTES)
            )
        elif api is api_versions.API:
            body = b"".join(api_versions.refuse_version())
            acks += (_header(len(body), correlation_id, False), body)
        else:
            raise Malformed(f"API {key} version {version} is not served")

    def _start(self, work: Coroutine[Any, Any, None], may_park: bool) -> None:
        self._task, self._task_may_park = self._tasks.create_task(work), may_park
        self._task.add_done_callback(self._task_done)
        self._state.is_busy = True

    def _task_done(self, task: "asyncio.Task[None]") -> None:
        self._task, self._state.is_busy, self._state.had_activity = None, False, True
        self._task_has_frame = False
        self._state.hold(BufferKind.WORKING, 0)
        self._serve()

    async def _finish_produce(
        self,
        rest: Awaitable[produce.DelayedResponse],
        correlation_id: int,
        version: int,
        began: float,
    ) -> None:
        try:
            body, needs_sync = await rest
            if body:
                self._acknowledge(
                    _framed(body, correlation_id, version), began, needs_sync=needs_sync
                )
        except Exception as error:
            self._fail(error)

    async def _respond(
        self, answer: Callable[[], Awaitable[Body]], correlation_id: int, tagged: bool
    ) -> None:
        try:
            body = await answer()
            size_bytes, slabs, self._peer.slabs = sum(map(len, body)), self._peer.slabs, ()
            if self._closed:
                return
            self._mute(self._throttle.take_delay_s())
            body = [_header(size_bytes, correlation_id, tagged), *body]
            if size_bytes >= _THREAD_FROM_BYTES and (send := self._node.storage.threads.send):
                await self._send_from_thread(body, slabs, send)
            else:
                self._outbox.send(body, size_bytes)
            if self._peer.dismissal:
                raise Malformed(self._peer.dismissal)
        except Exception as error:
            self._fail(error)

    async def _send_from_thread(self, body: Body, slabs: Sequence[Slab], send: Offload) -> None:
        # A cancelled task would unpin slabs that the thread is reading.
        self._task_may_park = False
        for slab in slabs:
            slab.pins += 1
        try:
            await self._outbox.send_from_thread(body, send)
        finally:
            for slab in slabs:
                self._node.storage.pool.unpin(slab)

    async def _answer_token(self, token: bytes) -> None:
        """Answer a raw SASL token, which is sent without a request header after SaslHandshake 0."""
        try:
            token = await sasl_authenticate.answer(self._node, self._peer, token)
            if not self._closed:
                self._outbox.send([len(token).to_bytes(4), token], len(token))
        except Exception as error:
            self._fail(error)

    def _acknowledge(self, acks: list[Reply], began: float, *, needs_sync: bool) -> None:
        """Send Produce responses, after the next fsync if they or earlier ones need it."""
        if not acks or self._closed:
            return
        if not (needs_sync or self._held):
            self._replies.send(acks, began)
        else:
            self._held += 1
            # If the disk fails, the responses could wait for ever. Close the connection then, so
            # that the client retries and gets the error.
            self._migrator.on_failure.add(self.close)
            self._backlog.when_durable(partial(self._release, acks, began))

    def _release(self, acks: list[Reply], began: float) -> None:
        """Send responses whose fsync has completed."""
        self._held -= 1
        if not self._closed:
            self._replies.send(acks, began)
            if not self._held:
                self._migrator.on_failure.discard(self.close)
            if not self._held and (self._inbox or self._ended or not self._reading):
                # Deferred, so that new requests do not overtake the migrator's other callbacks.
                asyncio.get_running_loop().call_soon(self._serve)

    def _go_on_after_replies(self) -> None:
        self._state.had_activity = True
        if self._inbox or self._ended or not self._reading:
            self._serve()

    def _read(self, wanted: bool) -> None:
        if wanted != self._reading and not self._ended and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def _fail(self, error: Exception) -> None:
        """Close the connection. A failed fsync or a failed assertion also stops the broker."""
        if isinstance(error, Malformed | ApiError | produce.Unacknowledged):
            warn_seldom(
                f"closing the connection from {self._peer.address}: {error}", by=self._peer.address
            )
            self.close()
            return
        self.close()
        if isinstance(error, SyncFailed | AssertionError):
            self._tasks.create_task(_stop_the_broker(error))
        else:
            log.error(
                "closing the connection from %s after a bug", self._peer.address, exc_info=error
            )


async def _stop_the_broker(error: Exception) -> None:
    """Raise inside the server's task group, which shuts the broker down."""
    raise error


def _framed(body: Reply, correlation_id: int, version: int) -> list[Reply]:
    header = _header(len(body), correlation_id, version >= FLEXIBLE_FROM)
    if isinstance(body, bytes):
        return [header, body]
    body.header = header
    return [body]


def _header(body_bytes: int, correlation_id: int, tagged: bool) -> bytes:
    if tagged:
        return _FLEXIBLE_RESPONSE_HEADER(body_bytes + 5, correlation_id)
    return _RESPONSE_HEADER(body_bytes + 4, correlation_id)
