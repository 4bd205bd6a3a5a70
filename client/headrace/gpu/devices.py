"""Finds the usable GPUs, from NVML and Kubernetes' device plugins. Changes no GPU setting."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from headrace.errors import Error, InvalidArgument, MissingExtra, importing_extra
from headrace.gpu.packing import GpuDevice
from headrace.units import MIB, parse_size

_GROUP = re.compile(r"(?:([0-9]{1,4})\s*[x*\u00d7]\s*)?(.+)", re.IGNORECASE)
_WITHOUT = "to go on without NVML, describe the GPUs, as in --gpus 2x16GiB"
_ALLOCATED = "VOLCANO_GPU_ALLOCATED"


class NoGpu(Error):
    """This machine has no GPU that can be used."""

    @property
    def cause(self) -> str:
        """The message without its advice for `headrace share`."""
        return str(self).removesuffix(f"; {_WITHOUT}")


def parse_gpu_spec(text: str, environment: Mapping[str, str]) -> list[GpuDevice]:
    """Return the GPUs of a description like `2x16GiB,1x80GiB`."""
    sizes: list[int] = []
    for group in text.split(","):
        count = size_bytes = 0
        if match := _GROUP.fullmatch(group.strip()):
            with suppress(InvalidArgument):
                count, size_bytes = int(match[1] or 1), parse_size(match[2])
        if not count or size_bytes < MIB:
            raise InvalidArgument(f"--gpus {text!r} is not a list of GPUs; write it like 2x16GiB")
        sizes += [size_bytes] * count
    if not (ids := _allowed(environment) or []):
        ids = list(map(str, range(len(sizes))))
    if len(ids) < len(sizes):
        raise InvalidArgument(
            f"--gpus has {len(sizes)} GPUs, and the variables allow only {','.join(ids)!r}"
        )
    return [
        GpuDevice(int(id) if id.isdecimal() else number, id, "as described", size_bytes)
        for number, (id, size_bytes) in enumerate(zip(ids, sizes, strict=False))
    ]


@contextmanager
def nvml() -> Iterator[Any]:
    try:
        with importing_extra("finding GPUs", extra="gpu", pynvml="nvidia-ml-py"):
            import pynvml
    except MissingExtra as error:
        raise NoGpu(f"{error}; {_WITHOUT}") from error.__cause__
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoGpu(f"NVML finds no GPU ({error}); {_WITHOUT}") from error


def discover(environment: Mapping[str, str]) -> list[GpuDevice]:
    """Return the GPUs and MIG slices that this process may use, with their current memory use."""
    with nvml() as library:
        cards = {}
        for number in range(library.nvmlDeviceGetCount()):
            with suppress(library.NVMLError):  # The GPU may be lost, or not ours to query.
                cards[number] = _card(library, number)
    devices = [device for _, each in cards.values() for device in each]
    if (allowed := _allowed(environment)) is not None:
        names = {d: (d.id, cards[d.number][0]) for d in devices}
        devices = [d for d in devices if any(_means(name, d.number, *names[d]) for name in allowed)]
        if not devices:
            raise NoGpu(f"the variables allow only {','.join(allowed)!r}, which is no GPU here")
    if not devices:
        raise NoGpu(f"NVML finds no GPU; {_WITHOUT}")
    if limit_bytes := pod_limit_bytes(environment):
        return [
            replace(d, withheld_bytes=max(d.total_bytes - limit_bytes, d.withheld_bytes))
            for d in devices
        ]
    return devices


def _allowed(environment: Mapping[str, str]) -> list[str] | None:
    """Return the devices that the environment limits this process to, or None for no limit."""
    if (text := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return pod_slices(environment) or None
    return [name.strip() for name in text.split(",") if name.strip()]


def _means(name: str, number: int, *uuids: str) -> bool:
    """Return whether a CUDA_VISIBLE_DEVICES entry, an index or a UUID prefix, names a device."""
    return name == str(number) or any(uuid.startswith(name) for uuid in uuids)


def _card(library: Any, number: int) -> tuple[str, list[GpuDevice]]:
    """Return a physical GPU's UUID, and its devices: itself, or its slices in MIG mode."""
    card = library.nvmlDeviceGetHandleByIndex(number)
    handles = [card]
    with suppress(library.NVMLError_NotSupported):
        if library.nvmlDeviceGetMigMode(card)[0] == library.NVML_DEVICE_MIG_ENABLE:
            handles = list(_slices(library, card))
    return library.nvmlDeviceGetUUID(card), [_device(library, h, number) for h in handles]


def _slices(library: Any, card: Any) -> Iterator[Any]:
    for index in range(library.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(library.NVMLError_NotFound):
            yield library.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _device(library: Any, handle: Any, number: int) -> GpuDevice:
    memory, reserved_bytes = library.nvmlDeviceGetMemoryInfo(handle), 0
    with suppress(library.NVMLError):  # Older drivers do not report their reserved memory.
        reserved_bytes = library.nvmlDeviceGetMemoryInfo(handle, library.nvmlMemory_v2).reserved
    uuid, name = library.nvmlDeviceGetUUID(handle), library.nvmlDeviceGetName(handle)
    exclusive = False
    with suppress(library.NVMLError):
        exclusive = (
            library.nvmlDeviceGetComputeMode(handle) == library.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        )
    return GpuDevice(
        number, uuid, name, memory.total, memory.total - memory.free, reserved_bytes, exclusive
    )


def pod_limit_bytes(environment: Mapping[str, str]) -> int | None:
    """Return the GPU memory that the container was granted, its CUDA context included."""
    for name in ("CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_MEMORY_LIMIT"):
        if text := environment.get(name):
            return size_in(name, text) or None
    # Volcano's older plugin gives MiB in VOLCANO_GPU_ALLOCATED only when it also sets the total.
    # Otherwise the value is a number of whole GPUs.
    if "VOLCANO_GPU_MEMORY_TOTAL" in environment and (text := environment.get(_ALLOCATED)):
        return size_in(_ALLOCATED, text) * MIB or None
    return None


def pod_slices(environment: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of the MIG slices that the container was granted."""
    names = environment.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    return [name.strip() for name in names if name.strip().startswith("MIG-")]


def size_in(variable: str, text: str) -> int:
    try:
        return parse_size(text)
    except InvalidArgument as error:
        raise InvalidArgument(f"the variable {variable}: {error}") from None
