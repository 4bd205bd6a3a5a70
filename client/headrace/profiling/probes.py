"""The instrumentation that streams and DataLoaders call. It costs little with no profile active."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial, wraps
from itertools import islice
from threading import get_ident
from time import perf_counter_ns
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from headrace.profiling import recorder
from headrace.profiling.clocks import CudaClock, ProfilerClock, clock_of, recording_on, trainers_gpu
from headrace.profiling.records import FETCH, UNFINISHED, PipelineStage, Span, Transfer

T = TypeVar("T")

_SAMPLED_ITEMS = 4
_stopwatches: "WeakKeyDictionary[Any, Stopwatch]" = WeakKeyDictionary()


@contextmanager
def span(stage: PipelineStage) -> Iterator[Span]:
    """Record the `with` block as work in one stage of a stream's pipeline."""
    record = Span(stage, perf_counter_ns(), 0)
    try:
        yield record
    finally:
        if active := recorder.active:
            record.ended = perf_counter_ns()
            active.add_span(record)


def spans(stage: PipelineStage, items: Iterator[T]) -> Iterator[T]:
    """Yield an iterator's items, and record the making of each as work in one stage."""
    while True:
        with span(stage):
            made = list(islice(items, 1))
        if not made:
            return
        yield made.pop()  # Pop, so that this frame does not keep the item alive.


class Stopwatch:
    """A timer for one training loop's waits for batches.

    A fetch is taken to start when the previous batch is handed to the trainer, however far ahead
    its bytes were prefetched. So its slack is one step's work, and size / slack is the rate needed
    to keep up with the trainer.

    The host runs ahead of its GPU, so a wait counts as a stall only once the GPU has run out of
    work.
    """

    def __init__(self, transport: str | None = None) -> None:
        self._transport = transport
        self._first = True
        self._handed_over = 0
        self._gpu: Any = None

    def time(self, fetch: Callable[[], T]) -> T:
        """Call `fetch` for the next batch, and record the wait if a profile is active."""
        active, first, started = recorder.active, self._first, self._handed_over
        self._first, self._handed_over = False, 0
        if active is None:
            return fetch()
        active.transport = self._transport or active.transport
        if (thread := get_ident()) in active.waiting:
            return fetch()  # A loader nested in another is timed once, by the outer one.
        if first:
            active.on_loop()
        backlog = self._backlog()
        active.waiting.add(thread)
        waited = perf_counter_ns()
        try:
            batch = fetch()
        except BaseException:
            times = (waited, waited, waited, perf_counter_ns())
            wait = Transfer(UNFINISHED, *times, 0, through_loader=not self._transport)
            self._add(active, wait, backlog)
            raise
        finally:
            active.waiting.discard(thread)
        ended = self._handed_over = perf_counter_ns()
        started = waited if first else started
        times = (started, started, waited, ended)
        self._add(active, Transfer(FETCH, *times, size_of(batch), 0, not self._transport), backlog)
        return batch

    def _backlog(self) -> Any:
        """Return a stamp that follows the work queued on the trainer's GPU, or None if idle."""
        self._gpu = self._gpu or trainers_gpu()
        if self._gpu is None or not recording_on(self._gpu):
            return None
        clock = clock_of(self._gpu)
        assert isinstance(clock, CudaClock)
        return clock.stamp_if_busy()

    def _add(self, active: recorder.Recorder, wait: Transfer, backlog: Any) -> None:
        """Record a wait. The part during which the GPU still had work counts as slack."""
        if backlog is None:
            active.add(wait)
        elif backlog.query():
            clock = clock_of(self._gpu)
            active.add_later(partial(_while_idle, wait, clock, [backlog, clock.stamp()]))
        else:
            wait.waited = wait.ended
            active.add(wait)


def _while_idle(wait: Transfer, clock: ProfilerClock, stamps: list[Any]) -> list[Transfer] | None:
    """Shorten a wait's stall to the time between the stamps, during which the GPU was idle."""
    if (times := clock.read(stamps)) is None:
        return None
    wait.waited = max(wait.waited, wait.ended - (times[1] - times[0]))
    return [wait]


def fetches(batches: Iterator[T], *, transport: str | None = None) -> Iterator[T]:
    """Yield `batches`, timing each wait. `transport` is None for a loader that is no stream."""
    stopwatch, fetch = Stopwatch(transport), batches.__next__
    try:
        while True:
            yield stopwatch.time(fetch)
    except StopIteration:
        return
    finally:
        if close := getattr(batches, "close", None):
            close()


def watch_data_loaders() -> None:
    """Time the waits on PyTorch's DataLoaders, whose streams may run in worker processes.

    PyTorch has no hook for this, so the DataLoader iterator's `__next__` is patched permanently.
    """
    if kind := getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None):
        _watch(kind)


@cache
def _watch(kind: Any) -> None:
    advance = kind.__next__

    @wraps(advance)
    def timed(iterator: Any) -> Any:
        stopwatch = _stopwatches.pop(iterator, None) or Stopwatch()
        batch = stopwatch.time(partial(advance, iterator))
        # Not reached at an epoch's end. Persistent workers reuse the iterator, and the next epoch
        # needs a new stopwatch.
        _stopwatches[iterator] = stopwatch
        return batch

    kind.__next__ = timed


def size_of(value: Any) -> int:
    """Return a batch's size in bytes. Columns of objects are estimated from their first few."""
    if isinstance(value, np.ndarray):
        return _size_of_items(value.ravel()) if value.dtype.hasobject else value.nbytes
    try:
        if isinstance(size_bytes := getattr(value, "nbytes", None), int):
            return size_bytes
    except RuntimeError:  # From a sparse tensor, say. Profiling must never stop a trainer.
        return 0
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, tuple):
        return sum(map(size_of, value))
    return _size_of_items(value) if isinstance(value, list) else 0


def _size_of_items(items: Any) -> int:
    sample = items[:_SAMPLED_ITEMS]
    return sum(map(size_of, sample)) * len(items) // max(len(sample), 1)
