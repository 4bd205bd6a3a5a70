"""The machine that a benchmark ran on."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace.units import format_size


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    memory_bytes: int
    system: str
    python: str

    def __str__(self) -> str:
        memory = format_size(self.memory_bytes)
        return f"{self.cores} cores of {self.cpu}, {memory}, {self.system}, Python {self.python}"


def describe_machine() -> Machine:
    cpu = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    system = f"{platform.system()} {platform.release().partition('-')[0]}"
    memory_bytes = psutil.virtual_memory().total
    return Machine(cpu, os.cpu_count() or 1, memory_bytes, system, platform.python_version())
