"""Choosing a host and a GPU for a step. This module does no I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from headrace.errors import InvalidArgument
from headrace.gpu.jobs import Job
from headrace.gpu.packing import HEADROOM_BYTES, GpuDevice, Packer
from headrace.units import format_size
from headrace_flow.definition.model import Resources, Step
from headrace_flow.processors.interface import Host
from headrace_flow.store.cache import Reservation

_ROUNDING = 1e-9


class Placement(NamedTuple):
    """The host, and the GPU if one is needed, chosen for a step."""

    host: Host
    gpu: GpuDevice | None


def require_possible(steps: Mapping[str, Step], hosts: Sequence[Host]) -> None:
    """Raises `InvalidArgument` if a step would not fit even on an idle host."""
    if not hosts:
        raise InvalidArgument("the processor has no hosts; start a worker")
    for name, step in steps.items():
        needs = step.needs
        if needs.gpu_memory_bytes and all(host.no_gpu_cause for host in hosts):
            raise InvalidArgument(
                f"step {name!r} needs {_in_words(needs, needs)}, and no host has a GPU: "
                f"{hosts[0].no_gpu_cause}"
            )
        if not any(_could_fit(needs, host) for host in hosts):
            most = Resources(
                max(host.cpus for host in hosts),
                max(host.memory_bytes for host in hosts),
                max(map(_largest_gpu_bytes, hosts)),
            )
            raise InvalidArgument(
                f"step {name!r} needs {_in_words(needs, needs)}, and no host can give that: "
                f"the most is {_in_words(most, needs)}; ask for less, or use another --processor"
            )


def _could_fit(needs: Resources, host: Host) -> bool:
    return _has_room(needs, host, ()) and needs.gpu_memory_bytes <= _largest_gpu_bytes(host)


def _largest_gpu_bytes(host: Host) -> int:
    return max([0, *(gpu.total_bytes - gpu.withheld_bytes - HEADROOM_BYTES for gpu in host.gpus)])


def _in_words(amounts: Resources, asked: Resources) -> str:
    words = [
        f"cpu = {amounts.cpus:g}" * bool(asked.cpus),
        f"memory = {format_size(amounts.memory_bytes)}" * bool(asked.memory_bytes),
        f"gpu_memory = {format_size(amounts.gpu_memory_bytes)}" * bool(asked.gpu_memory_bytes),
    ]
    return " and ".join(filter(None, words))


def _has_room(needs: Resources, host: Host, tenants: Collection[Reservation]) -> bool:
    every = [needs, *(tenant.needs for tenant in tenants)]
    cpus, memory_bytes = sum(n.cpus for n in every), sum(n.memory_bytes for n in every)
    has_cpus = not needs.cpus or cpus <= host.cpus + _ROUNDING
    return has_cpus and (not needs.memory_bytes or memory_bytes <= host.memory_bytes)


class Placer:
    """The chooser of hosts for one run, which respects the reservations of all the store's runs."""

    def __init__(self, run: int, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self._run = run
        self._foreign_bytes: dict[tuple[str, str], int] = {}

    def open_hosts(self, reserved: Collection[Reservation]) -> list[Host]:
        """Return the hosts that have a free slot for this run, the least busy first."""
        ours = [each.host for each in reserved if each.run == self._run]
        free = [host for host in self.hosts if ours.count(host.name) < host.slots]
        return sorted(free, key=lambda h: sum(each.host == h.name for each in reserved) / h.slots)

    def place(self, needs: Resources, reserved: Collection[Reservation]) -> Placement | None:
        """Return where a step can start now, or None if no host has room for it."""
        for host in self.open_hosts(reserved):
            if not _has_room(needs, host, [each for each in reserved if each.host == host.name]):
                continue
            if not needs.gpu_memory_bytes:
                return Placement(host, None)
            if gpu := self._gpu_for(needs, host, reserved):
                return Placement(host, gpu)
        return None

    def _gpu_for(
        self, needs: Resources, host: Host, reserved: Collection[Reservation]
    ) -> GpuDevice | None:
        running: dict[Job, GpuDevice] = {}
        devices = []
        for gpu in host.gpus:
            tenants = [r for r in reserved if (r.machine, r.gpu) == (host.machine, gpu.id)]
            for tenant in tenants:
                running[Job(str(len(running)), (), tenant.needs.gpu_memory_bytes)] = gpu
            # While our steps run on a GPU, its reported use includes theirs. So keep the earlier
            # estimate of what other processes use, and lower it only if the total falls below it.
            ours_bytes = sum(each.needs.gpu_memory_bytes + HEADROOM_BYTES for each in tenants)
            where, taken_bytes = (host.machine, gpu.id), gpu.taken_bytes
            if tenants:
                seen_bytes = self._foreign_bytes.get(where, max(taken_bytes - ours_bytes, 0))
                taken_bytes = min(taken_bytes, seen_bytes)
            self._foreign_bytes[where] = taken_bytes
            devices.append(replace(gpu, taken_bytes=taken_bytes))
        job = Job("", (), needs.gpu_memory_bytes)
        return Packer(devices, mps=host.mps).place([job], running).get(job)
