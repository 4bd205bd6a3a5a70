"""Timing one loader in one case, in fresh processes so that its memory can be measured alone."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from headrace_bench.loader.case import WANTED_LABEL, DatasetLocation, Loader, LoaderCase
from headrace_bench.loader.data import Columns
from headrace_bench.processes import CONTEXT, in_processes

_PRELOADED = (f"{__package__}.{name}" for name in ("peers", "mosaic", "ours", "shapes"))
CONTEXT.set_forkserver_preload([__name__, "headrace.stream.stream", *_PRELOADED])


class Trial(NamedTuple):
    """One trial's measurements. Rates are summed over the ranks."""

    samples_per_s: float
    mb_per_s: float
    first_epoch_samples_per_s: float
    first_batch_s: float
    peak_memory_mb: float


def run_trial(
    loader: type[Loader], place: DatasetLocation, case: LoaderCase, seconds: float
) -> Trial:
    meeting = place.folder.with_name(f"meeting-{time.monotonic_ns()}")
    jobs = [
        (loader, replace(place, rank=rank), case, seconds, str(meeting))
        for rank in range(case.ranks)
    ]
    ranks, peak_mb = in_processes(_measure, jobs)
    rate, mb_per_s, first_rate, first_batch_s = zip(*ranks, strict=True)
    return Trial(sum(rate), sum(mb_per_s), sum(first_rate), max(first_batch_s), peak_mb)


def _measure(
    loader: type[Loader], place: DatasetLocation, case: LoaderCase, seconds: float, meeting: str
) -> tuple[float, float, float, float]:
    if case.ranks > 1:
        ranks = {"rank": place.rank, "world_size": case.ranks}
        torch.distributed.init_process_group("gloo", f"file://{meeting}", **ranks)
    consume = _Consumer(case)
    started = time.perf_counter()
    opened = loader(place, case)
    # Epoch 0 measures the start, and is cut short for a slow loader. Epoch 1 warms up, and the
    # later epochs measure the steady rate.
    first_samples, _, first_batch_at = consume(opened.epoch(0), time.perf_counter() + seconds)
    first_rate = first_samples / (time.perf_counter() - started)
    consume(opened.epoch(1), time.perf_counter() + seconds / 4)
    samples = size_bytes = 0
    again = time.perf_counter()
    # With a model over the network, time whole epochs, so that the wait at the start of each counts
    # in proportion.
    is_whole = case.model and case.round_trip_ms is not None
    deadline = float("inf") if is_whole else again + seconds
    for number in count(2):
        more, more_bytes, _ = consume(opened.epoch(number), deadline)
        samples, size_bytes = samples + more, size_bytes + more_bytes
        if (elapsed_s := time.perf_counter() - again) >= seconds:
            break
    _close(opened)
    return samples / elapsed_s, size_bytes / elapsed_s / 1e6, first_rate, first_batch_at - started


def first_epoch_rate(
    loader: type[Loader], place: DatasetLocation, case: LoaderCase, seconds: float
) -> float:
    """Return the samples a second of opening a loader, and then up to `seconds` of an epoch."""
    [rate], _ = in_processes(_first_epoch, [(loader, place, case, seconds)])
    return rate


def _first_epoch(
    loader: type[Loader], place: DatasetLocation, case: LoaderCase, seconds: float
) -> float:
    consume, started = _Consumer(case), time.perf_counter()
    opened = loader(place, case)
    samples, _, _ = consume(opened.epoch(0), time.perf_counter() + seconds)
    rate = samples / (time.perf_counter() - started)
    _close(opened)
    return rate


def _close(loader: Loader) -> None:
    if close := getattr(loader, "close", None):
        close()


class _Consumer:
    """A stand-in trainer, which reads every byte of each batch and runs the case's model on it."""

    def __init__(self, case: LoaderCase) -> None:
        self._filtered = case.filtered
        self._model = None
        if case.model:
            nn = torch.nn
            layers = [nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
            self._model = nn.Sequential(
                *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
            )
            self._train({"image": np.zeros((2, 3, 32, 32), np.uint8), "label": np.zeros(2, int)})

    def __call__(self, batches: Iterable[Columns], deadline: float) -> tuple[int, int, float]:
        """Return the samples and bytes that were consumed, and when the first batch came."""
        samples = size_bytes = 0
        first_at = 0.0
        for batch in batches:
            first_at = first_at or time.perf_counter()
            arrays = {name: np.asarray(values) for name, values in batch.items()}
            if self._filtered and not (keep := arrays["label"] == WANTED_LABEL).all():
                arrays = {name: values[keep] for name, values in arrays.items()}
            for values in arrays.values():
                values.max(initial=0)
                size_bytes += values.nbytes
            if self._model:
                self._train(arrays)
            samples += len(arrays["label"])
            if time.perf_counter() >= deadline:
                break
        return samples, size_bytes, first_at

    def _train(self, arrays: Columns) -> None:
        assert self._model is not None
        scores = self._model(torch.from_numpy(arrays["image"].astype(np.float32)))
        torch.nn.functional.cross_entropy(scores, torch.tensor(arrays["label"])).backward()
