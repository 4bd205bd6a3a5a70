"""Decides which waiting jobs start now, and on which GPUs. Pure logic, with no I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from headrace.errors import InvalidArgument
from headrace.gpu.jobs import Job
from headrace.units import MIB, format_size

HEADROOM_BYTES = 512 * MIB
"""Memory set aside for each process's CUDA context, which no framework's cap counts."""


@dataclass(frozen=True)
class GpuDevice:
    """A whole GPU or a MIG slice."""

    number: int
    id: str
    """The UUID or index to put in CUDA_VISIBLE_DEVICES."""
    name: str
    total_bytes: int
    taken_bytes: int = 0
    """Memory currently used by the driver and by processes other than our jobs."""
    withheld_bytes: int = 0
    """Memory that is never available: the driver's reserve, or all beyond a pod's limit."""
    exclusive: bool = False
    """Whether the GPU is in exclusive-process mode. Under MPS, jobs can still share it."""

    @property
    def is_slice(self) -> bool:
        """Whether this is a MIG slice, which is given one job at a time."""
        return self.id.startswith("MIG-")

    @property
    def label(self) -> str:
        return self.id if self.is_slice else f"GPU {self.number}"


Placement = dict[Job, GpuDevice]


@dataclass(frozen=True)
class Packer:
    """A greedy bin packer of jobs onto devices, by GPU memory and priority."""

    devices: Sequence[GpuDevice]
    headroom_bytes: int = HEADROOM_BYTES
    mps: bool = False

    def need(self, job: Job) -> int:
        return job.memory_bytes + self.headroom_bytes

    def require_possible(self, jobs: Sequence[Job]) -> None:
        """Raise `InvalidArgument` if any job would not fit even an otherwise empty GPU."""
        largest = max(device.total_bytes - device.withheld_bytes for device in self.devices)
        if hopeless := [job for job in jobs if self.need(job) > largest]:
            names = ", ".join(f"{j.name!r} ({format_size(j.memory_bytes)})" for j in hopeless)
            raise InvalidArgument(
                f"job {names} can never fit: the largest GPU has {format_size(largest)}, and a job "
                f"needs {format_size(self.headroom_bytes)} of headroom beside its gpu_memory; "
                "lower gpu_memory or --headroom"
            )

    @staticmethod
    def in_start_order(jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs in starting order: highest priority first, then largest."""
        return sorted(jobs, key=lambda job: (-job.priority, -job.memory_bytes))

    def place(self, waiting: Sequence[Job], running: Mapping[Job, GpuDevice]) -> Placement:
        """Return the jobs to start and their devices: spread out, unless tight packing is better.

        The better placement is the one that starts the earliest job in the queue that only one
        starts.
        """
        queue = self.in_start_order(waiting)
        # Jobs contend for compute, so spreading prefers the fewest jobs, then the most free memory.
        spread = self._fill(queue, running, lambda jobs, free: (jobs, -free))
        tight = self._fill(queue, running, lambda jobs, free: (free, jobs))
        return max(spread, tight, key=lambda placed: [job in placed for job in queue])

    def _fill(
        self,
        queue: Sequence[Job],
        running: Mapping[Job, GpuDevice],
        preference: Callable[[int, int], tuple[int, int]],
    ) -> Placement:
        tenants = {
            device: [job for job, its in running.items() if its.id == device.id]
            for device in self.devices
        }
        promised: dict[GpuDevice, int] = {}
        placed = {}
        for job in queue:
            open_to_it = [d for d in self.devices if promised.get(d, job.priority) <= job.priority]
            if fitting := [d for d in open_to_it if self._fits(job, d, tenants[d])]:
                device = placed[job] = min(
                    fitting, key=lambda d: preference(len(tenants[d]), self.free(d, tenants[d]))
                )
                tenants[device].append(job)
                continue
            # Lower-priority jobs may backfill. But if they are all that keeps this job off a
            # device, reserve the device, so that no more of them start there.
            for device in self.devices:
                peers = [each for each in tenants[device] if each.priority >= job.priority]
                if device not in promised and self._fits(job, device, peers):
                    promised[device] = job.priority
                    break
        return placed

    def free(self, device: GpuDevice, tenants: Sequence[Job]) -> int:
        return (
            device.total_bytes
            - max(device.taken_bytes, device.withheld_bytes)
            - sum(map(self.need, tenants))
        )

    def _fits(self, job: Job, device: GpuDevice, tenants: Sequence[Job]) -> bool:
        single = device.is_slice or (device.exclusive and not self.mps)
        return not (single and tenants) and self.need(job) <= self.free(device, tenants)
