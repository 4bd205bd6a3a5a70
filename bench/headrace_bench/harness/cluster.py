"""Several Headrace brokers and their etcd, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from headrace_bench.harness.etcd import Etcd
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.process import free_ports


class HeadraceCluster:
    """A running cluster of brokers 0 to `size` - 1, all ready once the constructor returns.

    Each broker keeps the same ports when it is restarted.
    """

    name = "Headrace"

    def __init__(self, folder: Path, size: int = 3, /, **settings: object) -> None:
        self.brokers: dict[int, Headrace] = {}
        self._folder = folder
        self._settings = settings
        self._ports: dict[int, dict[str, int]] = {}
        self._stack = ExitStack()
        try:
            self.etcd = self._stack.enter_context(Etcd(folder / "etcd"))
            self._stack.callback(self._stop_all)
            self._reserve(range(size))
            with ThreadPoolExecutor(max(size, 1)) as threads:
                self.brokers = dict(enumerate(threads.map(self.start, range(size))))
        except BaseException:
            self._stack.close()
            raise

    @property
    def address(self) -> str:
        """The bootstrap servers to give to clients."""
        return ",".join(self.brokers[node_id].address for node_id in sorted(self.brokers))

    def _reserve(self, node_ids: range) -> None:
        ports = iter(free_ports(2 * len(node_ids)))
        for node_id in node_ids:
            self._ports.setdefault(node_id, {"port": next(ports), "http_port": next(ports)})

    def start(self, node_id: int, **settings: object) -> Headrace:
        """Start a new broker, or restart one that has exited. `settings` override the cluster's."""
        self._reserve(range(node_id, node_id + 1))
        place = {"etcd": self.etcd.url, "node_id": node_id, **self._ports[node_id]}
        broker = Headrace(self._folder / str(node_id), **(self._settings | place | settings))
        self.brokers[node_id] = broker
        return broker

    def _stop_all(self) -> None:
        with ThreadPoolExecutor(max(len(self.brokers), 1)) as threads:
            list(threads.map(Headrace.stop, self.brokers.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
