"""`headrace.profile`, and the variable that stands in for it."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from headrace import ranks
from headrace.errors import Error, InvalidArgument
from headrace.profiling import all_reduce, recorder, trace_file
from headrace.profiling.clocks import trainers_gpu
from headrace.profiling.probes import fetches, watch_data_loaders
from headrace.profiling.recorder import Recorder
from headrace.profiling.records import Gpu, Rank

log = logging.getLogger(__name__)

T = TypeVar("T")

VARIABLE = "HEADRACE_PROFILE"
_SAVE_EVERY_S = 10.0
_SAVING_SHARE = 0.002
_MODEL_SEARCHES = 3


def profile(path: str | os.PathLike[str]) -> "Profile":
    """Record, for the length of a `with` block, where this process waits for data and gradients.

    The trace is for `headrace profile` and for Perfetto. Ranks may share one path. If it is a
    folder, each writes a file of its own there.
    """
    return Profile(path)


class Profile:
    """The trace is written at the end, and now and then before it in case of a kill."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = trace_file.writable(path)
        self._recorder: Recorder | None = None
        self._outer: Recorder | None = None
        self._automatic = False
        self._searches = _MODEL_SEARCHES
        self._ended = threading.Event()
        self._saving = threading.Lock()
        self._pid = os.getpid()

    def attach(self, model: Any) -> None:
        """Record a `DistributedDataParallel` model's all-reduces. Every rank should do so.

        Call this before any `register_comm_hook` of your own, which is then timed in its place.
        """
        all_reduce.attach(model)
        self._find_place()

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield another loader's batches, and record the waits for them as a stream's would be."""
        return fetches(iter(batches))

    def __enter__(self) -> Self:
        if self._recorder:
            raise InvalidArgument("a profile runs once; call headrace.profile again for another")
        watch_data_loaders()
        self._recorder = Recorder(self._on_loop)
        self._outer, recorder.active = recorder.active, self._recorder
        self._find_place()
        threading.Thread(target=self._keep_saving, name="headrace-profile", daemon=True).start()
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if self._pid != os.getpid():
            return
        recorder.active = self._outer
        self._ended.set()
        assert self._recorder is not None
        self._recorder.settle()
        try:
            self._save()
        except Error as error:
            if failure is None:
                raise
            failure.add_note(str(error))

    def _on_loop(self) -> None:
        self._find_place()
        if self._automatic and self._searches and ranks.process_group_module():
            self._searches -= 1
            for model in all_reduce.find_models():
                self._searches = 0
                try:
                    self.attach(model)
                except InvalidArgument as error:
                    log.warning("all-reduces are not profiled: %s", error)

    def _find_place(self) -> None:
        """Asked early and often: by the end, the process group may be gone."""
        with suppress(InvalidArgument):
            if self._recorder and (place := ranks.find_rank(None, None))[1] > 1:
                self._recorder.place = place

    def _keep_saving(self) -> None:
        took_s = 0.0
        while not self._ended.wait(max(_SAVE_EVERY_S, took_s / _SAVING_SHARE)):
            started = time.thread_time()
            try:
                self._save()
            except Error as error:
                log.warning("%s", error)
            took_s = time.thread_time() - started

    def _save(self) -> None:
        assert self._recorder is not None
        with self._saving:
            rank = _describe(self._recorder)
            # A launcher that only looked at a stream must not overwrite its ranks' trace.
            if rank.totals or not self._automatic:
                trace_file.save(self._path, rank)


def on_new_stream() -> None:
    """Profile the rest of this process if the variable asks for it."""
    if recorder.active:
        watch_data_loaders()  # PyTorch may have been imported since the profile began.
    elif (path := os.environ.get(VARIABLE)) and not ranks.find_worker():
        session = Profile(path).__enter__()
        session._automatic = True
        # Unlike atexit, this also runs in a child that multiprocessing has forked.
        Finalize(None, session.__exit__, (None, None, None), exitpriority=0)


def _describe(source: Recorder) -> Rank:
    busy, totals, records = source.contents()
    now = time.perf_counter_ns()
    return Rank(
        *(source.place or (0, 1)),
        socket.gethostname(),
        time.time_ns() - now,
        now,
        *busy,
        totals,
        records,
        source.transport,
        _link_bytes_per_s(),
        _gpu(),
    )


def _link_bytes_per_s() -> float | None:
    """Return the rate of the fastest real network card that is up, if any tells it."""
    with suppress(OSError):
        megabits = [
            card.speed
            for name, card in psutil.net_if_stats().items()
            if card.isup and Path("/sys/class/net", name, "device").exists()
        ]
        return max(megabits, default=0) * 1e6 / 8 or None
    return None


def _gpu() -> Gpu | None:
    if (device := trainers_gpu()) is None:
        return None
    cuda = sys.modules["torch.cuda"]
    facts = cuda.get_device_properties(device)
    return Gpu(facts.name, facts.total_memory, cuda.max_memory_reserved(device))
