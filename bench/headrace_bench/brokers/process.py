"""A child process that logs to a file and never outlives its `with` block."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

from headrace.errors import Error

T = TypeVar("T")

_POLL_S = 0.01
_STOP_TIMEOUT_S = 60


class BrokerProcess:
    name: str
    address: str

    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        self._log_path = log_path
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        self.launched_at = time.perf_counter()
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
            )

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def cpu_s(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def wait_for(self, condition: Callable[[], T | None], what: str, timeout_s: float = 90) -> T:
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                last_lines = " ".join(self.log.strip().splitlines()[-3:])
                raise Error(f"{self.name} did not {what}; its log ends: {last_lines}")
            time.sleep(_POLL_S)
        return result

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(_STOP_TIMEOUT_S)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
