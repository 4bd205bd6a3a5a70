"""The feed's Unix socket, over which trainers on this host are given hot blocks themselves.

It lies in the run's hot folder, which only the broker's own user can enter. A request is an 8-byte
length and a padded `Read`; each is answered before the next is read.
"""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from headrace.formats import feed
from headrace_broker.feed.delivery import Delivery
from headrace_broker.node import Node

log = logging.getLogger(__name__)

_RETRY_S = 1.0


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with feed.socket_address(path) as address:
        listener.bind(address)
    listener.listen()
    listener.setblocking(False)
    return listener


async def serve_local(node: Node, listener: socket.socket) -> None:
    """Serve until cancelled."""
    loop = asyncio.get_running_loop()
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.error("cannot accept a local trainer: %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                tasks.create_task(_serve(node, connection))


async def _serve(node: Node, connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with connection, suppress(OSError, EOFError, msgspec.DecodeError):
        while True:
            size_bytes = int.from_bytes(await _receive(connection, feed.LENGTH_BYTES), "little")
            if size_bytes > feed.MAX_REQUEST_BYTES:
                return
            data = await _receive(connection, feed.padded(size_bytes))
            read = msgspec.msgpack.decode(data[:size_bytes], type=feed.Read)
            with closing(Delivery()) as delivery:
                await delivery.gather(node, read, lease=True)
                head, *inline = delivery.parts()
                # The trainer has read all that came before, so the socket has room.
                sent = socket.send_fds(connection, [head], delivery.files)
            for part in filter(None, (head[sent:], *inline)):
                await loop.sock_sendall(connection, part)


async def _receive(connection: socket.socket, size_bytes: int) -> bytearray:
    data = bytearray()
    while len(data) < size_bytes:
        chunk = await asyncio.get_running_loop().sock_recv(connection, size_bytes - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data
