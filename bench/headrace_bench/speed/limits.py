"""The machine's own throughput with no broker: loopback TCP, memory copies and the disk."""

import errno
import mmap
import multiprocessing
import os
import socket
import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from headrace.units import MIB

LOOPBACK, MEMORY, DISK_WRITE, DISK_READ = "loopback", "memory copy", "disk write", "disk read"
_CHUNK_BYTES = 8 * MIB
_REPEATS = 3


def measure_limits(folder: Path, size_bytes: int) -> dict[str, float]:
    """Return each limit's median in MB/s."""
    size_bytes = max(size_bytes // _CHUNK_BYTES, 1) * _CHUNK_BYTES
    chunk, path = mmap.mmap(-1, _CHUNK_BYTES), folder / "limit"
    chunk.write(os.urandom(_CHUNK_BYTES))
    timers: dict[str, Callable[[], float]] = {
        LOOPBACK: lambda: _loopback(memoryview(chunk)[:MIB], size_bytes),
        MEMORY: lambda: _copy(chunk, size_bytes),
        DISK_WRITE: lambda: _disk(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, chunk, size_bytes),
        DISK_READ: lambda: _disk(path, os.O_RDONLY, chunk, size_bytes),
    }
    found = {
        name: size_bytes / statistics.median(timer() for _ in range(_REPEATS)) / 1e6
        for name, timer in timers.items()
    }
    path.unlink()
    return found


def _loopback(chunk: memoryview, size_bytes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sink = multiprocessing.get_context("spawn").Process(target=_discard, args=(listener,))
        sink.start()
        with socket.create_connection(listener.getsockname()) as connection:
            connection.recv(1)
            started = perf_counter()
            for _ in range(size_bytes // len(chunk)):
                connection.sendall(chunk)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
            elapsed_s = perf_counter() - started
        sink.join()
    return elapsed_s


def _discard(listener: socket.socket) -> None:
    space = bytearray(MIB)
    with listener.accept()[0] as connection:
        connection.sendall(b"\0")
        while connection.recv_into(space):
            pass


def _copy(chunk: mmap.mmap, size_bytes: int) -> float:
    with mmap.mmap(-1, size_bytes) as space:
        for _ in range(2):  # Time the second pass only: the first allocates the pages.
            space.seek(0)
            started = perf_counter()
            for _ in range(size_bytes // len(chunk)):
                space.write(chunk)
        return perf_counter() - started


def _disk(path: Path, flags: int, chunk: mmap.mmap, size_bytes: int) -> float:
    """Return the seconds to read, or to write and sync, a file. Uses direct I/O if supported."""
    try:
        fd = os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fd = os.open(path, flags, 0o600)
    try:
        os.sync()
        started = perf_counter()
        for _ in range(size_bytes // len(chunk)):
            os.writev(fd, [chunk]) if flags & os.O_WRONLY else os.readv(fd, [chunk])
        os.fsync(fd)
        return perf_counter() - started
    finally:
        os.close(fd)
