"""Brokers and commands that are forked from a process that has done its imports.

Imports are nine tenths of a start, and the tests make a thousand. A fork is still a process of its
own that runs the real `main`, takes signals and has an exit status. With `--no-forks`, each starts
afresh.
"""

import gc
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryFile

_NUMBER = struct.Struct("i")
_READ_LATE = ("HEADRACE_", "PYTEST_")
"""The variables in which a fork may differ from its parent."""
_MAX_REQUEST_BYTES = 100_000

_parents = {}


class Fork:
    """As much of `subprocess.Popen` as is used."""

    def __init__(self, args, line):
        self.args, self.returncode, self._line = args, None, line
        self._lock = threading.Lock()
        [self.pid] = _NUMBER.unpack(line.recv(_NUMBER.size))

    def poll(self, timeout=0):
        with self._lock:
            if self.returncode is None and _has_data(self._line, timeout):
                with self._line as line:
                    [status] = _NUMBER.unpack(line.recv(_NUMBER.size))
                    line.shutdown(socket.SHUT_WR)
                    line.recv(1)
                self.returncode = status
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _has_data(line, timeout):
    (poll := select.poll()).register(line, select.POLLIN)
    return poll.poll(None if timeout is None else timeout * 1000)


class _Parent(ExitStack):
    def __init__(self, kind):
        super().__init__()
        self.environment = _read_early(os.environ)
        self._line, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            command = [sys.executable, "-P", __file__, kind]
            self.enter_context(subprocess.Popen(command, stdin=far, stdout=subprocess.DEVNULL))
        self.enter_context(self._line)
        self.callback(self._line.shutdown, socket.SHUT_RDWR)  # A DataLoader's worker may share it.

    def fork(self, command, arguments, files, env, cwd):
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([arguments, dict(env), str(Path(cwd or ".").absolute())])
        with far:
            fds = [each.fileno() for each in (far, *files)]
            socket.send_fds(self._line, [request.encode()], fds)
        return Fork(command, near)


def _read_early(environment):
    return {name: value for name, value in environment.items() if not name.startswith(_READ_LATE)}


def _planted(environment):
    """The code that a test has a broker run first. A fork runs it after the imports."""
    folder = environment.get("PYTHONPATH")
    return folder and next(Path(folder).glob("sitecustomize.py"), None)


def forking():
    """Return a context within which `popen` and `run` fork what they can."""
    with ExitStack() as stack:
        _parents.update({kind: stack.enter_context(_Parent(kind)) for kind in ("serve", "other")})
        stack.callback(_parents.clear)
        return stack.pop_all()


def _fork(command, files, env, cwd=None):
    """Return None for what has a launcher, or variables that its imports might read.

    Nor are benchmarks forked: conda's PyTorch cannot load after a wheel has chosen a libstdc++.
    """
    match [each for number, each in enumerate(command) if (number, each) != (1, "-P")]:
        case [sys.executable, "-m", "headrace", name, *rest] if _parents and name != "bench":
            parent = _parents["serve" if name == "serve" else "other"]
            early = _read_early(env)
            if name == "serve" and _planted(env):
                del early["PYTHONPATH"]
            if early == parent.environment:
                return parent.fork(command, [name, *rest], files, env, cwd)
    return None


def popen(command, *, stdout, env, **options):
    """Start a `Child`."""
    with Path(os.devnull).open() as nothing:
        fork = _fork(command, (nothing, stdout, stdout), env)
    return fork or subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=stdout, env=env, **options
    )


def run(command, *, timeout, **options):
    """Run it to its end, and capture its output as text."""
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile("w+")) for _ in range(3)]
        files[0].write(options.get("input") or "")
        files[0].seek(0)
        is_plain = options.keys() <= {"cwd", "env", "input"}
        env = options.get("env") or os.environ
        if not (fork := is_plain and _fork(command, files, env, options.get("cwd"))):
            return subprocess.run(
                command, capture_output=True, text=True, timeout=timeout, **options
            )
        stack.callback(fork.wait)
        stack.callback(fork.kill)
        fork.wait(timeout)
        for file in files:
            file.seek(0)
        return subprocess.CompletedProcess(command, fork.returncode, *(f.read() for f in files[1:]))


def _import(kind):
    if kind == "serve":
        sys.modules["hypothesis"] = None  # As `serve` does.
        modules = ["headrace_broker.app.serve_command", "headrace_broker.app.broker"]
    else:
        modules = [each.module for each in entry_points(group="headrace.commands")]
        modules += ["confluent_kafka", "numpy", "pyarrow", "rich.table"]
    for module in modules:
        import_module(module)
    gc.freeze()


def _await_request():
    """Return in each fork, with what it is to do. The parent exits when the tests hang up."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as tests:
        while True:
            request, fds, _, _ = socket.recv_fds(tests, _MAX_REQUEST_BYTES, 4)
            if not request:
                sys.exit()
            if not os.fork():
                break
            for fd in fds:
                os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, fd in enumerate(fds[1:]):
        os.dup2(fd, number)
        os.close(fd)
    with socket.socket(fileno=fds[0]) as line:
        if pid := os.fork():
            try:
                _report(pid, line)
            finally:
                os._exit(0)
    return json.loads(request)


def _report(pid, line):
    """Its id is not freed until the test knows that it has ended, so no signal can go astray."""
    line.send(_NUMBER.pack(pid))
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    line.send(_NUMBER.pack(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
    line.recv(1)
    os.waitpid(pid, 0)


if __name__ == "__main__":
    from headrace.cli.main import main

    _import(sys.argv[1])
    sys.argv[1:], environment, folder = _await_request()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if planted := _planted(environment):
        exec(planted.read_text(), {})
    main()
