"""Jobs as Volcano's Kubernetes objects, for its vGPU device plugin."""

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
"""Volcano names a pod JOB-TASK-INDEX, and that must be a DNS label."""
_NORMAL, _MAX_WEIGHT = 1000, 65_535
_LABELS = {"app.kubernetes.io/managed-by": "headrace"}


@dataclass(frozen=True)
class VolcanoOptions:
    image: str
    queue: str
    namespace: str | None
    headroom_bytes: int
    memory_factor: int
    """The device plugin's: how many MiB one unit of `vgpu-memory` is."""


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
    # Queues are shared by all files, so nothing here may depend on the other jobs in this one.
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
    """Kubernetes expands `$(NAME)` and turns `$$` into `$`. It leaves any other `$` alone."""
    return re.sub(r"\$(?=[$(])", "$$", text)
