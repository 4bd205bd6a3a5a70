"""The Kafka listener, and the owner of its connections and their tasks."""

import asyncio
import socket

from headrace_broker.cluster.node import Node
from headrace_broker.kafka.connection import Connection

_BACKLOG = 1024


async def serve_kafka(node: Node, listener: socket.socket, stopping: asyncio.Event) -> None:
    """Serve until `stopping` is set. Writes that are under way finish before this returns."""
    connections: set[Connection] = set()
    async with asyncio.TaskGroup() as tasks:
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(node, tasks, connections), sock=listener, backlog=_BACKLOG
        )
        try:
            await stopping.wait()
        finally:
            server.close()
            node.topics.frozen = True
            await asyncio.sleep(0)  # Lets connections that were just accepted announce themselves.
            for connection in list(connections):
                connection.close()
