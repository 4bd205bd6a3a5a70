"""What a stream calls as it works. With no profile running, each costs a look at one variable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from threading import get_ident
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np

from headrace.profiling import recorder
from headrace.profiling.records import FETCH, UNFINISHED, Span, Stage, Transfer

T = TypeVar("T")

_SAMPLED_ITEMS = 4


@contextmanager
def span(stage: Stage) -> Iterator[Span]:
    record = Span(stage, perf_counter_ns(), 0)
    try:
        yield record
    finally:
        if active := recorder.active:
            record.ended = perf_counter_ns()
            active.add_span(record)


class Stopwatch:
    """Times one loop's waits for batches.

    A fetch starts when the batch before it is handed over, however far ahead its bytes were read.
    So its slack is one step's work, and size / slack is the rate that keeps up with the trainer.
    """

    def __init__(self, transport: str | None = None) -> None:
        self._transport = transport
        self._first = True
        self._handed_over = 0

    def time(self, fetch: Callable[[], T]) -> T:
        active, first, started = recorder.active, self._first, self._handed_over
        self._first, self._handed_over = False, 0
        if active is None:
            return fetch()
        active.transport = self._transport or active.transport
        if (thread := get_ident()) in active.waiting:
            return fetch()  # One loader inside another is a single wait.
        if first:
            active.on_loop()
        active.waiting.add(thread)
        waited = perf_counter_ns()
        try:
            batch = fetch()
        except BaseException:
            times = (waited, waited, waited, perf_counter_ns())
            active.add(Transfer(UNFINISHED, *times, 0, through_loader=not self._transport))
            raise
        finally:
            active.waiting.discard(thread)
        ended = self._handed_over = perf_counter_ns()
        started = waited if first else started
        active.add(
            Transfer(FETCH, started, started, waited, ended, size_of(batch), 0, not self._transport)
        )
        return batch


def fetches(batches: Iterator[T], *, transport: str | None = None) -> Iterator[T]:
    stopwatch, fetch = Stopwatch(transport), batches.__next__
    try:
        while True:
            yield stopwatch.time(fetch)
    except StopIteration:
        return
    finally:
        if close := getattr(batches, "close", None):
            close()


def size_of(value: Any) -> int:
    """Return the bytes in a batch. Long columns of objects are judged by their first few."""
    if isinstance(value, np.ndarray):
        return _size_of_items(value.ravel()) if value.dtype.hasobject else value.nbytes
    try:
        if isinstance(size_bytes := getattr(value, "nbytes", None), int):
            return size_bytes
    except RuntimeError:  # A sparse tensor, say. A profile must never stop a trainer.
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
