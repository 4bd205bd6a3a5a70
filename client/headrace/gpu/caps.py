"""Caps a process's GPU memory. A launcher calls `confine`, and a trainer `limit_gpu_memory`."""

import os
import sys
import warnings
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.errors import Error, InvalidArgument
from headrace.gpu.devices import NoGpu, discover, pod_limit_bytes, pod_slices, size_in
from headrace.gpu.packing import HEADROOM_BYTES, GpuDevice
from headrace.units import MIB, parse_size

VARIABLE = "HEADRACE_GPU_MEMORY"
MPS_FOLDER = "CUDA_MPS_PIPE_DIRECTORY"
_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEWER_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_TOO_LATE = "call headrace.limit_gpu_memory() right after the imports"


def limit_gpu_memory(size: int | str | None = None) -> int | None:
    """Cap this process's GPU memory, in whichever of PyTorch, TensorFlow and JAX it has imported.

    Call this after the imports and before the GPU is used. With no `size`, the cap is the one set
    by `headrace share` or by the pod's device plugin, and if there is none, no cap is applied.
    Returns the cap in bytes, or None.
    """
    environment = os.environ
    if slices := pod_slices(environment):
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(slices))
    cap_bytes = _granted_bytes(environment) if size is None else parse_size(str(size))
    if cap_bytes is None:
        return None
    if cap_bytes < MIB:
        raise InvalidArgument(f"a GPU memory cap of {cap_bytes} bytes is under 1 MiB; give a unit")
    frameworks = {"torch": _cap_torch, "tensorflow": _cap_tensorflow, "jax": _cap_jax}
    if not (imported := [name for name in frameworks if name in sys.modules]):
        warnings.warn(f"there is no framework to cap yet; {_TOO_LATE}", stacklevel=2)
    for name in imported:
        frameworks[name](sys.modules[name], cap_bytes)
    return cap_bytes


def _granted_bytes(environment: Mapping[str, str]) -> int | None:
    caps = [size_in(VARIABLE, text)] if (text := environment.get(VARIABLE)) else []
    if pod_bytes := pod_limit_bytes(environment):
        # The pod's limit must also hold the CUDA context, so leave headroom for it, unless
        # HEADRACE_GPU_MEMORY is set, which allows for that already.
        caps.append(pod_bytes if caps else max(pod_bytes - HEADROOM_BYTES, pod_bytes // 2))
    return min(caps, default=None)


def _cap_torch(torch: Any, cap_bytes: int) -> None:
    cuda = torch.cuda
    count = cuda.device_count() if cuda.is_available() else 0
    # Capping a device creates a CUDA context on it, which costs memory, so a rank caps only its
    # own.
    local_rank = os.environ.get("LOCAL_RANK", "")
    for device in [int(local_rank) % count] if count and local_rank.isdigit() else range(count):
        total_bytes = cuda.get_device_properties(device).total_memory
        cuda.set_per_process_memory_fraction(min(cap_bytes / total_bytes, 1.0), device)


def _cap_tensorflow(tensorflow: Any, cap_bytes: int) -> None:
    config = tensorflow.config
    limit = [config.LogicalDeviceConfiguration(memory_limit=cap_bytes // MIB)]
    try:
        for device in config.list_physical_devices("GPU"):
            config.set_logical_device_configuration(device, limit)
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot cap TensorFlow ({error}); {_TOO_LATE}") from error


def _cap_jax(jax: Any, cap_bytes: int) -> None:
    try:
        total_bytes = max(device.total_bytes for device in discover(os.environ))
    except NoGpu as error:
        if not (os.environ.keys() & {_JAX_FRACTION, _JAX_NEWER_FRACTION}):
            warnings.warn(f"JAX is not capped: {error.cause}", stacklevel=3)
        return
    if _set_jax_fraction(os.environ, cap_bytes, total_bytes):
        bridge = sys.modules.get("jax._src.xla_bridge")
        if getattr(bridge, "backends_are_initialized", bool)():
            raise Error(f"cannot cap JAX, which has taken its memory already; {_TOO_LATE}")


def _set_jax_fraction(environment: MutableMapping[str, str], cap_bytes: int, total: int) -> bool:
    """Set JAX's memory fraction variable, and return whether its value changed."""
    fraction = f"{min(cap_bytes / total, 1):.6f}"
    # JAX refuses to start if both variables are set, and older releases know only the older one.
    name = _JAX_NEWER_FRACTION if _JAX_NEWER_FRACTION in environment else _JAX_FRACTION
    if name == _JAX_NEWER_FRACTION:
        environment.pop(_JAX_FRACTION, None)
    changed, environment[name] = environment.get(name) != fraction, fraction
    return changed


def has_mps(environment: Mapping[str, str]) -> bool:
    """Return whether a CUDA MPS control daemon has its socket where CUDA will look for it."""
    with suppress(OSError):
        return Path(environment.get(MPS_FOLDER, "/tmp/nvidia-mps"), "control").exists()
    return False


def confine(
    environment: MutableMapping[str, str], device: GpuDevice, cap_bytes: int, headroom_bytes: int
) -> None:
    """Set the environment variables that restrict a job to one device and cap its memory."""
    environment["CUDA_VISIBLE_DEVICES"] = device.id
    # NVML numbers GPUs in PCI bus order, while CUDA's default is fastest first.
    if device.id.isdecimal():
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    environment[VARIABLE] = str(cap_bytes)
    # Stop a TensorFlow job that never calls `limit_gpu_memory` from taking the whole GPU at once.
    environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _set_jax_fraction(environment, cap_bytes, device.total_bytes)
    if has_mps(environment):
        limit_mib = (cap_bytes + headroom_bytes) // MIB
        environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={limit_mib}M"
