"""Runs a command so that it can be stopped together with every process that it starts.

Three roles are involved. The *owner* is the process that makes a `ProcessTree`. It runs this file
as a script, the *keeper*, which supervises the command. The *leader* is the command's first
process, started by the keeper.

A process group would not be enough: torchrun gives each rank a session of its own, and a signal to
a whole group kills a DataLoader's workers before their trainer can save a checkpoint. The keeper is
instead a child subreaper (prctl(2)): each orphan becomes its child, so it can find every
descendant.

The owner directs the keeper with signals. On a stop signal, or when the owner dies:

1. The leader is sent the signal, and stops its children as it sees fit. A shell does not pass
   signals on, so the commands that it is running are sent the signal too. torchrun would pass it on
   to each rank's whole group, so its ranks are sent the signal instead of torchrun.
2. If the leader exits first, as a wrapper does, each orphan is sent the signal in the same way.
3. Whatever remains after the grace period is killed.

If the leader exits without being asked to, its remaining descendants are killed at once. The keeper
exits last, so its exit means that the whole tree is gone. On systems other than Linux, only the
leader's process group is sure to be reached.

The keeper starts with the standard library alone, and imports psutil only when it has to look for
processes, so that it adds little to start-up time.
"""

import ctypes
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_KILL_SIGNAL = signal.SIGALRM
"""Tells the keeper to kill the tree now. SIGKILL would kill only the keeper."""
_SHELLS = {"sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"}
_MAX_RESTARTS = "TORCHELASTIC_MAX_RESTARTS"
"""A variable that torchrun gives its ranks."""
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_REMOVAL_TRIES = 40


class ProcessTree:
    """A command and all of its descendants, with the methods of `subprocess.Popen`.

    The tree has no standard input, and gets no signal from the owner's terminal. Leaving a `with`
    block kills it.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace_s: float,
        env: Mapping[str, str],
        stdout: int | IO[bytes],
        stderr: int | IO[bytes],
        cwd: Path | None = None,
        scratch: Sequence[Path] = (),
    ) -> None:
        """Start the command.

        The `scratch` folders are made first, and removed last even if the owner has died. Raises
        `OSError` if one cannot be made, or if the command cannot start.
        """
        self.pid = 0
        """The leader's process id."""
        self.returncode: int | None = None
        """The leader's exit code, set once the whole tree is gone."""
        leader = {"args": list(command), "env": dict(env), "cwd": cwd}
        request = pickle.dumps((os.getpid(), sys.path, grace_s, list(scratch), leader))
        near, far = socket.socketpair()
        with ExitStack() as on_failure, near:
            with far:
                self._keeper = subprocess.Popen(
                    [sys.executable, "-I", "-S", __file__],
                    stdin=far.fileno(),
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            self._reports = near.makefile("rb")
            on_failure.push(self)
            try:
                near.sendall(request)
            finally:
                near.shutdown(socket.SHUT_WR)
            if isinstance(report := self._read_report(), Exception):
                raise report
            on_failure.pop_all()
        self.pid, self.stdout, self.stderr = report, self._keeper.stdout, self._keeper.stderr

    def send_signal(self, number: int) -> None:
        """Forward one of `USER_SIGNALS`, or one of `STOP_SIGNALS`, which starts the grace
        period."""
        self._keeper.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(_KILL_SIGNAL)

    def poll(self) -> int | None:
        return None if self._keeper.poll() is None else self.wait()

    def wait(self, timeout: float | None = None) -> int:
        keeper_code = self._keeper.wait(timeout)
        if self.returncode is None:
            with self._reports:
                report = self._read_report()
            if isinstance(report, Exception) and self.pid:  # Something has killed the keeper.
                _kill_group(self.pid)
            self.returncode = keeper_code if isinstance(report, Exception) else report
        return self.returncode

    def processes(self) -> list["psutil.Process"]:
        """Return the leader and its descendants, with those that it has orphaned."""
        return _descendants(self._keeper.pid) if self._keeper.poll() is None else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._keeper:
            self.kill()
            self.wait()

    def _read_report(self) -> int | Exception:
        """Read the keeper's next report: first the leader's pid or an error, then its exit code."""
        try:
            report: int | Exception = pickle.load(self._reports)
        except (EOFError, ConnectionError):
            return ChildProcessError(0, "the process that was to start it has died", sys.executable)
        return report


def kill_with_descendants(pid: int) -> None:
    """Kill a child that was started without a keeper. Orphans of that child are not found."""
    import psutil

    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *_descendants(pid)):
            with suppress(psutil.Error):
                process.kill()


def _descendants(pid: int, *, recursive: bool = True) -> list["psutil.Process"]:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=recursive)
    return []


def _kill_group(leader_pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


class _Keeper:
    """The supervisor that runs in the keeper process, and starts, signals and reaps the tree."""

    def __init__(self, leader: Mapping[str, Any]) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self.leader = subprocess.Popen(**leader, stdin=subprocess.DEVNULL, process_group=0)
        self._asked: set[int] = set()

    def watch(self, signals: int, *, owner_pid: int, grace_s: float) -> None:
        """Forward signals until the tree has exited or must be killed.

        `signals` is a pipe that receives the number of each signal sent to the keeper.
        """
        stop_signal, deadline = 0, float("inf")
        while self._reap() and time.monotonic() < deadline:
            if self.leader.returncode is not None:
                if not stop_signal:
                    return
                self._ask(stop_signal, again=False)
            numbers = os.read(signals, 256) if select.select([signals], [], [], _POLL_S)[0] else b""
            # Poll for the owner's death. A pipe would not show it, as the owner's forks would hold
            # the pipe open.
            if not stop_signal and os.getppid() != owner_pid:
                numbers += bytes([signal.SIGTERM])
            for number in numbers:
                if number == _KILL_SIGNAL or (number in STOP_SIGNALS and not grace_s):
                    return
                if number in STOP_SIGNALS:
                    stop_signal, deadline = number, min(deadline, time.monotonic() + grace_s)
                if number != signal.SIGCHLD:
                    self._ask(number, again=True)

    def kill_all(self) -> None:
        """Kill the tree one generation at a time, as each one's children pass to the keeper."""
        # An exited leader's id may have been reused, so on Linux leave its group to the loop below.
        if self.leader.returncode is None or sys.platform != "linux":
            _kill_group(self.leader.pid)
        with suppress(PermissionError):
            self.leader.kill()
        self.leader.wait()
        out_of_reach = set[int]()
        while self._reap() and (pids := set(_own_children()) - out_of_reach):
            for pid in pids:
                try:
                    os.kill(pid, signal.SIGKILL)
                except PermissionError:  # The process belongs to another user, as under sudo.
                    out_of_reach.add(pid)
            for pid in pids - out_of_reach:
                os.waitpid(pid, 0)

    def _reap(self) -> bool:
        """Reap the children that have exited, and return whether any remain."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.leader.pid:
                    self.leader.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _ask(self, number: int, *, again: bool) -> None:
        """Signal the leader or, once the leader has exited, the orphans.

        Unless `again` is set, processes that have already had a stop signal are skipped.
        """
        import psutil

        heads = [self.leader.pid] if self.leader.returncode is None else _own_children()
        # Commands that a shell starts after a stop signal are its clean-up, so let them run.
        heads = [pid for pid in heads if again or pid not in self._asked]
        for process in [each for pid in heads for each in _recipients(pid, number)]:
            if again or process.pid not in self._asked:
                with suppress(psutil.Error):
                    process.send_signal(number)
            if number in STOP_SIGNALS:
                self._asked.add(process.pid)
        if number in STOP_SIGNALS:
            self._asked.update(heads)


def _own_children() -> list[int]:
    return [child.pid for child in _descendants(os.getpid(), recursive=False)]


def _recipients(pid: int, number: int) -> Iterator["psutil.Process"]:
    """Yield the processes that should receive a signal meant for `pid`."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process, program, ranks = psutil.Process(pid), "", []
        with suppress(psutil.AccessDenied):
            program = Path(process.exe()).name  # name() would give a script's name.
            ranks = _ranks(process)
        commands = process.children() if program in _SHELLS else ranks
        # Spare tee: it exits when its input closes, and without it a trainer's next print would
        # fail. Spare a shell that has no trap for a user signal, which would kill it and the job.
        is_spared = program == "tee" or bool(ranks)
        if not is_spared and (not commands or number in STOP_SIGNALS or _traps(pid, number)):
            yield process
        for command in commands:
            yield from _recipients(command.pid, number)


def _ranks(process: "psutil.Process") -> list["psutil.Process"]:
    """Return a torchrun process's ranks, if it will exit with them rather than restart them."""
    import psutil

    ranks = []
    for child in process.children() if _MAX_RESTARTS not in process.environ() else ():
        with suppress(psutil.Error):
            if child.environ().get(_MAX_RESTARTS) == "0":
                ranks.append(child)
    return ranks


def _traps(pid: int, number: int) -> bool:
    """Return whether a process has a handler for a signal, or True if that cannot be read."""
    with suppress(OSError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nSigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return True


def _catch_signals() -> int:
    """Return a pipe that receives the number of each signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    numbers = {*STOP_SIGNALS, *USER_SIGNALS, _KILL_SIGNAL, signal.SIGCHLD}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The leader is to inherit nohup.
        numbers.remove(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    return reader


def _remove(folder: Path) -> None:
    import shutil

    for _ in range(_REMOVAL_TRIES):  # Off Linux, a killed process may still finish making a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        time.sleep(_POLL_S)


def _report(report: int | Exception) -> None:
    with suppress(ConnectionError):  # The owner has died.
        os.write(sys.stdin.fileno(), pickle.dumps(report))


def _keep() -> None:
    """Run the keeper process. Its standard input is a socket to the owner."""
    signals = _catch_signals()
    owner_pid, import_path, grace_s, scratch, leader = pickle.load(sys.stdin.buffer)
    sys.path += import_path
    with ExitStack() as stack:
        try:
            for folder in scratch:
                folder.mkdir(mode=0o700)
                stack.callback(_remove, folder)
            keeper = _Keeper(leader)
        except (OSError, ValueError) as error:
            _report(error)
            return
        try:
            _report(keeper.leader.pid)
            keeper.watch(signals, owner_pid=owner_pid, grace_s=grace_s)
        finally:
            keeper.kill_all()
    _report(keeper.leader.returncode)


if __name__ == "__main__":
    _keep()
