"""A step's processes: their output, and the memory that they use."""

import os
import selectors
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from headrace.process import ProcessTree
from headrace.units import KIB


class StepProcesses(ProcessTree):
    def __init__(
        self, command: Sequence[str], folder: Path, env: Mapping[str, str], *, grace_s: float
    ) -> None:
        """Raises `OSError` if the command cannot start."""
        super().__init__(
            command,
            grace_s=grace_s,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
        )
        assert self.stdout
        self._output_fd = self.stdout.fileno()
        self._selector = selectors.PollSelector()
        self._selector.register(self._output_fd, selectors.EVENT_READ)

    def read(self, timeout_s: float) -> bytes:
        """Wait for output, or for the step to end."""
        if not self._selector.get_map():
            with suppress(subprocess.TimeoutExpired):
                self.wait(timeout_s)
        elif self._selector.select(timeout_s):
            if data := os.read(self._output_fd, 64 * KIB):
                return data
            self._selector.unregister(self._output_fd)
        return b""

    def memory_bytes(self, *, exactly: bool) -> int:
        """Mapped files and hot blocks do not count. What forks share counts once, if `exactly`."""
        total = 0
        for process in self.processes():
            with suppress(psutil.Error):
                memory = process.memory_info()
                own = memory.rss - memory.shared
                total += min(own, process.memory_full_info().pss) if exactly else own
        return total
