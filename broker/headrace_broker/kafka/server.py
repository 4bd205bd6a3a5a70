"""Accepts connections on the Kafka listeners, and owns those connections and their tasks."""

import asyncio
import socket
from collections.abc import Mapping
from functools import partial

from headrace_broker.kafka.connection import KafkaConnection
from headrace_broker.kafka.fetch_session import FetchSession, FetchSessionBudget
from headrace_broker.metadata.records import Listener
from headrace_broker.net.connection_quotas import ConnectionState, attach
from headrace_broker.net.tls import Tls
from headrace_broker.node import Node


async def serve_kafka(
    node: Node, listeners: Mapping[socket.socket, Listener], tls: Tls, stopping: asyncio.Event
) -> None:
    """Serve until `stopping` is set. Writes that are under way finish before this returns."""
    connections: set[KafkaConnection] = set()
    budget = FetchSessionBudget()
    async with asyncio.TaskGroup() as tasks:

        async def serve(
            number: int, advertised: Listener, accepted: socket.socket, state: ConnectionState
        ) -> None:
            protocol = KafkaConnection(
                node, tasks, connections, number, advertised, state, FetchSession(budget)
            )
            await attach(accepted, state, protocol, tls.kafka)

        accepting = [
            tasks.create_task(node.quotas.accept(listener, partial(serve, number, advertised)))
            for number, (listener, advertised) in enumerate(listeners.items())
        ]
        try:
            await stopping.wait()
        finally:
            node.topic_admin.is_stopping = True
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)
            for listener in listeners:
                listener.close()
            for connection in list(connections):
                connection.close()
