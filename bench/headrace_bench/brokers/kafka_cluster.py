"""Several nodes of Apache Kafka on loopback, each a broker and a controller."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from headrace_bench.brokers.kafka import Kafka, Seat, new_cluster_id
from headrace_bench.brokers.process import free_ports


class KafkaCluster:
    """Nodes 0 to `size` - 1, which are ready once this returns."""

    def __init__(self, folder: Path, size: int, settings: dict[str, object]) -> None:
        self.brokers: dict[int, Kafka] = {}
        self._folder = folder
        self._settings = settings
        self._id = new_cluster_id()
        ports = free_ports(2 * size)
        self._ports, self._controller_ports = ports[:size], ports[size:]
        try:
            with ThreadPoolExecutor(size) as threads:
                list(threads.map(self.start, range(size)))
        except BaseException:
            self.__exit__()
            raise

    def start(self, node_id: int) -> None:
        """Start one that has ended."""
        ports = self._ports[node_id], self._controller_ports[node_id]
        seat = Seat(self._id, node_id, self._controller_ports)
        self.brokers[node_id] = Kafka(self._folder / str(node_id), self._settings, ports, seat)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for broker in self.brokers.values():
            broker.kill()
