"""What a trainer's steps run on."""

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
    """What one trainer saw of the device."""

    utilisation: float | None = None
    """Its part of the whole device's."""
    memory_bytes: int | None = None
    loss: float | None = None


class Device(Protocol):
    def step(self, batch: Columns) -> None: ...

    def measure(self) -> "Iterator[Use]":
        """Yield once, around the steps that count. What it yields is filled in afterwards."""


class Choice(NamedTuple):
    kind: str
    trainers: int
    lock: Path
    step_s: float = 0

    def open(self, workload: TrainingWorkload) -> Device:
        if self.kind == SIMULATED:
            return _Simulated(self.lock, self.step_s / workload.batch_size)
        return _Gpu(workload, self.trainers) if self.kind == GPU else _Cpu(workload)


class _Cpu:
    """All of the machine's cores, which also run the feeds and the broker."""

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
    """It serves one trainer at a time, for a fixed time per sample, and computes nothing."""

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
        self._facts = torch.cuda.get_device_properties(0)
        self._trainers = trainers
        headrace.limit_gpu_memory(self._facts.total_memory // (trainers + 1))
        self._learner = Learner(workload.model(), "cuda")
        self._loss = torch.zeros(())

    def step(self, batch: Columns) -> None:
        self._loss = self._learner.step(batch)

    def measure(self) -> Iterator[Use]:
        torch.cuda.synchronize()
        with self._sampling() as percents:
            yield (use := Use())
            use.loss = float(self._loss)  # This waits for all that is queued.
        use.memory_bytes = torch.cuda.max_memory_reserved()
        if percents:
            use.utilisation = statistics.fmean(percents) / 100 / self._trainers

    @contextmanager
    def _sampling(self) -> Iterator[list[int]]:
        percents: list[int] = []
        done = threading.Event()

        def sample() -> None:
            with suppress(NoGpu), nvml() as library:  # A MIG slice does not tell its utilisation.
                card = library.nvmlDeviceGetHandleByUUID(f"GPU-{self._facts.uuid}")
                while not done.wait(_SAMPLE_EVERY_S):
                    percents.append(library.nvmlDeviceGetUtilizationRates(card).gpu)

        (thread := threading.Thread(target=sample)).start()
        try:
            yield percents
        finally:
            done.set()
            thread.join()
