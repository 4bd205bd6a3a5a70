"""Waits for batches, beside a simulated GPU that works through a queue. Time is simulated too."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from headrace.profiling import clocks, probes, recorder
from headrace.profiling.records import FETCH

MS = 10**6


@dataclass(frozen=True)
class Device:
    type: str
    index: int


class Queue:
    """A CUDA stream."""

    def __init__(self, host):
        self._host = host
        self._free_ns = 0

    def launch(self, ns):
        self._free_ns = max(self._free_ns, self._host.now_ns) + ns
        return self._free_ns

    def query(self):
        return self._free_ns <= self._host.now_ns


@pytest.fixture
def host(monkeypatch):
    """Its trainer is on the second of two GPUs, and the first must be left without a context."""
    host = SimpleNamespace(now_ns=MS)
    host.gpu = Queue(host)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at_ns = stream.launch(0)

        def query(self):
            return self.at_ns <= host.now_ns

        def synchronize(self):
            assert self.query(), "a profile made the host wait for the GPU"

        def elapsed_time(self, other):
            return (other.at_ns - self.at_ns) / MS

    cuda = SimpleNamespace(
        Event=Event,
        Stream=lambda *_, **__: Queue(host),
        current_stream={Device("cuda", 1): host.gpu}.__getitem__,
        device_count=lambda: 2,
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: True,
        max_memory_reserved=lambda number: number << 20,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, device=Device))
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    for module in (clocks, probes, recorder):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: host.now_ns)
    monkeypatch.setattr(recorder, "active", recorder.Recorder(lambda: None))
    yield host
    clocks.clock_of.cache_clear()


@pytest.mark.parametrize(("step_ms", "stall_ms"), [(0, 20), (9, 11), (30, 0)])
def test_a_wait_stalls_only_once_the_gpu_is_idle(host, step_ms, stall_ms):
    def every_20_ms():
        for _ in range(5):
            host.now_ns += 20 * MS
            yield b"batch"

    for _ in probes.fetches(every_20_ms()):
        host.gpu.launch(step_ms * MS)
    _, _, records = recorder.active.contents()
    stalls = [record.stall_ns / MS for record in records if record.name == FETCH]
    assert stalls == [20] + [stall_ms] * 4
