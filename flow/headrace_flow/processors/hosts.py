"""What this machine has to offer."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from headrace.gpu.caps import has_mps
from headrace.gpu.devices import NoGpu, discover
from headrace_flow.processors.interface import Host

_MIN_SLOTS = 4
"""Steps that declare no CPUs often wait more than they compute."""
_CONTROL_GROUP = Path("/sys/fs/cgroup")


def this_host(*, gpus: bool) -> Host:
    cpus: float = len(os.sched_getaffinity(0))
    memory_bytes = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CONTROL_GROUP / "cpu.max").read_text().split())
        cpus = min(cpus, quota / period)
    with suppress(OSError, ValueError):
        memory_bytes = min(memory_bytes, int((_CONTROL_GROUP / "memory.max").read_text()))
    devices = []
    with suppress(NoGpu):
        devices = discover(os.environ) if gpus else []
    return Host(
        name=(name := socket.gethostname()),
        machine=name,
        slots=max(int(cpus), _MIN_SLOTS),
        cpus=cpus,
        memory_bytes=memory_bytes,
        gpus=tuple(devices),
        mps=has_mps(os.environ),
    )
