"""What this machine has to offer."""

import os
import socket

import psutil

from headrace.cgroups import cap_cpus, cap_memory
from headrace.gpu.caps import has_mps
from headrace.gpu.devices import NoGpu, discover
from headrace_flow.processors.interface import Host

_MIN_SLOTS = 4
"""Steps that declare no CPUs often wait more than they compute."""


def this_host(*, gpus: bool) -> Host:
    cpus = cap_cpus(len(os.sched_getaffinity(0)))
    try:
        devices, no_gpu_cause = discover(os.environ) if gpus else [], None
    except NoGpu as error:
        devices, no_gpu_cause = [], error.cause
    return Host(
        name=(name := socket.gethostname()),
        machine=name,
        slots=max(int(cpus), _MIN_SLOTS),
        cpus=cpus,
        memory_bytes=cap_memory(psutil.virtual_memory().total),
        gpus=tuple(devices),
        no_gpu_cause=no_gpu_cause,
        mps=has_mps(os.environ),
    )
