"""A real broker whose segment reads are slow, and are written down, or whose writes are slow."""

import os
from contextlib import contextmanager
from unittest import mock

_SITE = """
import os, time
def slow(read, size_of):
    def slowly(fd, *arguments):
        result = read(fd, *arguments)
        if os.readlink(f"/proc/self/fd/{{fd}}").endswith(".log"):
            time.sleep({delay_s})
            with open({ledger!r}, "a") as ledger:
                print(size_of(result), file=ledger)
        return result
    return slowly
os.pread, os.preadv = slow(os.pread, len), slow(os.preadv, int)
"""
_WRITES_SITE = """
import time
from headrace_broker.tiers.disk import LocalDisk
def slowly(disk, path, position, parts, write=LocalDisk.write):
    time.sleep(sum(map(len, parts)) / {bytes_per_s})
    write(disk, path, position, parts)
LocalDisk.write = slowly
LocalDisk.write_each = lambda disk, writes: [disk.write(*each[:3]) for each in writes]
"""


@contextmanager
def slow_disk(folder, delay_s):
    """Brokers started within are affected. Yields a function that counts the bytes they read."""
    ledger = folder / "reads.txt"
    ledger.touch()
    (folder / "sitecustomize.py").write_text(_SITE.format(delay_s=delay_s, ledger=str(ledger)))
    with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
        yield lambda: sum(map(int, ledger.read_text().split()))


@contextmanager
def slow_writes(folder, *, bytes_per_s):
    """Brokers started within have a disk that has nothing of a write until its time is up."""
    (folder / "sitecustomize.py").write_text(_WRITES_SITE.format(bytes_per_s=bytes_per_s))
    with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
        yield
