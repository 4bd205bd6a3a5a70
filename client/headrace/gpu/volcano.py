"""Writes jobs as Kubernetes objects for the Volcano scheduler and its vGPU device plugin."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any
from zlib import crc32

from headrace.errors import InvalidArgument
from headrace.gpu.caps import VARIABLE
from headrace.gpu.jobs import Job
from headrace.units import MIB

_TASK = "trainer"
_MAX_NAME = 63 - len(f"-{_TASK}-0")
"""The longest job name. Volcano names a pod JOB-TASK-INDEX, which must be a DNS label."""
_NORMAL, _MAX_WEIGHT = 1000, 65_535
_LABELS = {"app.kubernetes.io/managed-by": "headrace"}


@dataclass(frozen=True)
class VolcanoOptions:
    image: str
    queue: str
    namespace: str | None
    headroom_bytes: int
    memory_factor: int
    """The device plugin's gpu-memory-factor: the MiB in one unit of `vgpu-memory`."""


def manifests(jobs: Sequence[Job], cluster: VolcanoOptions) -> list[dict[str, Any]]:
    """Return a Queue for each priority, and then the Jobs."""
    for flag, name in (("--queue", cluster.queue), ("--namespace", cluster.namespace)):
        if name is not None and _dns_name(name) != name:
            raise InvalidArgument(f"{flag} {name!r} is no Kubernetes name; try {_dns_name(name)!r}")
    priorities = sorted({job.priority for job in jobs})
    queues = [_queue(cluster.queue, priority) for priority in priorities]
    names = {job.name for job in jobs}
    return [*queues, *(_job(job, _job_name(job, names), cluster) for job in jobs)]


def _dns_name(text: str, length: int = _MAX_NAME) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "job"


def _job_name(job: Job, all_names: set[str]) -> str:
    name = _dns_name(job.name)
    if name == job.name or all(_dns_name(other) != name for other in all_names - {job.name}):
        return name
    return f"{_dns_name(job.name, _MAX_NAME - 9)}-{crc32(job.name.encode()):08x}"


def _queue_name(base: str, priority: int) -> str:
    return f"{base}-{'high' if priority > 0 else 'low'}-{abs(priority)}" if priority else base


def _queue(base: str, priority: int) -> dict[str, Any]:
    # Every job file shares the same queues, so a queue must not depend on this file's other jobs.
    level = min(max(_NORMAL + priority, 1), _MAX_WEIGHT)
    return {
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "Queue",
        "metadata": {"name": _queue_name(base, priority), "labels": dict(_LABELS)},
        "spec": {"weight": level, "priority": level, "reclaimable": priority < 0},
    }


def _job(job: Job, name: str, cluster: VolcanoOptions) -> dict[str, Any]:
    units = ceil((job.memory_bytes + cluster.headroom_bytes) / MIB / cluster.memory_factor)
    variables = {**job.env, "HEADRACE_JOB": job.name, VARIABLE: str(job.memory_bytes)}
    container = {
        "name": _TASK,
        "image": job.image or cluster.image,
        "command": list(map(_literal, job.command)),
        "env": [{"name": key, "value": _literal(value)} for key, value in variables.items()],
        "resources": {"limits": {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": units}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    # A DataLoader's workers pass batches through /dev/shm, which otherwise holds only 64 MiB.
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    pod = {"spec": {"restartPolicy": "Never", "containers": [container], "volumes": volumes}}
    namespace = {"namespace": cluster.namespace} if cluster.namespace else {}
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name, **namespace, "labels": dict(_LABELS)},
        "spec": {
            "schedulerName": "volcano",
            "queue": _queue_name(cluster.queue, job.priority),
            "minAvailable": 1,
            "tasks": [{"name": _TASK, "replicas": 1, "template": pod}],
        },
    }


def _literal(text: str) -> str:
    """Escape text for Kubernetes, which expands `$(NAME)` and `$$` but leaves any other `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)
