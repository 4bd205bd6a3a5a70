"""Collects a profile's transfers and spans from any thread, in bounded memory.

`active` is the running profile's recorder, or None. A forked child starts with None. The totals
count every transfer, even those whose records have been dropped.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from copy import copy
from time import perf_counter_ns

from headrace.profiling.records import Span, Totals, Transfer

MAX_RECORDS = 40_000
"""How many of the newest records are kept. They take about 10 MB."""
_MAX_UNSETTLED = 1024

Unsettled = Callable[[], list[Transfer] | None]
"""A callback for transfers in flight: it returns None until they have ended, then returns them."""

active: "Recorder | None" = None


class Recorder:
    """The records and totals of one running profile."""

    def __init__(self, on_loop: Callable[[], None]) -> None:
        self.on_loop = on_loop
        """Called when a loop over batches begins."""
        self.began = perf_counter_ns()
        self.place: tuple[int, int] | None = None
        """The rank and the world size, once they are known."""
        self.transport: str | None = None
        self.waiting: set[int] = set()
        """The threads whose wait for a batch is being timed."""
        self._lock = threading.RLock()
        self._records: deque[Transfer | Span] = deque(maxlen=MAX_RECORDS)
        self._totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._unsettled: deque[Unsettled] = deque(maxlen=_MAX_UNSETTLED)
        self._busy = (0, 0)

    def add_span(self, span: Span) -> None:
        self._records.append(span)

    def add(self, transfer: Transfer) -> None:
        """Record a finished transfer, unless it started before the profile did."""
        if transfer.started < self.began:
            return
        with self._lock:
            self._records.append(transfer)
            totals = self._totals[transfer.name]
            totals.occurrences += 1
            totals.stall_ns += transfer.stall_ns
            totals.slack_ns += transfer.slack_ns
            totals.size_bytes += transfer.size_bytes
            first, last = self._busy
            self._busy = (first or transfer.started, max(last, transfer.ended))

    def add_later(self, transfers: Unsettled) -> None:
        """Queue transfers that may still be running, to be recorded when they end. Never blocks."""
        with self._lock:
            self._unsettled.append(transfers)
        self.settle()

    def settle(self) -> None:
        """Record the queued transfers that have ended, in order.

        Call this only from the trainer's threads. Querying CUDA events from another thread could
        invalidate a CUDA graph that is being captured.
        """
        with self._lock:
            while self._unsettled and (ended := self._unsettled[0]()) is not None:
                self._unsettled.popleft()
                for transfer in ended:
                    self.add(transfer)

    def contents(self) -> tuple[tuple[int, int], dict[str, Totals], list[Transfer | Span]]:
        """Return copies of the (first start, last end) times, the totals and the records."""
        with self._lock:
            totals = {name: copy(each) for name, each in self._totals.items()}
            return self._busy, totals, list(self._records.copy())


def _forget() -> None:
    global active
    active = None


os.register_at_fork(after_in_child=_forget)
