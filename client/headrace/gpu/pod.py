"""What Kubernetes' device plugins tell a container about its GPU."""

from collections.abc import Mapping

from headrace.errors import InvalidArgument
from headrace.units import MIB, parse_size

_ALLOCATED = "VOLCANO_GPU_ALLOCATED"


def pod_limit_bytes(environment: Mapping[str, str]) -> int | None:
    """Return the GPU memory that the container was granted, its CUDA context included."""
    for name in ("CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_MEMORY_LIMIT"):
        if text := environment.get(name):
            return size_in(name, text) or None
    # Without the total, Volcano's older plugin means a number of whole cards by this.
    if "VOLCANO_GPU_MEMORY_TOTAL" in environment and (text := environment.get(_ALLOCATED)):
        return size_in(_ALLOCATED, text) * MIB or None
    return None


def pod_slices(environment: Mapping[str, str]) -> list[str]:
    names = environment.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    return [name.strip() for name in names if name.strip().startswith("MIG-")]


def size_in(variable: str, text: str) -> int:
    try:
        return parse_size(text)
    except InvalidArgument as error:
        raise InvalidArgument(f"the variable {variable}: {error}") from None
