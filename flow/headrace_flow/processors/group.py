"""A step's processes, which end together, and with whoever started them."""

import os
import selectors
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from headrace.units import KIB

# Its input closes when we die, however that happens. The step itself passes through no shell.
_WATCHDOG = ["/bin/sh", "-c", "trap '' TERM INT HUP; echo; read _; kill -KILL 0"]


class Group:
    """Raises `OSError` if the command cannot start."""

    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        pipe = subprocess.PIPE
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=pipe, stdout=pipe, process_group=0)
        try:
            assert self._watchdog.stdout
            self._watchdog.stdout.readline()
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=subprocess.STDOUT,
                process_group=self._watchdog.pid,
            )
        except BaseException:
            self._watchdog.communicate()
            raise
        assert self._process.stdout
        self._output = self._process.stdout
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._output, selectors.EVENT_READ)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.signal(signal.SIGKILL)
        self._process.wait()
        self._watchdog.communicate()
        self._selector.close()
        self._output.close()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def read(self, timeout_s: float) -> bytes:
        """Wait for output, or for the step to end."""
        if not self._selector.get_map():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_s)
        elif self._selector.select(timeout_s):
            if data := os.read(self._output.fileno(), 64 * KIB):
                return data
            self._selector.unregister(self._output)
        return b""

    def signal(self, number: int) -> None:
        # A launcher such as torchrun gives its children groups of their own.
        for process in self._family():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self._watchdog.pid:
                    process.send_signal(number)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, number)

    def memory_bytes(self, *, exactly: bool) -> int:
        """Mapped files and hot blocks do not count. What forks share counts once, if `exactly`."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                memory = process.memory_info()
                own = memory.rss - memory.shared
                total += min(own, process.memory_full_info().pss) if exactly else own
        return total

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.exit_code is None:
                first = psutil.Process(self._process.pid)
                return [first, *first.children(recursive=True)]
        return []
