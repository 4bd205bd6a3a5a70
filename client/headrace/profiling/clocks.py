"""Clocks for the profiler: the host's, and one that follows the work on a CUDA stream."""

import sys
from collections.abc import Sequence
from functools import cache
from time import perf_counter_ns
from typing import Any, Protocol

from headrace.profiling import recorder

_ANCHOR_NS = 10 * 10**9
"""How often to renew the anchor. CUDA's float32 intervals are accurate to 1 us for this long."""


class ProfilerClock(Protocol):
    """A source of *stamps*: marks of a moment, which are converted to host time later."""

    def stamp(self) -> Any: ...

    def read(self, stamps: Sequence[Any]) -> list[int] | None:
        """Convert stamps to `perf_counter_ns` times, or return None if any is still pending."""


class HostClock:
    """A clock whose stamps are `perf_counter_ns` times."""

    def stamp(self) -> int:
        return perf_counter_ns()

    def read(self, stamps: Sequence[int]) -> list[int]:
        return list(stamps)


class CudaClock:
    """A clock whose stamps are CUDA events on the calling thread's current stream.

    An event's host time is measured from the *anchor*, an event whose host time is known.
    """

    def __init__(self, cuda: Any, device: Any) -> None:
        self._cuda = cuda
        self._device = device
        # The anchor is recorded on a high-priority stream, which few others use, so that it does
        # not queue behind any work.
        self._idle = cuda.Stream(device, priority=-1)
        self._anchor: Any = None
        self._anchored = 0

    def stamp(self) -> Any:
        return self._event_on(self._cuda.current_stream(self._device))

    def stamp_if_busy(self) -> Any:
        """Return a stamp, or None if the current stream is idle, which saves making an event."""
        stream = self._cuda.current_stream(self._device)
        return None if stream.query() else self._event_on(stream)

    def read(self, stamps: Sequence[Any]) -> list[int] | None:
        if not all(event.query() for event in stamps):
            return None
        if self._anchor is None or perf_counter_ns() - self._anchored > _ANCHOR_NS:
            self._anchor = self._event_on(self._idle)
            self._anchor.synchronize()
            self._anchored = perf_counter_ns()
        return [self._anchored + round(self._anchor.elapsed_time(e) * 1e6) for e in stamps]

    def _event_on(self, stream: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event


@cache
def clock_of(device: Any) -> ProfilerClock:
    import torch

    return CudaClock(torch.cuda, device) if device.type == "cuda" else HostClock()


def trainers_gpu() -> Any:
    """Return the GPU on which PyTorch has reserved the most memory, without initialising CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if not (cuda and cuda.is_initialized()):
        return None
    number = max(range(cuda.device_count()), key=cuda.max_memory_reserved)
    return sys.modules["torch"].device("cuda", number) if cuda.max_memory_reserved(number) else None


def recording_on(device: Any) -> recorder.Recorder | None:
    """Return the active recorder, or None during CUDA graph capture, when events are unreadable."""
    capturing = (
        recorder.active
        and device.type == "cuda"
        and sys.modules["torch"].cuda.is_current_stream_capturing()
    )
    return None if capturing else recorder.active
