"""The Kafka listeners, and the owner of their connections and their tasks."""

import asyncio
import socket
from collections.abc import Mapping
from functools import partial

from headrace_broker.kafka.connection import Advertised, Connection
from headrace_broker.node import Node

_BACKLOG = 1024


async def serve_kafka(
    node: Node, listeners: Mapping[socket.socket, Advertised], stopping: asyncio.Event
) -> None:
    """Serve until `stopping` is set. Writes that are under way finish before this returns."""
    connections: set[Connection] = set()
    async with asyncio.TaskGroup() as tasks:
        servers = [
            await asyncio.get_running_loop().create_server(
                partial(Connection, node, tasks, connections, advertised),
                sock=listener,
                backlog=_BACKLOG,
            )
            for listener, advertised in listeners.items()
        ]
        try:
            await stopping.wait()
        finally:
            for server in servers:
                server.close()
            node.topics.frozen = True
            await asyncio.sleep(0)  # Lets connections that were just accepted announce themselves.
            for connection in list(connections):
                connection.close()
