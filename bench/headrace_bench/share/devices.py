"""The devices that trainers share: a GPU, the CPU, or a simulated accelerator."""

import fcntl
import os
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

import headrace
from headrace.gpu.devices import NoGpu, nvml
from headrace_bench.loader.data import Columns
from headrace_bench.share.workloads import Learner, TrainingWorkload

GPU, CPU, SIMULATED = "GPU", "CPU", "simulated"
_SAMPLE_EVERY_S = 0.1


@dataclass
class Use:
    """One trainer's measurements of its device."""

    utilisation: float | None = None
    """This trainer's share of the device's utilisation. The shares add up to the device's."""
    memory_bytes: int | None = None
    loss: float | None = None


class Device(Protocol):
    """One trainer's handle on a device, which runs its training steps."""

    def step(self, batch: Columns) -> None: ...

    def measure(self) -> "Iterator[Use]":
        """Yield once, as a context manager's generator, around the steps to be measured.

        The yielded `Use` is filled in when the generator resumes.
        """


class Choice(NamedTuple):
    """A picklable description of a device, which each trainer opens in its own process.

    `lock` and `step_s`, the time for a full batch, apply only to the simulated device.
    """

    kind: str
    trainers: int
    lock: Path
    step_s: float = 0

    def open(self, workload: TrainingWorkload) -> Device:
        if self.kind == SIMULATED:
            return _Simulated(self.lock, self.step_s / workload.batch_size)
        return _Gpu(workload, self.trainers) if self.kind == GPU else _Cpu(workload)


class _Cpu:
    """The machine's cores as a device. The same cores also run the feeds and the broker."""

    def __init__(self, workload: TrainingWorkload) -> None:
        self._learner = Learner(workload.model())
        self._busy_s = self._loss = 0.0

    def step(self, batch: Columns) -> None:
        started = time.thread_time()
        self._loss = float(self._learner.step(batch))
        self._busy_s += time.thread_time() - started

    def measure(self) -> Iterator[Use]:
        started, self._busy_s = time.perf_counter(), 0
        yield (use := Use())
        use.utilisation = self._busy_s / (time.perf_counter() - started) / (os.cpu_count() or 1)
        use.loss = self._loss


class _Simulated:
    """A simulated accelerator, which serves one trainer at a time and sleeps for each sample."""

    def __init__(self, lock: Path, sample_s: float) -> None:
        self._lock = lock.open("ab")
        self._sample_s = sample_s
        self._busy_s = 0.0

    def step(self, batch: Columns) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        started = time.perf_counter()
        time.sleep(self._sample_s * len(batch["label"]))
        self._busy_s += time.perf_counter() - started
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def measure(self) -> Iterator[Use]:
        started, self._busy_s = time.perf_counter(), 0
        yield (use := Use())
        use.utilisation = self._busy_s / (time.perf_counter() - started)


class _Gpu:
    def __init__(self, workload: TrainingWorkload, trainers: int) -> None:
        self._properties = torch.cuda.get_device_properties(0)
        self._trainers = trainers
        headrace.limit_gpu_memory(self._properties.total_memory // (trainers + 1))
        self._learner = Learner(workload.model(), "cuda")
        self._loss = torch.zeros(())

    def step(self, batch: Columns) -> None:
        self._loss = self._learner.step(batch)

    def measure(self) -> Iterator[Use]:
        torch.cuda.synchronize()
        with self._sampling() as percents:
            yield (use := Use())
            use.loss = float(self._loss)  # This waits for all queued GPU work.
        use.memory_bytes = torch.cuda.max_memory_reserved()
        if percents:
            use.utilisation = statistics.fmean(percents) / 100 / self._trainers

    @contextmanager
    def _sampling(self) -> Iterator[list[int]]:
        percents: list[int] = []
        done = threading.Event()

        def sample() -> None:
            with suppress(NoGpu), nvml() as library:  # A MIG slice does not tell its utilisation.
                card = library.nvmlDeviceGetHandleByUUID(f"GPU-{self._properties.uuid}")
                while not done.wait(_SAMPLE_EVERY_S):
                    percents.append(library.nvmlDeviceGetUtilizationRates(card).gpu)

        (thread := threading.Thread(target=sample)).start()
        try:
            yield percents
        finally:
            done.set()
            thread.join()
