"""A Dask scheduler and its workers, each a process on loopback."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

from headrace_bench.harness.process import ServerProcess

_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class _Process(ServerProcess):
    name = "Dask"

    def stop(self) -> int:
        self.kill()  # A clean stop takes Dask seconds.
        return self.process.wait()


class DaskCluster(ExitStack):
    """A running Dask cluster of single-threaded workers, with its files and logs in `folder`."""

    def __init__(self, folder: Path, workers: int) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.workers: list[ServerProcess] = []
        with ExitStack() as stack:
            stack.push(self)
            card = folder / "scheduler.json"
            scheduler = self._start(
                "scheduler", "scheduler", "--port=0", f"--scheduler-file={card}"
            )
            scheduler.wait_for(lambda: card.exists() and card.read_text().endswith("}"), "start")
            self.address: str = json.loads(card.read_text())["address"]
            self.add_workers(workers)
            stack.pop_all()

    def add_workers(self, count: int) -> None:
        options = ("--nthreads=1", "--no-nanny", "--memory-limit=4GiB")
        place = f"--local-directory={self._folder}"
        for _ in range(count):
            name = f"worker-{len(self.workers)}"
            self.workers.append(self._start(name, "worker", self.address, *options, place))
        self.workers[-1].wait_for(
            lambda: all("Registered to" in each.log for each in self.workers), "join"
        )

    def _start(self, name: str, role: str, *arguments: str) -> ServerProcess:
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *_LOOPBACK, *arguments]
        return self.enter_context(_Process(command, self._folder / f"{name}.log"))
