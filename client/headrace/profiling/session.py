"""Starts, saves and ends a profile, for `headrace.profile` and for `HEADRACE_PROFILE`."""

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
from headrace.profiling.records import Gpu, RankProfile

log = logging.getLogger(__name__)

T = TypeVar("T")

VARIABLE = "HEADRACE_PROFILE"
_SAVE_EVERY_S = 10.0
_SAVING_SHARE = 0.002
_MODEL_SEARCHES = 3


def profile(path: str | os.PathLike[str]) -> "Profile":
    """Record where this process waits for data and gradients, for the length of a `with` block.

    Read the trace with `headrace profile`, or open it in Perfetto. Ranks may share one path. If the
    path is a folder, each rank writes its own file there.
    """
    return Profile(path)


class Profile:
    """A context manager that records one profile.

    The trace is written on exit, and periodically before that, so that a killed job leaves one.
    """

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
        """Record a `DistributedDataParallel` model's all-reduces. Call this on every rank.

        Call it before your own `register_comm_hook`. Your hook then runs, and is timed, in place of
        the default all-reduce.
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
        """Under `HEADRACE_PROFILE`, find and attach DDP models as the first few loops begin."""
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
        """Note the rank and world size. Called often, as the process group may be gone by exit."""
        with suppress(InvalidArgument):
            if self._recorder and (place := ranks.find_rank(None, None))[1] > 1:
                self._recorder.place = place

    def _keep_saving(self) -> None:
        """Save the trace periodically, less often as saving gets slower, to bound its CPU cost."""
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
            # A launcher that only opened a stream inherits the variable too, and its empty profile
            # must not overwrite its ranks' trace.
            if rank.totals or not self._automatic:
                trace_file.save(self._path, rank)


def on_new_stream() -> None:
    """Start profiling the rest of this process if `HEADRACE_PROFILE` is set."""
    if recorder.active:
        watch_data_loaders()  # PyTorch may have been imported since the profile began.
    elif (path := os.environ.get(VARIABLE)) and not ranks.find_worker():
        session = Profile(path).__enter__()
        session._automatic = True
        # Unlike atexit, a Finalize also runs in a child that multiprocessing has forked.
        Finalize(None, session.__exit__, (None, None, None), exitpriority=0)


def _describe(source: Recorder) -> RankProfile:
    busy, totals, records = source.contents()
    now = time.perf_counter_ns()
    return RankProfile(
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
    """Return the speed of the fastest physical network card that is up, if any reports one."""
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
