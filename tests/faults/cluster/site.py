"""Three brokers and their etcd, with what every run of each has logged and how it ended."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from headrace_bench.harness.etcd import Etcd
from headrace_bench.harness.headrace import Headrace
from tests.support.clusters import is_running, metadata, status
from tests.support.etcd_backups import back_up

NODES = (0, 1, 2)
SETTINGS = {
    "hot_size": "16MiB",
    "segment_size": "256KiB",
    "min_insync_replicas": 2,
    "lease_time": "2s",
    "replica_lag_time": "1500ms",
    "leader_balance_interval": "2s",
    "allow_unauthenticated": True,
}

# The disk takes no write for as long as a file exists.
_SITE = """
import os, time
def stalling(write):
    def when_free(*arguments):
        while os.path.exists({stall!r}):
            time.sleep(0.01)
        return write(*arguments)
    return when_free
os.pwrite, os.pwritev = stalling(os.pwrite), stalling(os.pwritev)
"""


def at_once(work, items):
    with ThreadPoolExecutor(max(len(items), 1)) as threads:
        return list(threads.map(work, items))


class Site:
    """`planted` is Python that each broker runs first."""

    def __init__(self, folder, places, *, planted="", **settings):
        self.brokers = {}
        self.backups = []
        self.places = dict(zip(NODES, places[1:], strict=True))
        self.address = ",".join(f"{each.host}:{each.ports[0]}" for each in places[1:])
        self._folder = folder
        self._settings = SETTINGS | settings
        self._ended = set()
        for node in NODES:
            (folder / str(node)).mkdir(parents=True)
            code = _SITE.format(stall=str(self.stall_file(node))) + planted
            (folder / str(node) / "sitecustomize.py").write_text(code)
        with ExitStack() as stack:
            etcd = Etcd(folder / "etcd", host=places[0].host, ports=places[0].ports)
            self.etcd = stack.enter_context(etcd)
            stack.callback(lambda: [self.kill(node) for node in self.brokers])
            at_once(self.start, NODES)
            self.back_up()
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def stall_file(self, node):
        return self._folder / str(node) / "stall"

    def start(self, node, **settings):
        folder, (host, (port, http_port, peer_port), launcher) = (
            self._folder / str(node),
            self.places[node],
        )
        where = {"host": host, "port": port, "http_port": http_port}
        where |= {"peer_address": f"{host}:{peer_port}", "etcd": self.etcd.url, "node_id": node}
        where["rack"] = f"rack-{node}"
        launcher = (*launcher, "env", f"PYTHONPATH={folder}")
        self.brokers[node] = Headrace(folder, launcher, **self._settings | where | settings)

    def back_up(self):
        self.backups.append(back_up(self.etcd, self._folder / f"etcd-{len(self.backups)}.db"))

    def await_halt(self, node):
        """Wait for a broker to find that the store is behind it, and to stop."""
        self._end(node, 0, 1)
        assert "--recover" in self.brokers[node].log.splitlines()[-1]

    def kill(self, node):
        self._end(node, signal.SIGKILL, -signal.SIGKILL)

    def stop(self, node):
        self._end(node, signal.SIGTERM, 0)

    def _end(self, node, number, status):
        if (broker := self.brokers[node]) in self._ended:
            return
        self._ended.add(broker)
        try:
            broker.process.send_signal(number)
            broker.process.wait(120)
        finally:
            broker.kill()
            with (self._folder / f"{node}.log").open("a") as history:
                history.write(f"{broker.log}=== ended with {broker.process.returncode}\n")
        if number != signal.SIGKILL or broker.process.returncode == status:
            assert broker.process.returncode == status, broker.log[-3000:]

    def check(self):
        for node, broker in self.brokers.items():
            is_well = is_running(broker) or broker in self._ended
            assert is_well, f"broker {node} has exited unasked: {broker.log[-3000:]}"

    def logged(self, *words):
        """Return the lines that have any of some words, from the runs that have ended."""
        lines = "".join(path.read_text() for path in self._folder.glob("*.log")).splitlines()
        return [line for line in lines if any(word in line for word in words)]

    def leaders(self, topic):
        """By partition, as the first broker that answers has them."""
        for broker in self.brokers.values():
            with suppress(OSError, EOFError):
                partitions = metadata(broker, topic).topics[0].partitions
                return {each.partition_index: each.leader_id for each in partitions}
        return {}

    def controller(self):
        return status(self.brokers[0])["controller"]
