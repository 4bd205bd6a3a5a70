"""Runs the jobs of `headrace share run`, starting each when a GPU has room, until all have ended.

One thread runs a `select` loop over the jobs' output pipes and a signal wake-up socket. A failed
job does not stop the others. After a stop signal, no waiting job is started.
"""

import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from headrace.gpu.caps import confine
from headrace.gpu.devices import NoGpu
from headrace.gpu.jobs import Job
from headrace.gpu.packing import GpuDevice, Packer, Placement
from headrace.gpu.relay import OutputRelay, write_all
from headrace.process import STOP_SIGNALS, USER_SIGNALS, ProcessTree
from headrace.units import format_size

_PASSED_ON = (*STOP_SIGNALS, *USER_SIGNALS)
_LOOK_EVERY_S = 2.0
_PROFILE = "HEADRACE_PROFILE"


def say(text: str) -> None:
    write_all(2, f"headrace: {text}\n".encode(errors="replace"))


class JobSupervisor:
    """The scheduler and supervisor of a set of jobs. `look` returns the GPUs' current state."""

    def __init__(
        self,
        jobs: Sequence[Job],
        packer: Packer,
        look: Callable[[], Sequence[GpuDevice]],
        environment: Mapping[str, str],
        *,
        grace_s: float,
    ) -> None:
        self._waiting = list(jobs)
        self._packer = packer
        self._look = look
        self._environment = environment
        self._grace_s = grace_s
        self._placed: Placement = {}
        self._trainers: dict[Job, ProcessTree] = {}
        self._relays: dict[Job, list[OutputRelay]] = {}
        self._queued: set[Job] = set()
        self._failures: dict[str, int] = {}
        self._stop_signal: int | None = None
        self._look_at = 0.0
        self._selector = selectors.DefaultSelector()

    def run(self) -> int:
        """Run every job. Return 0 if all succeed, else the exit code of the first that failed."""
        with self._selector, _signals(self._pass_on) as signals:
            self._selector.register(signals, selectors.EVENT_READ)
            try:
                while self._waiting or self._trainers:
                    self._turn(signals)
            finally:
                self._kill_all()
        if self._failures:
            say("failed: " + ", ".join(f"{name} ({code})" for name, code in self._failures.items()))
        return next(iter(self._failures.values()), 0)

    def _turn(self, signals: socket.socket) -> None:
        now = time.monotonic()
        due = self._look_at if self._waiting else now + _LOOK_EVERY_S
        for key, _ in self._selector.select(max(due - now, 0.01)):
            if key.data is None:
                for number in signals.recv(256):
                    self._on_signal(number)
            elif key.data.pump() is None:
                self._selector.unregister(key.fileobj)
        self._reap()
        if self._waiting and not self._stop_signal and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
            self._start_what_fits()

    def _start_what_fits(self) -> None:
        busy = {device.id for device in self._placed.values()}
        with suppress(NoGpu):
            now = {device.id: device.taken_bytes for device in self._look()}
            # On a device that runs our jobs, NVML's figure includes their memory. So there it can
            # only lower our estimate of what other processes use.
            devices = [
                replace(d, taken_bytes=min(now[d.id], d.taken_bytes) if d.id in busy else now[d.id])
                if d.id in now
                else d
                for d in self._packer.devices
            ]
            self._packer = replace(self._packer, devices=devices)
        for job, device in self._packer.place(self._waiting, self._placed).items():
            self._waiting.remove(job)
            self._start(job, device)
        for job in self._waiting:
            if job not in self._queued:
                self._queued.add(job)
                say(f"{job.name} is queued until {format_size(self._packer.need(job))} is free")

    def _start(self, job: Job, device: GpuDevice) -> None:
        environment = {"PYTHONUNBUFFERED": "1", **self._environment, "HEADRACE_JOB": job.name}
        if trace := environment.get(_PROFILE):
            environment[_PROFILE] = _trace_of(job, trace)
        environment |= job.env
        confine(environment, device, job.memory_bytes, self._packer.headroom_bytes)
        try:
            trainer = self._trainers[job] = ProcessTree(
                job.command,
                grace_s=self._grace_s,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            say(f"{job.name} cannot start {job.command[0]!r}: {error.strerror}")
            self._failures[job.name] = 127 if isinstance(error, FileNotFoundError) else 126
            self._look_at = 0
            return
        if self._stop_signal:  # The signal came while the job was starting.
            trainer.send_signal(self._stop_signal)
        assert trainer.stdout
        assert trainer.stderr
        self._placed[job] = device
        self._relays[job] = [
            OutputRelay(trainer.stdout, 1, job.name),
            OutputRelay(trainer.stderr, 2, job.name),
        ]
        for relay in self._relays[job]:
            self._selector.register(relay.pipe, selectors.EVENT_READ, relay)
        where = f"{device.label} ({device.name})"
        cap = format_size(job.memory_bytes)
        say(f"{job.name} started on {where} with {cap}, as process {trainer.pid}")

    def _reap(self) -> None:
        for job, trainer in list(self._trainers.items()):
            if (code := trainer.poll()) is None:
                continue
            code = code if code >= 0 else 128 - code  # Death by signal N is 128 + N, as in a shell.
            del self._trainers[job], self._placed[job]
            for relay in self._relays.pop(job):
                with suppress(KeyError):
                    self._selector.unregister(relay.pipe)
                relay.close()
            say(f"{job.name} ended with code {code}")
            if code:
                self._failures[job.name] = code
            self._look_at = 0

    def _pass_on(self, number: int) -> None:
        """Forward a signal to the jobs. A second Ctrl-C kills them.

        This runs in the signal handler, so that it works while the loop is blocked writing logs.
        """
        if number == signal.SIGINT and self._stop_signal:
            self._kill_all()
        elif number in _PASSED_ON:
            for trainer in list(self._trainers.values()):
                trainer.send_signal(number)
        if number in STOP_SIGNALS:
            self._stop_signal = number

    def _on_signal(self, number: int) -> None:
        """Handle a signal in the loop: a stop signal cancels the waiting jobs."""
        if number not in STOP_SIGNALS:
            return
        say(f"passed on {signal.Signals(number).name}; jobs have {self._grace_s:g} s to end")
        while self._waiting:
            job = self._waiting.pop(0)
            say(f"{job.name} will not start")
            self._failures[job.name] = 128 + number

    def _kill_all(self) -> None:
        for trainer in list(self._trainers.values()):
            trainer.kill()


def _trace_of(job: Job, given: str) -> str:
    """Derive a job's own trace path from the `HEADRACE_PROFILE` that all the jobs inherit."""
    path, name = Path(given), quote(job.name, safe="").replace(".", "%2E")
    if given.endswith(os.sep) or path.is_dir():
        return f"{path / name}{os.sep}"
    return str(path.with_name(f"{path.stem}.{name}{path.suffix}"))


@contextmanager
def _signals(handle: Callable[[int], None]) -> Iterator[socket.socket]:
    """Install `handle` for signals, and yield a socket that also receives each one's number."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        signal.set_wakeup_fd(theirs.fileno())
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        caught = [number for number in _PASSED_ON if not (number == signal.SIGHUP and under_nohup)]
        before = {
            n: signal.signal(n, lambda number, _: handle(number)) for n in (*caught, signal.SIGCHLD)
        }
        try:
            yield ours
        finally:
            signal.set_wakeup_fd(-1)
            for number, handler in before.items():
                signal.signal(number, handler)
