"""Remote procedure calls and streams between brokers, on the brokers' own port.

A call has a connection to itself, which is then pooled for later calls. The request is the method's
name and its argument; the response is a Kafka error code, a message and the result. A *stream* is a
connection that is handed to one handler for its lifetime, as replication needs.
"""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import msgspec

from headrace_broker.errors import ApiError, Code, SyncFailed, warn_seldom
from headrace_broker.net.peer_connection import PeerConnection, PeerUnavailable
from headrace_broker.net.peer_handshake import TIMEOUT_S, PeerAuthenticator

log = logging.getLogger(__name__)

Q = TypeVar("Q")
A = TypeVar("A")

_CALL_S = 15.0
_IDLE_S = 600.0
_MAX_IDLE_CONNECTIONS = 8
_MAX_UNAUTHENTICATED = 256
_REQUEST = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])
_RESPONSE = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw])


class PeerMethod(NamedTuple, Generic[Q, A]):
    """A remote method: its name on the wire, and its request and response types."""

    name: str
    request: Any
    answer: Any
    """The response's type. Both this and `request` must be types that msgspec can decode."""


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


class PeerRpc:
    """This broker's client and server for calls between brokers."""

    def __init__(
        self, identity: PeerAuthenticator, address_of: Callable[[int], tuple[str, int] | None]
    ) -> None:
        self._identity = identity
        self._address_of = address_of
        self._methods: dict[str, tuple[Any, Callable[[Any], Awaitable[Any]]]] = {}
        self._stream_handlers: dict[str, Callable[[PeerConnection], Awaitable[None]]] = {}
        self._dialled: defaultdict[int, set[PeerConnection]] = defaultdict(set)
        self._idle: defaultdict[int, list[PeerConnection]] = defaultdict(list)
        self._unauthenticated: dict[PeerConnection, None] = {}

    def register_handler(
        self, method: PeerMethod[Q, A], handle: Callable[[Q], Awaitable[A]]
    ) -> None:
        """Serve a method with `handle`. An `ApiError` that it raises is raised again in the caller.

        The handler runs to its end even if a remote caller has disconnected.
        """
        self._methods[method.name] = (method.request, handle)

    def register_stream(
        self, name: str, handle: Callable[[PeerConnection], Awaitable[None]]
    ) -> None:
        """Serve a stream with `handle`, which keeps the connection. The caller sends first."""
        self._stream_handlers[name] = handle

    async def call(
        self, node_id: int, method: PeerMethod[Q, A], request: Q, *, timeout_s: float = _CALL_S
    ) -> A:
        """Call a method on any broker. A call to this broker runs the handler directly.

        Raises the handler's `ApiError`, or `PeerUnavailable`.
        """
        answer: A
        if node_id == self._identity.node_id:
            answer = await self._methods[method.name][1](request)
            return answer
        idle = self._idle[node_id]
        while idle and not idle[-1].is_open:
            idle.pop()
        connection = idle.pop() if idle else await self._dial(node_id, min(timeout_s, TIMEOUT_S))
        try:
            data = await _ask(connection, method.name, request, timeout_s)
        except ApiError:
            self._return_to_pool(node_id, connection)
            raise
        except BaseException:
            connection.close()
            raise
        answer = _decoder(method.answer).decode(bytes(data))
        self._return_to_pool(node_id, connection)
        return answer

    def _return_to_pool(self, node_id: int, connection: PeerConnection) -> None:
        if connection.is_open and len(self._idle[node_id]) < _MAX_IDLE_CONNECTIONS:
            self._idle[node_id].append(connection)
        else:
            connection.close()

    async def open_stream(self, node_id: int, name: str) -> PeerConnection:
        """Open a stream to another broker. The caller must close it. Raises `ApiError`."""
        connection = await self._dial(node_id, TIMEOUT_S)
        try:
            await _ask(connection, name, None, TIMEOUT_S)
        except BaseException:
            connection.close()
            raise
        return connection

    @asynccontextmanager
    async def stream(self, node_id: int, name: str) -> AsyncIterator[PeerConnection]:
        """Open a stream for a `with` block. A stream to this broker uses a socket pair."""
        if node_id != self._identity.node_id:
            with closing(await self.open_stream(node_id, name)) as connection:
                yield connection
            return
        connect = partial(asyncio.get_running_loop().create_connection, PeerConnection)
        (_, near), (_, far) = [await connect(sock=end) for end in socket.socketpair()]
        near.node_id = far.node_id = node_id
        serving = asyncio.ensure_future(self._stream_handlers[name](far))
        serving.add_done_callback(lambda _: far.transport.close())
        try:
            yield near
        finally:
            near.close()
            await serving

    async def _dial(self, node_id: int, timeout_s: float) -> PeerConnection:
        if (address := self._address_of(node_id)) is None:
            raise PeerUnavailable(f"broker {node_id} is not running")
        connect = partial(asyncio.get_running_loop().create_connection, PeerConnection, *address)
        connection: PeerConnection | None = None
        try:
            async with asyncio.timeout(timeout_s):
                _, connection = await connect(ssl=self._identity.as_client)
                self._dialled[node_id] = {each for each in self._dialled[node_id] if each.is_open}
                self._dialled[node_id].add(connection)
                await self._identity.call(connection, node_id)
        except (OSError, PeerUnavailable) as error:
            cause = f"cannot reach broker {node_id} at {address[0]}, port {address[1]}"
            raise PeerUnavailable(f"{cause}: {str(error) or 'it does not answer'}") from None
        finally:
            if connection and connection.node_id is None:
                connection.close()
        return cast(PeerConnection, connection)

    def disconnect(self, node_id: int) -> None:
        """Close the connections made to a broker that is considered dead, failing calls at once."""
        for connection in self._dialled.pop(node_id, ()):
            connection.close("it has left the cluster")

    async def serve(self, listener: socket.socket) -> None:
        """Serve until cancelled."""
        tls = self._identity.as_server
        async with asyncio.TaskGroup() as tasks:

            def greet(connection: PeerConnection) -> None:
                if not server.is_serving():
                    connection.close()
                    return
                self._unauthenticated[connection] = None
                if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
                    self._unauthenticated.pop(oldest := next(iter(self._unauthenticated)))
                    oldest.close()
                tasks.create_task(self._serve(connection))

            server = await asyncio.get_running_loop().create_server(
                partial(PeerConnection, greet),
                sock=listener,
                backlog=socket.SOMAXCONN,
                ssl=tls,
                ssl_handshake_timeout=TIMEOUT_S if tls else None,
            )
            try:
                await asyncio.Event().wait()
            finally:
                server.close()
                for node_id in list(self._dialled):
                    self.disconnect(node_id)

    async def _serve(self, connection: PeerConnection) -> None:
        host = (connection.transport.get_extra_info("peername") or ("an unknown host",))[0]
        try:
            try:
                await self._identity.answer(connection)
            except PeerUnavailable as error:
                if not connection.closed_by_peer:
                    warn_seldom(f"refusing {host} at the brokers' port: {error}", by=host)
                return
            finally:
                self._unauthenticated.pop(connection, None)
            with suppress(PeerUnavailable):
                while True:
                    await self._answer(connection)
        except (SyncFailed, AssertionError):
            raise
        except Exception:
            log.exception("closing the connection from broker %s after a bug", connection.node_id)
        finally:
            connection.close()

    async def _answer(self, connection: PeerConnection) -> None:
        (name, data), _ = await connection.receive(_REQUEST, _IDLE_S)
        if handle_stream := self._stream_handlers.get(name):
            connection.send((Code.NONE, "", None))
            await handle_stream(connection)
            return
        try:
            if name not in self._methods:
                raise PeerUnavailable(
                    f"broker {self._identity.node_id} does not offer {name!r} yet"
                )
            kind, handle = self._methods[name]
            connection.send((Code.NONE, "", await handle(_decoder(kind).decode(bytes(data)))))
        except ApiError as refusal:
            connection.send((refusal.code, str(refusal), None))


async def _ask(
    connection: PeerConnection, name: str, request: object, timeout_s: float
) -> msgspec.Raw:
    connection.send((name, request))
    (code, cause, data), _ = await connection.receive(_RESPONSE, timeout_s)
    if code:
        raise ApiError(Code(code), cause)
    return cast(msgspec.Raw, data)
