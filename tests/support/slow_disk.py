"""A real broker whose segment reads are slow, and are written down."""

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


@contextmanager
def slow_disk(folder, delay_s):
    """Brokers started within are affected. Yields a function that counts the bytes they read."""
    ledger = folder / "reads.txt"
    ledger.touch()
    (folder / "sitecustomize.py").write_text(_SITE.format(delay_s=delay_s, ledger=str(ledger)))
    with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
        yield lambda: sum(map(int, ledger.read_text().split()))
