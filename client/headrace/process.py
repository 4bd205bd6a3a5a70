"""Running a command so that it can be stopped, with every process that it starts.

The command's first process is the *leader*. A process group cannot stand for the rest: torchrun
gives each rank a session of its own, and a signal to a whole group kills a DataLoader's workers
before their trainer can save a checkpoint. So the *owner*, which makes a `ProcessTree`, starts this
file as a script, the *keeper*, and the keeper starts the leader. The keeper is a child subreaper
(prctl(2)): each orphan becomes its child, so no descendant is ever out of its reach.

The owner directs the keeper with signals. A stop goes like this, as it does when the owner dies:

1. The leader is sent the signal, and stops its children as it sees fit. A shell does not pass
   signals on, so the commands that it is running are sent the signal too. torchrun passes them on
   to each rank's whole group, so its ranks are sent the signal in its place.
2. If the leader ends first, as a wrapper does, each orphan is sent the signal in the same way.
3. Whatever remains after the grace is killed.

What a leader leaves behind when it ends unasked is killed at once. The keeper exits last, so its
exit means that the whole tree is gone. Off Linux, only the leader's group is sure to be reached.

The keeper starts with the standard library alone, and imports psutil only when it has to look for
processes, so that it adds little to a start.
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
        """The `scratch` folders are made first, and removed last even if the owner has died.

        Raises `OSError` if one cannot be made, or if the command cannot start.
        """
        self.pid = 0
        """The leader's."""
        self.returncode: int | None = None
        """The leader's, once the whole tree is gone."""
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
        """Pass on one of `USER_SIGNALS`, or one of `STOP_SIGNALS`, which also starts the grace."""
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
        """The keeper reports the leader's pid, or why it has none, and later its exit code."""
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
    def __init__(self, leader: Mapping[str, Any]) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self.leader = subprocess.Popen(**leader, stdin=subprocess.DEVNULL, process_group=0)
        self._asked: set[int] = set()

    def watch(self, signals: int, *, owner_pid: int, grace_s: float) -> None:
        """Return when whatever remains is to be killed. `signals` is a pipe of their numbers."""
        stop_signal, deadline = 0, float("inf")
        while self._reap() and time.monotonic() < deadline:
            if self.leader.returncode is not None:
                if not stop_signal:
                    return
                self._ask(stop_signal, again=False)
            numbers = os.read(signals, 256) if select.select([signals], [], [], _POLL_S)[0] else b""
            # A pipe cannot tell of the owner's death: the owner's forks would hold it open.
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
        """Kill a generation at a time: the children of the killed become the keeper's own."""
        # On Linux the loop below finds the group of an ended leader, whose id may be in use again.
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
                except PermissionError:  # It has become another user's, as under sudo.
                    out_of_reach.add(pid)
            for pid in pids - out_of_reach:
                os.waitpid(pid, 0)

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any remain."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.leader.pid:
                    self.leader.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _ask(self, number: int, *, again: bool) -> None:
        """Signal the leader or, once the leader has ended, the orphans."""
        import psutil

        heads = [self.leader.pid] if self.leader.returncode is None else _own_children()
        # What a shell starts once it has been asked is its clean-up, which is left to run.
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
    """Yield the processes to send a signal that is meant for this one."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process, program, ranks = psutil.Process(pid), "", []
        with suppress(psutil.AccessDenied):
            program = Path(process.exe()).name  # name() would give a script's name.
            ranks = _ranks(process)
        commands = process.children() if program in _SHELLS else ranks
        # tee ends with its input, and without it a trainer's next print would fail. A shell that
        # has no trap for a user signal would die of it, and the job with it.
        is_spared = program == "tee" or bool(ranks)
        if not is_spared and (not commands or number in STOP_SIGNALS or _traps(pid, number)):
            yield process
        for command in commands:
            yield from _recipients(command.pid, number)


def _ranks(process: "psutil.Process") -> list["psutil.Process"]:
    """Return the ranks, if the process is a torchrun that will end with them, not restart them."""
    import psutil

    ranks = []
    for child in process.children() if _MAX_RESTARTS not in process.environ() else ():
        with suppress(psutil.Error):
            if child.environ().get(_MAX_RESTARTS) == "0":
                ranks.append(child)
    return ranks


def _traps(pid: int, number: int) -> bool:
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
