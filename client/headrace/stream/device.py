"""Moving batches to a device ahead of the trainer."""

import sys
from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from headrace.errors import InvalidArgument
from headrace.profiling import probes, recorder
from headrace.profiling.clocks import ProfilerClock, clock_of, recording_on
from headrace.profiling.records import COPY, PipelineStage, Transfer
from headrace.stream.formats import import_torch


class DeviceCopy(NamedTuple):
    """A batch whose copy to the device has been started."""

    batch: Any
    copied: Any
    """The CUDA event that marks the copy's end, or None if the copy was synchronous."""
    started: Any
    """The profiler's timestamp of the copy's start, or None if no profile was running."""


class DeviceMover:
    """A copier of batches to one device.

    On CUDA, copies go through pinned memory on a side stream, and overlap the trainer's work.
    """

    def __init__(self, device: Any) -> None:
        self._torch = torch = import_torch()
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidArgument(
                f"cannot use device {device!r} ({cause}); choose another"
            ) from error
        self._side = _side_stream(self._device) if self._device.type == "cuda" else None

    def start(self, batch: Any) -> DeviceCopy:
        """Begin the copy. Any thread may call this."""
        with probes.span(PipelineStage.UPLOAD):
            if self._side is None:
                started = self._stamp()
                return DeviceCopy(self._each(batch, lambda t: t.to(self._device)), None, started)
            pinned = self._each(batch, self._ready)
            with self._torch.cuda.stream(self._side):
                started = self._stamp()
                moved = self._each(pinned, lambda t: t.to(self._device, non_blocking=True))
                return DeviceCopy(moved, self._side.record_event(), started)

    def finish(self, copy: DeviceCopy) -> Any:
        """Make the calling thread's CUDA stream wait for the copy, and return the batch."""
        waited = self._stamp()
        if copy.copied is not None:
            current = self._torch.cuda.current_stream(self._device)
            current.wait_event(copy.copied)
        stamps = [copy.started, waited, self._stamp()]
        if copy.copied is not None:
            # Without `record_stream`, the caching allocator could reuse the memory on the side
            # stream while the trainer's stream is still using it.
            self._each(copy.batch, lambda tensor: tensor.record_stream(current))
        if (active := recorder.active) and None not in stamps:
            size_bytes = probes.size_of(copy.batch)
            active.add_later(partial(_settle, clock_of(self._device), stamps, size_bytes))
        return copy.batch

    def _ready(self, tensor: Any) -> Any:
        """Prepare a tensor for an asynchronous copy on the side stream."""
        if not tensor.is_cuda:
            return tensor.pin_memory()
        # A transform made this CUDA tensor, and its kernels may still be queued on this thread's
        # stream.
        _side_stream(self._device).wait_stream(self._torch.cuda.current_stream(tensor.device))
        return tensor

    def _stamp(self) -> Any:
        return clock_of(self._device).stamp() if recording_on(self._device) else None

    def _each(self, value: Any, change: Callable[[Any], Any]) -> Any:
        """Apply `change` to every tensor within nested mappings, dataclasses, lists and tuples."""
        if isinstance(value, self._torch.Tensor):
            return change(value)
        if isinstance(value, Mapping):
            return {key: self._each(item, change) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            changed = shallow_copy(value)
            for each in fields(value):  # `object.__setattr__` works on frozen dataclasses too.
                object.__setattr__(
                    changed, each.name, self._each(getattr(value, each.name), change)
                )
            return changed
        if isinstance(value, list | tuple):
            items = [self._each(item, change) for item in value]
            return getattr(type(value), "_make", type(value))(items)
        return value


def device_for_threads(device: Any) -> Callable[[], None]:
    """Return a function that sets a thread's CUDA device to `device`, or else to the caller's.

    CUDA's current device is per thread, and in a new thread it is GPU 0.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return lambda: None
    is_gpu = device is not None and torch.device(device).type == "cuda"
    index = torch.device(device).index if is_gpu else None
    return partial(torch.cuda.set_device, torch.cuda.current_device() if index is None else index)


@cache
def _side_stream(device: Any) -> Any:
    """Return the device's one copy stream.

    PyTorch caches freed memory per stream, so each extra stream would tie up more of it.
    """
    import torch

    return torch.cuda.Stream(device)


def _settle(clock: ProfilerClock, stamps: list[Any], size_bytes: int) -> list[Transfer] | None:
    """Return the profiler's record of a copy, or None if its timestamps are not yet readable."""
    if (times := clock.read(stamps)) is None:
        return None
    started, waited, ended = times
    started = min(started, waited)  # On a GPU, the trainer's wait can begin before the copy does.
    return [Transfer(COPY, started, started, waited, ended, size_bytes)]
