"""What a processor is asked, and what it answers. It never sees the index, or the graph."""

import os
import socket
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from headrace.cgroups import cap_cpus, cap_memory
from headrace.gpu.caps import has_mps
from headrace.gpu.devices import NoGpu, discover
from headrace.gpu.packing import GpuDevice
from headrace_flow.contents import Content
from headrace_flow.definition.model import Resources, unknown
from headrace_flow.store.backends import Location, StoredCopy

GROUP = "headrace.flow.processors"
DEFAULT_PROCESSOR = "local"
_MIN_SLOTS = 4
"""Steps that declare no CPUs often wait more than they compute."""


class Host(msgspec.Struct, frozen=True, kw_only=True):
    """Somewhere that steps can run."""

    name: str
    machine: str
    """Hosts that have the same one have the same GPUs."""
    slots: int
    """How many of a run's steps it takes at once."""
    cpus: float
    memory_bytes: int
    gpus: tuple[GpuDevice, ...] = ()
    no_gpu_cause: str | None = None
    """Why no GPU was found, if any was looked for."""
    mps: bool = False


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """One attempt at a step. Pass it to `Attempt`; it can be pickled, or encoded by msgspec."""

    id: str
    writer: str
    command: tuple[str, ...]
    env: dict[str, str]
    contents: dict[str, Content]
    """By their paths in the step's folder, as are `texts`."""
    texts: dict[str, str]
    copies: dict[str, StoredCopy]
    outputs: tuple[str, ...]
    destination: Location
    needs: Resources
    gpu: GpuDevice | None
    timeout_s: float | None
    fallback: Location | None = None
    """The store's own folder, for outputs that `destination` does not take."""


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    error: str | None = None
    lost: bool = False
    """The host went away, through no fault of the step's."""
    unreadable: str | None = None
    """The digest of an input that was missing or damaged."""
    outputs: dict[str, Content] = {}
    copies: dict[str, StoredCopy] = {}
    metrics: dict[str, float | None] = {}


class Status(msgspec.Struct, frozen=True):
    log: bytes = b""
    """What the step has printed since the last status."""
    outcome: Outcome | None = None
    """Once there is one, nobody asks about the task again."""


class Processor(Protocol):
    """An entry point in `GROUP` makes one, from the text after `NAME:` and a scratch folder."""

    def hosts(self, *, gpus: bool) -> Sequence[Host]:
        """Return the hosts as they are now. Their GPUs may be left out unless `gpus`."""

    def start(self, task: Task, host: Host) -> None:
        """Return at once."""

    def status(self, task: Task) -> Status:
        """It is asked many times a second."""

    def stop(self, task: Task) -> None:
        """Return at once. The task's status has an outcome once it has stopped."""

    def close(self) -> None: ...


def this_host(*, gpus: bool) -> Host:
    """Return what this machine has to offer."""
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


def open_processor(wanted: str, scratch: Path) -> Processor:
    name, _, argument = wanted.partition(":")
    known = {entry.name: entry for entry in entry_points(group=GROUP)}
    if name not in known:
        raise unknown("Headrace", "processor", name, sorted(known))
    processor: Processor = known[name].load()(argument, scratch)
    return processor
