"""A child process that logs to a file and never outlives its `with` block."""

import errno
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from headrace.embedding.child import Child


class ServerProcess(Child):
    """The base class of every server that the harness runs, whether or not it is a broker."""

    address: str

    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        self._log_path = log_path
        self.launched_at = time.perf_counter()
        with log_path.open("wb") as log:
            super().__init__(command, log)

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def cpu_s(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def _wait_for_start(self, is_ready: Callable[[], object]) -> None:
        """Wait until the process is ready. On failure kill it, as no `with` block owns it yet."""
        try:
            self.wait_for(is_ready, "start")
        except BaseException:
            self.kill()
            raise


def free_ports(count: int) -> list[int]:
    """Return distinct loopback ports that were free a moment ago. They are not reserved.

    They lie below the ephemeral range, so that no outgoing connection takes one meanwhile.
    """
    ports: set[int] = set()
    while len(ports) < count:
        port = 11_000 + secrets.randbelow(21_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                ports.add(port)
    return list(ports)
