"""Where a stream finds each of a cluster's brokers."""

from typing import NamedTuple

from headrace.address import Endpoint
from headrace.errors import no_leader
from headrace.formats import feed


class Door(NamedTuple):
    http: Endpoint
    local: feed.LocalDoor


class Doors:
    def __init__(self, topic: str, routes: feed.Routes, reached: Endpoint) -> None:
        """Brokers are taken by the same kind of listener as the Kafka address that was reached."""
        self._topic = topic
        self._leaders = routes.leaders
        likeness = [
            (port == reached.port, host in (None, reached.host), -number)
            for broker in routes.brokers.values()
            for number, (host, port) in enumerate(broker.listeners)
        ]
        kind = -max(likeness, default=(0, 0, 0))[2]
        self.by_id = {
            node_id: Door(
                Endpoint(
                    broker.listeners[min(kind, len(broker.listeners) - 1)][0] or reached.host,
                    broker.http_port,
                ),
                feed.LocalDoor(broker.socket, routes.ticket, broker.run_id),
            )
            for node_id, broker in routes.brokers.items()
        }

    def of_leaders(self) -> list[Door]:
        return [self.by_id[node_id] for node_id in sorted(self.by_id.keys() & self._leaders)]

    def of_partition(self, index: int) -> Door:
        if door := self._find(index):
            return door
        raise no_leader(self._topic, index)

    def leads(self, door: Door, index: int) -> bool:
        return self._find(index) is door

    def _find(self, index: int) -> Door | None:
        return self.by_id.get(self._leaders[index]) if index < len(self._leaders) else None
