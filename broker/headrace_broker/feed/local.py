"""The feed's Unix socket, over which trainers on this host lease hot blocks without a copy.

By default the socket is in this run's hot-tier folder, which only the broker's own user can enter.
Each message is an 8-byte length and a padded msgpack body. A trainer first sends a `LocalSocket`,
with a ticket that it got over HTTP and that identifies its user. It then sends `ReadRequest`s, each
of which is answered before the next is read.
"""

import asyncio
import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from headrace.connection import feed
from headrace.units import KIB
from headrace_broker.access.callers import Caller
from headrace_broker.errors import SyncFailed
from headrace_broker.feed.delivery import Delivery
from headrace_broker.feed.service import Feed
from headrace_broker.net.connection_quotas import BufferKind, ConnectionState
from headrace_broker.node import Node

T = TypeVar("T")
log = logging.getLogger(__name__)

_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
_MAX_GREETING_BYTES = 16 * KIB
_CHUNK_BYTES = 256 * KIB
_SEND_BUFFER_BYTES = 1024 * KIB
"""Room for a copied block. The default makes the two sides take turns several times for each."""


@contextmanager
def listen(path: Path) -> Iterator[socket.socket]:
    """Listen at `path`, replacing a stale socket. The parent folders' modes control access."""
    with socket.socket(socket.AF_UNIX) as listener:
        with feed.socket_address(path) as address:
            if path.is_socket() and _is_abandoned(address):
                path.unlink()
            listener.bind(address)
        try:
            path.chmod(0o666)
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _is_abandoned(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(address) == errno.ECONNREFUSED


async def serve_local(service: Feed, listener: socket.socket) -> None:
    """Serve until cancelled."""
    await service.node.quotas.accept(listener, partial(_serve, service))


def _is_meant(node: Node, greeting: feed.LocalSocket) -> bool:
    """Say whether a trainer's greeting is addressed to this broker.

    Brokers on different hosts may have their sockets at the same path.
    """
    own = node.cluster.cache.live.get(node.id)
    return greeting.run_id in (None, own and own.run_id)


async def _serve(service: Feed, connection: socket.socket, state: ConnectionState) -> None:
    node = service.node
    try:
        with connection, suppress(OSError, EOFError, *_MALFORMED):
            greeting = await _next(connection, state, feed.LocalSocket, _MAX_GREETING_BYTES)
            # If the ticket is refused, just close. The trainer then falls back to HTTP, where it
            # gets a new ticket or an error message.
            caller = node.access.holder_of(greeting.ticket) if _is_meant(node, greeting) else None
            if caller and node.admit(state, caller):
                # Exempt the connection from `max_idle`: the kernel reports a dead local peer.
                state.is_busy = True
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                if greeting.run_id:
                    connection.send(b"\0")
                while caller.is_current:
                    read = await _next(connection, state, feed.ReadRequest, feed.MAX_REQUEST_BYTES)
                    if caller.has_expired:
                        break
                    await _answer(service, caller, read, connection, state)
    except (SyncFailed, AssertionError):
        raise
    except Exception:
        log.exception("closing a local trainer's connection after a bug")
    finally:
        state.leave()


async def _answer(
    service: Feed,
    caller: Caller,
    read: feed.ReadRequest,
    connection: socket.socket,
    state: ConnectionState,
) -> None:
    with closing(Delivery(service)) as delivery:
        await delivery.gather(caller, read, lease=True)
        head, *inline = delivery.parts()
        # The trainer has read every earlier response, so the socket's buffer has room.
        sent = socket.send_fds(connection, [head], delivery.files)
    state.hold(BufferKind.UNSENT, sum(map(len, inline)))
    for part in filter(None, (head[sent:], *inline)):
        await asyncio.get_running_loop().sock_sendall(connection, part)
    state.hold(BufferKind.UNSENT, 0)


async def _next(
    connection: socket.socket, state: ConnectionState, kind: type[T], max_bytes: int
) -> T:
    size_bytes = int.from_bytes(await _receive(connection, state, feed.LENGTH_BYTES), "little")
    if size_bytes > max_bytes:
        raise EOFError
    data = await _receive(connection, state, feed.padded(size_bytes))
    return msgspec.msgpack.decode(data[:size_bytes], type=kind)


async def _receive(connection: socket.socket, state: ConnectionState, size_bytes: int) -> bytearray:
    data, loop = bytearray(), asyncio.get_running_loop()
    while missing := size_bytes - len(data):
        state.hold(BufferKind.RECEIVED, len(data), advanced=not data)
        if not (chunk := await loop.sock_recv(connection, min(missing, _CHUNK_BYTES))):
            raise EOFError
        data += chunk
    return data
